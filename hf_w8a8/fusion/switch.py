"""Turns a layer's fused path on and off."""

import torch
from torch import nn

from hf_w8a8.fusion import encoder_guard, guard
from hf_w8a8.fusion.decoder import FusedDecoderLayer
from hf_w8a8.fusion.encoder import FusedEncoderLayer
from hf_w8a8.fusion.family import FAMILY, DecoderFamily, EncoderFamily
from hf_w8a8.fusion.parts import Unfusable
from hf_w8a8.subclassing import mix_in


def fuse(layer: nn.Module, family: DecoderFamily | EncoderFamily) -> None:
    mix_in(layer, FusedDecoderLayer if isinstance(family, DecoderFamily) else FusedEncoderLayer)
    vars(layer)[FAMILY] = family


def forget(layer: nn.Module) -> None:
    vars(layer).pop(FAMILY, None)


def why_unfused(layer: nn.Module) -> str | None:
    """What the guard would say to a plain call without gradients."""
    if (family := vars(layer).get(FAMILY)) is None:
        return "fuse=False, or no INT8 layer in it"
    gather = guard.gather if isinstance(family, DecoderFamily) else encoder_guard.gather
    try:
        with torch.no_grad():
            like = next(parameter for parameter in layer.parameters() if parameter.is_floating_point())
            gather(layer, family, like.dtype, like.device)
    except Unfusable as obstacle:
        return str(obstacle)
    return None
