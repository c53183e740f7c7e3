"""PEFT's `modules_to_save` over INT8 layers: the copy that is trained is float, and a merge rounds it again."""

import copy
from typing import Any

import torch
from torch import nn

from hf_w8a8.integrations.peft.float_weights import exchange, float_layer, updated_tensors
from hf_w8a8.layers.linear import W8A8Linear, as_rows, restore

_FLOAT_DTYPE = "_w8a8_float_dtype"


def note_dtype(module: nn.Module, dtype: torch.dtype) -> None:
    """An INT8 layer has none of its own, and PEFT's wrapper does not know the model."""
    vars(module)[_FLOAT_DTYPE] = dtype


def int8_layers(module: nn.Module) -> dict[str, W8A8Linear]:
    return {name: layer for name, layer in module.named_modules() if isinstance(layer, W8A8Linear)}


class TrainsInFloat:
    """A mixin for PEFT's wrapper."""

    def update(self: Any, adapter_name: str, tied_module: nn.Module | None = None, **kwargs: Any) -> None:
        if adapter_name not in self.modules_to_save and int8_layers(self.original_module):
            dtype = vars(self.original_module).get(_FLOAT_DTYPE)
            if tied_module is not None or dtype is None:
                raise NotImplementedError(
                    "`modules_to_save` takes INT8 layers only beside LoRA, and without `ensure_weight_tying`. "
                    "Name them in `modules_to_not_convert` when you quantize."
                )
            self.modules_to_save[adapter_name] = trained = copy.deepcopy(self.original_module)
            for layer in int8_layers(trained).values():
                restore(layer, dtype)
        super().update(adapter_name, tied_module=tied_module, **kwargs)  # type: ignore[misc]

    @torch.no_grad()
    def unload_and_optionally_merge_module(self: Any, *args: Any, **kwargs: Any) -> nn.Module:
        """The model's config says which layers are INT8, so they must be the same ones afterwards."""
        trained = super().unload_and_optionally_merge_module(*args, **kwargs)  # type: ignore[misc]
        if trained is self.original_module:
            return trained
        for name, layer in int8_layers(self.original_module).items():
            source = trained.get_submodule(name)
            update = as_rows(source, source.weight) - float_layer(layer, transposed=False).weight
            tensors = updated_tensors(layer, update, None)
            exchange(layer, tensors if layer.bias is None else tensors | {"bias": source.bias})
            layer._modules.update(source._modules)  # a Partial LoRA's matrices
            if name:
                trained.set_submodule(name, layer)
            else:
                trained = layer
        return trained
