"""What training libraries read from a model without calling it."""

import weakref
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.compat.callers import reader
from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.fallback import log_once
from hf_w8a8.integrations.peft.float_weights import float_rows
from hf_w8a8.layers.linear import W8A8Linear

# They compute their losses from `lm_head.weight`, so that the logits are never in memory at once.
_MULTIPLY_BY_THE_HEAD = ("trl", "liger_kernel", "cut_cross_entropy", "unsloth", "unsloth_zoo")
_COPIES: weakref.WeakKeyDictionary[nn.Module, tuple[Any, torch.Tensor]] = weakref.WeakKeyDictionary()


def prepare(model: nn.Module) -> None:
    for owner in model.modules():
        if isinstance(owner, PreTrainedModel) and isinstance(head := owner.get_output_embeddings(), W8A8Linear):
            mix_in(head, ShowsFloatWeight)
            # An INT8 layer has no float dtype of its own, and the model's may change.
            vars(head)["_float_sibling"] = next(each for each in owner.modules() if _float_parameters(each))
    if isinstance(model, PreTrainedModel):
        model.is_loaded_in_8bit = _OnlyForKbitTraining()


def undo(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop("_float_sibling", None)
        _COPIES.pop(module, None)
    vars(model).pop("is_loaded_in_8bit", None)


def _float_parameters(module: nn.Module) -> list[torch.Tensor]:
    return [tensor for tensor in module.parameters(recurse=False) if tensor.is_floating_point()]


class ShowsFloatWeight:
    """A mixin for an INT8 output head."""

    def __getattr__(self: Any, name: str) -> Any:
        value = super().__getattr__(name)  # type: ignore[misc]
        if name != "weight" or (library := reader().partition(".")[0]) not in _MULTIPLY_BY_THE_HEAD:
            return value
        dtype = _float_parameters(self._float_sibling)[0].dtype
        state = dtype, [(t.data_ptr(), t.is_inference() or t._version) for t in (value, self.weight_scale)]
        if value.is_meta or _COPIES.get(self, (None,))[0] != state:
            log_once(f"{library} reads the output head's weight, so it gets a float copy")
            with torch.inference_mode(False):
                _COPIES[self] = state, nn.Parameter(float_rows(self).to(dtype), requires_grad=False)
        return _COPIES[self][1]


class _OnlyForKbitTraining:
    """PEFT turns checkpointing on only if this is true. To all else it means bitsandbytes, with that one's limits."""

    def __bool__(self) -> bool:
        return reader().endswith(".prepare_model_for_kbit_training")
