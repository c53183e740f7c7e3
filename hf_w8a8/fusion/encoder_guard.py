"""Decides whether an encoder layer may be fused right now, and gathers its tensors."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.family import EncoderFamily
from hf_w8a8.fusion.mlp import Mlp, gather_mlp
from hf_w8a8.fusion.parts import MISFIT, Parts, Projection
from hf_w8a8.ops.blocks import Norm


class EncoderBlock(NamedTuple):
    attention: Any
    heads: int
    attention_norm: Norm
    qkv: Projection
    qk_norms: tuple[Norm, ...]
    out: Projection
    mlp_norm: Norm
    mlp: Mlp
    layer_scales: tuple[torch.Tensor, ...]


def gather(layer: nn.Module, family: EncoderFamily, dtype: torch.dtype, device: torch.device) -> EncoderBlock:
    """Raises `Unfusable` unless the layer's children are what the family describes, and nothing watches them."""
    parts = Parts.of(layer, family, dtype, device)
    attention, qkv, out = parts.attention(family)
    width, inner = qkv.inputs, out.inputs
    heads, remainder = divmod(inner, getattr(attention, family.head_size))
    if qkv.widths not in ([inner] * 3, [inner * 3]) or remainder:
        raise Unfusable(MISFIT)
    mlp = gather_mlp(parts, family, width)
    has_qk_norms = any(type(parts.child(name)) is not nn.Identity for name in family.qk_norms)
    qk_norms = parts.twin_norms(family.qk_norms, inner) if has_qk_norms else ()
    scales = tuple(parts.vector(layer, path, width) for path in family.layer_scales)
    first, second = parts.norm(family.attention_norm, width), parts.norm(family.mlp_norm, width)
    return EncoderBlock(attention, heads, first, qkv, qk_norms, out, second, mlp, scales)
