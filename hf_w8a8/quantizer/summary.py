"""`summary`: what was quantized, what it saved, and which code runs it."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn

from hf_w8a8.calibration.smoothing import NO_TOKENS
from hf_w8a8.compat.parallel import local
from hf_w8a8.fallback import log_once
from hf_w8a8.layers import shard
from hf_w8a8.layers.experts import W8A8Experts, is_experts
from hf_w8a8.layers.folds import Folds, folds_of
from hf_w8a8.layers.linear import W8A8Linear, is_linear
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8.quantizer.fast_paths import describe
from hf_w8a8.selection.rules import expert_modules, int8_modules, linear_layers, stacked_experts

_FLOAT_REASON, _WHY_UNSMOOTHED = "_w8a8_float_reason", "_w8a8_why_unsmoothed"
SWITCHED_OFF, CALIBRATED = "smooth=False", "as calibrated"


@dataclass(frozen=True)
class LayerSummary:
    """An INT8 layer has a `path`, the code that runs it. A float one has a `reason`."""

    name: str
    quantized: bool
    reason: str | None
    path: str | None
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True, repr=False)
class Summary:
    """The totals cover the whole model. `bytes_before` is its size with every weight in its float dtype.

    Under tensor parallelism, bytes are those of this process.

    `smoothing` says where the divisors come from, or why there are none.
    `fusion`, `kv_cache` and the graph fields say in words which fast paths serve the model, and why others do not.
    `batching` does so once continuous batching has started.
    """

    model: str
    layers: tuple[LayerSummary, ...]
    bytes_before: int
    bytes_after: int
    fusion: str | None = None
    kv_cache: str | None = None
    graphs: str | None = None
    tower_graphs: str | None = None
    prompt_graphs: str | None = None
    batching: str | None = None
    smoothing: str | None = None
    text_graphs: str | None = None

    def __repr__(self) -> str:
        groups: dict[tuple[str, str], list[LayerSummary]] = defaultdict(list)
        for layer in self.layers:
            status = f"INT8   {layer.path}" if layer.quantized else f"float  {layer.reason}"
            groups[re.sub(r"(?<=\.)\d+(?=\.)", "*", layer.name), status].append(layer)
        names = [layers[0].name if len(layers) == 1 else name for (name, _), layers in groups.items()]
        width = max(map(len, names), default=0)
        quantized = sum(layer.quantized for layer in self.layers)
        lines = [
            f"{self.model}: {quantized} of {len(self.layers)} layers in INT8, {_size(self.bytes_before)} -> "
            f"{_size(self.bytes_after)} ({self.bytes_after / max(self.bytes_before, 1):.2f}x)"
        ]
        for name, ((_, status), layers) in zip(names, groups.items(), strict=True):
            size = _size(sum(layer.bytes_after for layer in layers))
            lines.append(f"  {len(layers):>4} x {name:<{width}}  {size:>10}  {status}")
        paths = {
            "Smoothing": self.smoothing,
            "Fused blocks": self.fusion,
            "KV cache": self.kv_cache,
            "CUDA graphs": self.graphs,
        }
        paths |= {"Graphs of the tower": self.tower_graphs, "Graphs of prompts": self.prompt_graphs}
        paths |= {"Graphs of the text encoder": self.text_graphs, "Continuous batching": self.batching}
        return "\n".join(lines + [f"{title}: {text}" for title, text in paths.items() if text])


def summary(model: nn.Module) -> Summary:
    """Which layers are INT8, which are not and why, the bytes before and after, and which code path runs.

    Print the result for a table, or read its fields.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"summary() takes a model, not {type(model).__name__}.")
    paths: dict[str, Any] = describe(model)
    return replace(sizes_of(model), smoothing=_smoothing(model), **paths)


def sizes_of(model: nn.Module) -> Summary:
    """The layers and the bytes alone."""
    float_size = next((p.element_size() for p in model.parameters() if p.is_floating_point()), 4)
    layers = [_summarize(name, layer, float_size) for name, layer in linear_layers(model).items()]
    layers += (_summarize_stack(model, name, float_size) for name in stacked_experts(model))
    total = _bytes(model)
    saved = sum(layer.bytes_before - layer.bytes_after for layer in layers)
    return Summary(type(model).__name__, tuple(layers), total + saved, total)


def record_reasons(model: nn.Module, reasons: dict[str, str]) -> None:
    """Kept on the layers themselves, where wrapping or copying the model does not lose them."""
    for name, layer in (linear_layers(model) | expert_modules(model)).items():
        vars(layer).pop(_FLOAT_REASON, None)
        if name in reasons:
            setattr(layer, _FLOAT_REASON, reasons[name])


def record_smoothing(model: nn.Module, obstacle: str | None) -> None:
    """`obstacle` is why a part of the model, or all of it, is not smoothed."""
    vars(model).pop(_WHY_UNSMOOTHED, None)
    if obstacle:
        vars(model)[_WHY_UNSMOOTHED] = obstacle
    if obstacle not in (None, NO_TOKENS, SWITCHED_OFF, CALIBRATED):
        log_once(f"{type(model).__name__} is not smoothed, or only in part: {obstacle}")


def _smoothing(model: nn.Module) -> str | None:
    if not (int8 := int8_modules(model).values()):
        return None
    count = sum("input_divisor" in each._buffers or (folds_of(each) or Folds()).inputs is not None for each in int8)
    remark = next(filter(None, (vars(module).get(_WHY_UNSMOOTHED) for module in model.modules())), None)
    if remark == CALIBRATED:
        return remark
    state = f"{count} of {len(int8)} INT8 modules, from random tokens" if count else "none"
    return f"{state} ({remark})" if remark else state


def _summarize(name: str, layer: nn.Module, float_size: int) -> LayerSummary:
    size = _bytes(layer) - sum(map(_bytes, filter(is_linear, layer.children())))  # those have entries of their own
    if not isinstance(layer, W8A8Linear):
        return LayerSummary(name, False, getattr(layer, _FLOAT_REASON, "not quantized"), None, size, size)

    N, K = shard.own_features(layer)
    before = size - layer.weight.nbytes - sum(buffer.nbytes for buffer in layer.buffers()) + N * K * float_size
    path = _path(layer, layer.weight, layer.weight_scale, layer._buffers.get("input_divisor"))
    return LayerSummary(name, True, None, path, before, size)


def _summarize_stack(model: nn.Module, name: str, float_size: int) -> LayerSummary:
    owner, _, stack = name.rpartition(".")
    module, weight = model.get_submodule(owner), local(model.get_parameter(name))
    if not isinstance(module, W8A8Experts):
        reason = getattr(module, _FLOAT_REASON, "not quantized")
        if not is_experts(module):
            reason = f"{type(module).__name__} does not follow transformers' interface for experts"
        return LayerSummary(name, False, reason, None, weight.nbytes, weight.nbytes)
    scales, before = module.get_buffer(f"{stack}_scale"), math.prod(module.stack_shapes[stack]) * float_size
    divisor = None if stack == "down_proj" else module._buffers.get("input_divisor")
    after = sum(tensor.nbytes for tensor in (weight, scales, divisor) if tensor is not None)
    return LayerSummary(name, True, None, _path(module, weight, scales, divisor), before, after)


def _path(module: nn.Module, codes: torch.Tensor, scales: torch.Tensor, divisor: torch.Tensor | None) -> str:
    # An offloaded weight is on the meta device, while its scale stays where the layer runs.
    device = scales.device
    if device.type == "meta":
        device = torch.device(getattr(getattr(module, "_hf_hook", None), "execution_device", "meta"))
    path = "meta" if device.type == "meta" else f"{device}: {backend_for(device)}"  # nothing runs there, slowly or not
    if device.type == "cuda" and codes.shape[-1] % 16:
        path += ", with narrow loads (the width is no multiple of 16; rotate=True pads it)"
    path += ", divides its input" * (divisor is not None) + ", static scale" * ("input_scale" in module._buffers)
    return (f"{path}, offloaded" if codes.is_meta else path) + shard.describe(module)


def _bytes(module: nn.Module) -> int:
    return sum(local(tensor).nbytes for tensor in chain(module.parameters(), module.buffers()))


def _size(count: int) -> str:
    unit, name = (2**30, "GiB") if count >= 2**30 else (2**20, "MiB") if count >= 2**20 else (2**10, "KiB")
    return f"{count / unit:.1f} {name}"
