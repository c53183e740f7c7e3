"""A model on the meta device, into which transformers' own loader puts a few tensors at a time."""

import contextlib
import copy
import ctypes
import platform
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as core
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.modeling_utils import LoadStateDictConfig
from transformers.quantizers import HfQuantizer
from transformers.utils.logging import set_tqdm_hook

from hf_w8a8.checkpoint.float_weights import pieces_of
from hf_w8a8.checkpoint.headers import check_float_checkpoint, read_contents
from hf_w8a8.conversion.source import Source
from hf_w8a8.selection.rules import linear_layers, stacked_experts

_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def empty_model(
    source: Source, model_class: type[PreTrainedModel], config: PreTrainedConfig, dtype: torch.dtype | str
) -> tuple[PreTrainedModel, list[str]]:
    """The float model, and the stored tensors that it has no use for.

    It is loaded from the files' headers, so a checkpoint that does not fit is refused before any weight is read.
    """
    headers, kind = source.headers, model_class.__name__
    with torch.device("meta"):
        bare = model_class(copy.deepcopy(config))
    _check_experts_are_float(bare, source)
    check_float_checkpoint(source.files, read_contents(bare, source.files), linear_layers(bare))
    options = {"device_map": "meta", "use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        with _without_bars():
            model, found = model_class.from_pretrained(None, config=config, state_dict=headers, dtype=dtype, **options)
    except RuntimeError as error:  # as when one expert of a stack is missing
        raise ValueError(f"The checkpoint is incomplete, or does not fit {kind}: {error}") from error
    if missing := found["missing_keys"]:
        others = f" and {len(missing) - 1} more tensors" if len(missing) > 1 else ""
        raise ValueError(f"The checkpoint is incomplete: it lacks {min(missing)}{others}, which {kind} needs.")
    if misfits := found["mismatched_keys"]:
        name, stored, needed = min(misfits)
        raise ValueError(f"{name} has shape {tuple(stored)} in the checkpoint, but the model needs {tuple(needed)}.")
    return model, sorted(found["unexpected_keys"])


def _check_experts_are_float(model: PreTrainedModel, source: Source) -> None:
    pieces = _pieces(model, source.headers, get_model_conversion_mapping(model))
    for key in (key for stack in stacked_experts(model) for key in pieces.get(stack, ())):
        if not (dtype := source.headers[key].dtype).is_floating_point or dtype.itemsize == 1:
            raise ValueError(f"The checkpoint is already quantized: {key} is {dtype}. Pass its float model.")


class Loader:
    """Renames, casts, merges and quantizes as `from_pretrained` does, since it calls the same function.

    `pieces` has the keys that must be loaded together, by the name in the model of the first tensor that they make.
    """

    def __init__(self, model: PreTrainedModel, source: Source, quantizer: HfQuantizer | None = None) -> None:
        self._model, self._source = model, source
        conversions, dtype = get_model_conversion_mapping(model, None, quantizer), model.config.dtype
        self._settings = LoadStateDictConfig(
            dtype=dtype, dtype_plan=model._get_dtype_plan(dtype), hf_quantizer=quantizer, weight_mapping=conversions
        )
        self.pieces = _pieces(model, source.headers, conversions)

    def load(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """Puts into the model what the stored tensors make, and returns all that the model holds."""
        with _without_bars():
            found, _ = core.convert_and_load_state_dict_in_model(self._model, self._source.read(keys), self._settings)
        for name, error in found.conversion_errors.items():
            raise ValueError(f"Cannot convert {name}: {error}")
        return held_by(self._model)


def held_by(model: nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta}


def release(model: nn.Module, names: Iterable[str]) -> None:
    """Leaves placeholders of the same shapes and dtypes."""
    for name in names:
        owner, _, kind = name.rpartition(".")
        tensor = getattr(module := model.get_submodule(owner), kind)
        empty = tensor.detach().to("meta")
        setattr(module, kind, nn.Parameter(empty, requires_grad=False) if isinstance(tensor, nn.Parameter) else empty)
    if _IS_GLIBC:  # it keeps the holes in its heap, which add up with the size of the model
        ctypes.CDLL(None).malloc_trim(0)


def _pieces(model: PreTrainedModel, keys: Iterable[str], conversions: list[Any]) -> dict[str, list[str]]:
    return {name: list(piece.patterns) for name, piece in pieces_of(model, keys, conversions).items()}


@contextlib.contextmanager
def _without_bars() -> Iterator[None]:
    previous = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(previous)
