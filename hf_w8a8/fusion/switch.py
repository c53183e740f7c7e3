"""Turns a layer's fused path on and off."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.compat.hooks import recorded_outputs
from hf_w8a8.fallback import Fallback, log_once
from hf_w8a8.fusion import encoder_guard, guard, int8_decoder, trial
from hf_w8a8.fusion.decoder import FusedDecoderLayer
from hf_w8a8.fusion.encoder import FusedEncoderLayer
from hf_w8a8.fusion.family import FAMILY, DecoderFamily, EncoderFamily, Family, Int8DecoderFamily, MixtureFamily
from hf_w8a8.layers.linear import CALIBRATED

_BLOCKS: dict[type, tuple[type, Callable[..., Any]]] = {
    DecoderFamily: (FusedDecoderLayer, guard.gather),
    MixtureFamily: (FusedDecoderLayer, guard.gather),
    EncoderFamily: (FusedEncoderLayer, encoder_guard.gather),
    Int8DecoderFamily: (int8_decoder.FusedInt8DecoderLayer, int8_decoder.gather),
}


def fuse(layer: nn.Module, family: Family) -> None:
    if reason := _why_rounded_apart(layer, family):
        log_once(f"{type(layer).__name__} runs unfused: {reason}")
    else:
        mix_in(layer, _BLOCKS[type(family)][0])
        vars(layer)[FAMILY] = family


def forget(layer: nn.Module) -> None:
    vars(layer).pop(FAMILY, None)


def why_unfused(layer: nn.Module, family: Family) -> str | None:
    """What the guard would say to a plain call without gradients."""
    if FAMILY not in vars(layer):
        return _why_rounded_apart(layer, family) or "fuse=False, or no INT8 layer in it"
    try:
        with torch.no_grad():
            like = next(parameter for parameter in layer.parameters() if parameter.is_floating_point())
            _BLOCKS[type(family)][1](layer, family, like.dtype, like.device)
            if not isinstance(family, DecoderFamily) or isinstance(family, Int8DecoderFamily):
                recorded_outputs()  # these ask it on every call
    except Fallback as obstacle:
        return str(obstacle)
    return trial.why_held_back(layer)


def _why_rounded_apart(layer: nn.Module, family: Family) -> str | None:
    """Merged layers share one rounded input. Checked once, since comparing values would stall every call."""
    buffers = {name: buffer for name, buffer in layer.named_buffers() if not buffer.is_meta}
    for names in (family.qkv, family.up):
        for kind in CALIBRATED:
            held = [buffers[key].cpu() for name in names if (key := f"{name}.{kind}") in buffers]
            if not all(torch.equal(tensor, held[0]) for tensor in held):
                return f"{' and '.join(names)} differ in their {kind}"
    return None
