"""A linear layer's weight as the float model has it: not rounded, rotated or smoothed."""

from typing import Any

import torch
from torch import nn

from hf_w8a8.layers.folds import Folds, folds_of
from hf_w8a8.layers.linear import W8A8Linear, as_rows, calibrated_buffers
from hf_w8a8.layers.rotated import own_basis
from hf_w8a8.ops import reference
from hf_w8a8.ops.update import add_to_codes


@torch.no_grad()
def float_rows(layer: Any) -> torch.Tensor:
    """A float32 copy [outputs, inputs] of its weight."""
    if isinstance(layer, W8A8Linear):
        divisor = calibrated_buffers(layer)[0]
        rows = reference.dequantize_weight(
            layer.weight, layer.weight_scale, layer.in_features, layer.rotate, torch.float32, divisor
        )
    else:
        rows = as_rows(layer, layer.weight).to(torch.float32, copy=True)
    inputs, outputs = divisors_of(layer, rows.device)
    return own_basis(layer, rows).div_(inputs).mul_(outputs[:, None])


@torch.no_grad()
def float_layer(layer: Any, transposed: bool) -> nn.Linear:
    """A float32 copy. `transposed` lays its weight out as a `Conv1D` does."""
    rows = float_rows(layer)
    copy = nn.Linear(rows.shape[1], rows.shape[0], bias=False, device="meta")
    # Assigning them would put them on the meta device while PEFT builds empty adapters.
    copy._parameters["weight"] = nn.Parameter(rows.T if transposed else rows, requires_grad=False)
    if layer.bias is not None:
        copy._parameters["bias"] = nn.Parameter(layer.bias * divisors_of(layer, rows.device)[1], requires_grad=False)
    return copy


@torch.no_grad()
def updated_tensors(layer: Any, update: torch.Tensor, bias_update: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """What the layer must hold once its `float_layer` has grown by `update` [outputs, inputs]."""
    inputs, outputs = divisors_of(layer, update.device)
    update = update * inputs / outputs[:, None]
    if isinstance(layer, W8A8Linear):
        if (divisor := calibrated_buffers(layer)[0]) is not None:
            update *= divisor
        codes, scales = add_to_codes(layer.weight, layer.weight_scale, own_basis(layer, update), layer.rotate)
        tensors = {"weight": codes, "weight_scale": scales}
    else:
        tensors = {"weight": (layer.weight + as_rows(layer, update)).to(layer.weight.dtype).contiguous()}
    if bias_update is not None:
        tensors["bias"] = (layer.bias + bias_update / outputs).to(layer.bias.dtype)
    return tensors


def exchange(layer: nn.Module, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Puts the tensors in, and returns those that were there. It overwrites none, as a replicated layer shares them."""
    former = {name: getattr(layer, name) for name in tensors}
    for name, old in former.items():
        new = tensors[name].to(old.device, old.dtype)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new)
    return {name: old.detach() for name, old in former.items()}


def divisors_of(layer: nn.Module, device: torch.device) -> list[torch.Tensor]:
    """Those that are folded into the layer's inputs and outputs. A side that has none gets [1]."""
    sides = folds_of(layer) or Folds()
    return [torch.ones(1, device=device, dtype=torch.float32) if side is None else side.to(device) for side in sides]
