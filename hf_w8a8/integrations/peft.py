"""Stops the PEFT operations that would read or write INT8 codes as if they were weights, with no error of their own.

A plain LoRA adapter only calls the layer that it wraps, and works.
"""

import functools
from typing import Any

from torch import nn

from hf_w8a8.layers.linear import SMOOTHED, W8A8Linear

_REMEDY = "Call model.dequantize() first, or merge the adapter into the float model and quantize the result."


def guard_adapter(wrapper: Any, name: str, child: nn.Module | None) -> None:
    """A module-registration hook: PEFT has no hook of its own, but each adapter layer adopts a `base_layer`."""
    if name != "base_layer" or not type(wrapper).__module__.startswith("peft."):
        return
    if hasattr(child, SMOOTHED):
        raise NotImplementedError(
            "A calibrated model takes no adapters: smoothing has rescaled the channels that they read and write. "
            "Merge the adapter into the float model and calibrate the result, or quantize without a calibration."
        )
    if not isinstance(child, W8A8Linear):
        return
    if not type(wrapper).__module__.startswith("peft.tuners.lora."):
        raise NotImplementedError(f"INT8 layers take LoRA adapters, not those of {type(wrapper).__module__}. {_REMEDY}")
    wrapper.merge = functools.partial(_merge, wrapper)
    wrapper.register_forward_pre_hook(_refuse_variants)


def _merge(wrapper: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(wrapper.base_layer, W8A8Linear):
        raise NotImplementedError(f"A LoRA adapter cannot be merged into INT8 weights. {_REMEDY}")
    type(wrapper).merge(wrapper, *args, **kwargs)


def _refuse_variants(wrapper: Any, inputs: Any) -> None:
    if wrapper.lora_variant and isinstance(wrapper.base_layer, W8A8Linear):
        variant = type(next(iter(wrapper.lora_variant.values()))).__name__
        raise NotImplementedError(f"INT8 layers take plain LoRA adapters, not {variant}. {_REMEDY}")
