"""Decides whether a decoder layer may be fused right now, and gathers its tensors."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.family import DecoderFamily, MixtureFamily
from hf_w8a8.fusion.mlp import Mlp, gather_mlp
from hf_w8a8.fusion.moe import Mixture, gather_mixture
from hf_w8a8.fusion.parts import MISFIT, Parts, Projection
from hf_w8a8.ops.blocks import Norm


class Block(NamedTuple):
    attention: Any
    query_heads: int
    kv_heads: int
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, ...]
    out: Projection
    mlp_norm: Norm
    mlp: Mlp | Mixture
    output_norms: tuple[Norm, ...]


def gather(
    layer: nn.Module, family: DecoderFamily, dtype: torch.dtype, device: torch.device, has_images: bool = False
) -> Block:
    """Raises `Unfusable` unless the layer's children are what the family describes, and nothing watches them."""
    parts = Parts.of(layer, family, dtype, device, has_images)
    attention, qkv, out = parts.attention(family)
    width, size = qkv.inputs, attention.head_dim
    query_heads, kv_heads = out.inputs // size, (sum(qkv.widths) - out.inputs) // (2 * size)
    expected = [query_heads * size, kv_heads * size, kv_heads * size]
    heads_fit = (out.inputs, query_heads) == (expected[0], kv_heads * attention.num_key_value_groups)
    if qkv.widths not in (expected, [sum(expected)]) or not heads_fit:
        raise Unfusable(MISFIT)
    mlp = (
        gather_mixture(parts, family, width) if isinstance(family, MixtureFamily) else gather_mlp(parts, family, width)
    )
    head_norms = parts.twin_norms(family.head_norms, size)
    output_norms = tuple(parts.norm(name, width) for name in family.output_norms)
    first, second = parts.norm(family.attention_norm, width), parts.norm(family.mlp_norm, width)
    return Block(attention, query_heads, kv_heads, first, qkv, head_norms, out, second, mlp, output_norms)
