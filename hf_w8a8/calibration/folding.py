"""Other tools cannot divide a layer's input. For them, divisors move into the module before, and for us back again.

A loaded model always divides, so adapters and hooks see the float model's channels.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from hf_w8a8.calibration.groups import foldable_groups
from hf_w8a8.compat.parallel import is_dtensor, local, whole
from hf_w8a8.layers import shard
from hf_w8a8.layers.folds import Folds, folds_of, set_folds
from hf_w8a8.layers.linear import W8A8Linear, is_linear
from hf_w8a8.layers.offloaded import put, tensor_of
from hf_w8a8.ops import reference


def planned_folds(model: nn.Module) -> dict[str, Folds]:
    """By module, what it would hold if every divisor that can were folded."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, W8A8Linear)}
    dividing = {name for name, layer in layers.items() if "input_divisor" in layer._buffers}
    folds: dict[str, Folds] = {}
    for readers, source in foldable_groups(model, dividing, layers).items():
        first, *others = (tensor_of(model, f"{name}.input_divisor").cpu() for name in readers)
        of_source = source.spread(first)
        if all(torch.equal(first, other) for other in (*others, of_source[source.channels])):
            folds |= {name: folds.get(name, Folds())._replace(inputs=first) for name in readers}
            folds[source.name] = folds.get(source.name, Folds())._replace(outputs=of_source)
    return folds


def folded(model: nn.Module, state_dict: Mapping[str, Any], folds: Mapping[str, Folds]) -> dict[str, Any]:
    """The state dict with the `planned_folds` made. No code changes."""
    tensors = dict(state_dict)
    for name, (inputs, outputs) in folds.items():
        if inputs is not None:
            tensors.pop(f"{name}.input_divisor", None)
        for key in (f"{name}.{kind}" for kind in _by_output(model.get_submodule(name)) if outputs is not None):
            if key in tensors:
                tensor = _whole(model, tensors, key)
                tensors[key] = (tensor.float() / _along(outputs, tensor)).to(tensor.dtype)
    return tensors


def without_divisors(model: nn.Module, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """Each weight takes in its divisor, and is rounded a second time."""
    tensors = dict(state_dict)
    for key in [key for key in tensors if key.endswith(".input_divisor")]:
        layer = model.get_submodule(name := key.removesuffix(".input_divisor"))
        codes = _whole(model, tensors, f"{name}.weight")
        scales, divisor = (_whole(model, tensors, each).to(codes.device) for each in (f"{name}.weight_scale", key))
        weight = reference.dequantize_weight(codes, scales, len(divisor), bool(layer.rotate), torch.float32, divisor)
        rounded = reference.quantize_weight(weight, bool(layer.rotate))
        tensors[f"{name}.weight"], tensors[f"{name}.weight_scale"] = (tensor.cpu() for tensor in rounded)
        del tensors[key]
    return tensors


@torch.no_grad()
def unfold(model: nn.Module) -> None:
    """Undoes `folded` in a model that was just loaded. One with folds that only a calibration makes stays as it is."""
    marked = {module: folds for module in model.modules() if (folds := folds_of(module)) is not None}
    if not all(folds.are_known and _can_unfold(module) for module, folds in marked.items()):
        return
    for module, (inputs, outputs) in marked.items():
        if inputs is not None:
            put(module, "input_divisor", inputs.clone(), like=module.weight_scale)
        for kind in _by_output(module) if outputs is not None else ():
            if is_dtensor(like := getattr(module, kind)):
                part = local(like)
                part.copy_(part.float() * _along(shard.Split(like).own_part(outputs), part))  # type: ignore[arg-type]
            else:
                tensor = tensor_of(module, kind)
                put(module, kind, (tensor.float() * _along(outputs, tensor)).to(tensor.dtype), like)
        set_folds(module, None)


def _can_unfold(module: nn.Module) -> bool:
    return isinstance(module, W8A8Linear) == is_linear(module) and not {"input_divisor", "input_scale"} & {
        *module._buffers
    }


def _by_output(module: nn.Module) -> Iterator[str]:
    """The tensors of a norm or an INT8 layer to which each of its outputs is proportional."""
    kinds = "weight_scale" if isinstance(module, W8A8Linear) else "weight", "bias"
    return (kind for kind in kinds if getattr(module, kind, None) is not None)


def _along(vector: Any, tensor: torch.Tensor) -> torch.Tensor:
    return vector.to(tensor.device).view(-1, *[1] * (tensor.ndim - 1))


def _whole(model: nn.Module, tensors: Mapping[str, Any], key: str) -> torch.Tensor:
    return tensor_of(model, key) if tensors[key].is_meta else whole(tensors[key])
