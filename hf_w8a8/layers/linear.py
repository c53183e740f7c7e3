"""The INT8 linear layer, and how a float layer becomes one and turns back."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_w8a8.ops import reference
from hf_w8a8.ops.linear import linear
from hf_w8a8.subclassing import change_class


class W8A8Linear(nn.Linear):
    """`weight` is int8 [out_features, stored_width(in_features)]; `weight_scale` is float32 [out_features, 1].

    Made by `convert` from a float layer. It stays an `nn.Linear`, so that PEFT and its like recognise it.
    """

    weight_scale: torch.Tensor
    rotate: bool
    float_class: type[nn.Module]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, but the input has {input.shape[-1]}.")
        return linear(input, self.weight, self.weight_scale, self.bias, self.rotate)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotate={self.rotate}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "W8A8Linear":
        """`.to(dtype)` and its kin move the codes and scales but never cast them."""

        def without_casting(tensor: torch.Tensor) -> torch.Tensor:
            result = fn(tensor)
            protected = tensor is self.weight or tensor is self.weight_scale
            return tensor.to(result.device) if protected and result.dtype != tensor.dtype else result

        return super()._apply(without_casting, recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if weight is not None and weight.dtype != torch.int8:
            # `copy_` would truncate nearly every value to zero.
            raise TypeError(f"{prefix}weight is INT8 and cannot take {weight.dtype} values. Call dequantize() first.")
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def features(layer: nn.Module) -> tuple[int, int]:
    """(outputs, inputs) of a linear layer of any kind."""
    if isinstance(layer, W8A8Linear):
        return layer.out_features, layer.in_features
    rows, columns = cast(torch.Tensor, layer.weight).shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def convert(layer: nn.Module, float_weight: torch.Tensor, rotate: bool) -> W8A8Linear:
    """Turn a float layer into an INT8 one in place, so that hooks on it and references to it stay valid.

    `float_weight` is laid out as the layer's own. One on the meta device gives placeholders to load into.
    """
    N, K = features(layer)
    if float_weight.is_meta:
        codes = float_weight.new_empty((N, reference.stored_width(K, rotate)), dtype=torch.int8)
        scales = float_weight.new_empty((N, 1), dtype=torch.float32)
    else:
        rows = float_weight.detach().T if isinstance(layer, Conv1D) else float_weight.detach()
        with torch.autocast(rows.device.type, enabled=False):
            codes, scales = reference.quantize_weight(rows, rotate)

    converted = cast(W8A8Linear, layer)
    converted.float_class = type(layer)
    change_class(layer, getattr(layer, "int8_class", W8A8Linear))
    converted.out_features, converted.in_features, converted.rotate = N, K, rotate
    converted.weight = nn.Parameter(codes, requires_grad=False)
    # A buffer, because transformers takes a model's dtype from its first float parameter.
    converted.register_buffer("weight_scale", scales)
    return converted


def restore(layer: W8A8Linear, dtype: torch.dtype) -> None:
    """Undo `convert`, as far as the rounding allows."""
    weight = reference.dequantize_weight(layer.weight, layer.weight_scale, layer.in_features, layer.rotate, dtype)
    layer.weight = nn.Parameter(weight.T.contiguous() if issubclass(layer.float_class, Conv1D) else weight)
    change_class(layer, layer.float_class)
    del layer.weight_scale, layer.rotate, layer.float_class
