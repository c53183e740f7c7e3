"""The INT8 linear layer, and how a float layer becomes one and turns back."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from transformers import Conv1D

from hf_w8a8.compat.class_swap import change_class
from hf_w8a8.compat.snapshot import release_weights
from hf_w8a8.layers.state_dicts import check_for_class
from hf_w8a8.ops import reference
from hf_w8a8.ops.linear import linear
from hf_w8a8_kernels.operands import LowRank, Weights

# The buffers that calibration may add to a layer, in the order in which the operations take them.
CALIBRATED = ("input_divisor", "input_scale")
# Minus `input_scale`, in a layer whose codes reach -128. The operations go by the sign. It is never saved.
FULL_RANGE_SCALE = "_full_range_scale"


class Rounding(NamedTuple):
    """How a layer's input becomes codes."""

    rotate: bool = False
    divisor: torch.Tensor | None = None
    static_scale: torch.Tensor | None = None


class Operands(NamedTuple):
    """All that a layer's `forward` computes with, so that a fused layer can do it in its stead.

    The `collective` makes the result out of this process's product.
    """

    weights: Weights
    rounding: Rounding
    low_rank: LowRank | None = None
    collective: Callable[[torch.Tensor], torch.Tensor] | None = None


class KeepsScales(nn.Module):
    """`.to(dtype)` and its kin move the module's own codes and buffers but never cast them."""

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        def without_casting(tensor: torch.Tensor) -> torch.Tensor:
            if (result := fn(tensor)) is not tensor:  # sentence-transformers calls `to` and `eval` for each query
                release_weights()
            protected = tensor.dtype == torch.int8 or any(tensor is buffer for buffer in self._buffers.values())
            return tensor.to(result.device) if protected and result.dtype != tensor.dtype else result

        return super()._apply(without_casting, recurse)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "training":
            release_weights()  # a new weight, or the hook with which accelerate offloads this one
        super().__setattr__(name, value)


@check_for_class
class W8A8Linear(KeepsScales, nn.Linear):
    """`weight` is int8 [out_features, stored_width(in_features)]; `weight_scale` is float32 [out_features, 1].

    Calibration may add the float32 buffers `input_divisor` [in_features] and `input_scale` [1].
    Made by `convert` from a float layer. It stays an `nn.Linear`, so that PEFT and its like recognise it.
    """

    weight_scale: torch.Tensor
    rotate: bool
    float_class: type[nn.Module]

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1] != self.in_features:
            raise ValueError(f"This layer takes {self.in_features} features, but the input has {input.shape[-1]}.")
        codes = self._parameters.get("weight")  # an output head's attribute would break a compiled graph
        return linear(
            input,
            self.weight if codes is None else codes,
            self.weight_scale,
            self.bias,
            self.rotate,
            *calibrated_buffers(self),
        )

    def operands(self, with_images: bool = False) -> Operands | None:
        """None for a layer that must be called. `with_images` says whether the call has image tokens."""
        weights: Any = self._parameters["weight"], self._buffers["weight_scale"], self._parameters["bias"]
        return Operands(Weights(*weights), Rounding(self.rotate, *calibrated_buffers(self)))

    def extra_repr(self) -> str:
        added = "".join(f", with {name}" for name in CALIBRATED if name in self._buffers)
        return f"{super().extra_repr()}, rotate={self.rotate}{added}"


def calibrated_buffers(layer: nn.Module) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    buffers = layer._buffers
    return buffers.get("input_divisor"), buffers.get(FULL_RANGE_SCALE, buffers.get("input_scale"))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def features(layer: nn.Module) -> tuple[int, int]:
    """(outputs, inputs) of a linear layer of any kind."""
    if isinstance(layer, W8A8Linear):
        return layer.out_features, layer.in_features
    rows, columns = cast(torch.Tensor, layer.weight).shape
    return (columns, rows) if isinstance(layer, Conv1D) else (rows, columns)


def as_rows(layer: nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """A view [outputs, inputs] of a weight that is laid out as the layer's own."""
    return weight.T if isinstance(layer, Conv1D) else weight


def convert(
    layer: nn.Module, float_weight: torch.Tensor, rotate: bool, factors: torch.Tensor | None = None
) -> W8A8Linear:
    """Turn a float layer into an INT8 one in place, so that hooks on it and references to it stay valid.

    `float_weight` is laid out as the layer's own. One on the meta device gives placeholders to load into.
    `factors` multiply the weights of each input channel.
    """
    N, K = features(layer)
    if float_weight.is_meta:
        codes = float_weight.new_empty((N, reference.stored_width(K, rotate)), dtype=torch.int8)
        scales = float_weight.new_empty((N, 1), dtype=torch.float32)
    else:
        rows = as_rows(layer, float_weight.detach())
        with torch.autocast(rows.device.type, enabled=False):
            codes, scales = reference.quantize_weight(rows, rotate, factors)
    return adopt_codes(layer, codes, scales, rotate)


def adopt_codes(layer: nn.Module, codes: torch.Tensor, scales: torch.Tensor, rotate: bool) -> W8A8Linear:
    """`convert`, for a weight that is already rounded."""
    N, K = features(layer)
    converted = cast(W8A8Linear, layer)
    converted.float_class = type(layer)
    change_class(layer, getattr(layer, "int8_class", W8A8Linear))
    converted.out_features, converted.in_features, converted.rotate = N, K, rotate
    converted.weight = nn.Parameter(codes, requires_grad=False)
    # A buffer, because transformers takes a model's dtype from its first float parameter.
    converted.register_buffer("weight_scale", scales)
    return converted


def restore(layer: W8A8Linear, dtype: torch.dtype) -> None:
    """Undo `convert`, as far as the rounding allows. The weight takes in the input's divisor."""
    if layer.weight.shape != (layer.out_features, reference.stored_width(layer.in_features, layer.rotate)):
        raise NotImplementedError("A process's part of an INT8 layer cannot turn back into a float layer.")
    divisor, *_ = (layer._buffers.pop(name, None) for name in (*CALIBRATED, FULL_RANGE_SCALE))
    weight = reference.dequantize_weight(
        layer.weight, layer.weight_scale, layer.in_features, layer.rotate, dtype, divisor
    )
    layer.weight = nn.Parameter(weight.T.contiguous() if issubclass(layer.float_class, Conv1D) else weight)
    change_class(layer, layer.float_class)
    del layer.weight_scale, layer.rotate, layer.float_class
