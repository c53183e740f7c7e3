"""The fused all-INT8 decoder layer: only the residual stream is float, and every step writes the next one's codes."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache

from hf_w8a8.attention.int8 import SCALES, Int8Attention
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.admission import ODD_CALL, check_call, check_untracked, fused_or_own, is_decoder_call
from hf_w8a8.fusion.family import FAMILY, Int8DecoderFamily
from hf_w8a8.fusion.mlp import Mlp, gather_mlp
from hf_w8a8.fusion.parts import MISFIT, Parts, Projection, check_input
from hf_w8a8.ops.blocks import ACTIVATION_OF_CLASS, Norm, dense, normalize
from hf_w8a8.ops.dispatch import route_for

_ACTIVATIONS = ACTIVATION_OF_CLASS | {"ReLU": "relu"}  # the GEMM applies a ReLU


class Int8Block(NamedTuple):
    attention: Int8Attention
    scales: list[torch.Tensor]
    norms_first: bool
    attention_norm: Norm
    qkv: Projection
    out: Projection
    mlp_norm: Norm
    mlp: Mlp


class FusedInt8DecoderLayer:
    """A mixin. A call that the guard turns down runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return fused_or_own(self, _admit, super().forward, args, kwargs)  # type: ignore[misc]


def gather(layer: nn.Module, family: Int8DecoderFamily, dtype: torch.dtype, device: torch.device) -> Int8Block:
    """Raises `Unfusable` unless the layer's children are what the family describes, and nothing watches them."""
    parts = Parts.of(layer, family, dtype, device)
    attention, qkv, out = parts.attention(family)
    if not isinstance(attention, Int8Attention):
        raise Unfusable("its attention is not INT8")
    if qkv.widths != [out.inputs] * 3 or out.inputs % attention.head_dim:
        raise Unfusable(MISFIT)
    mlp = gather_mlp(parts, family, width := qkv.inputs, _ACTIVATIONS)
    for reader in (out, mlp.down) if mlp.activation == "relu" else (out,):
        if reader.rotate or reader.divisor is not None or reader.static_scale is None:
            raise Unfusable("a layer that should read codes rotates, divides or scales its input itself")
    scales = [parts.scale(family.attention, name) for name in SCALES]
    first, second = parts.norm(family.attention_norm, width), parts.norm(family.mlp_norm, width)
    return Int8Block(attention, scales, bool(layer.do_layer_norm_before), first, qkv, out, second, mlp)


def _admit(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], torch.Tensor]:
    if not is_decoder_call(args, kwargs) or not isinstance(kwargs.get(CACHE), Cache | None):
        raise Unfusable(ODD_CALL)
    check_input(args[0], axes=3)
    check_untracked(kwargs)
    block = gather(layer, vars(layer)[FAMILY], args[0].dtype, args[0].device)
    check_call(args[0], block.qkv)
    return functools.partial(_run, block, dense(args[0]), kwargs.get("attention_mask"), kwargs.get(CACHE))


def _run(block: Int8Block, x: torch.Tensor, mask: Any, cache: Cache | None) -> torch.Tensor:
    ops, dtype = route_for(x.device).blocks, x.dtype
    out_scale: Any = block.out.static_scale

    h: Any
    if block.norms_first:
        h = ops.norm_quantize(x, block.attention_norm, *block.qkv.rounding())
    else:
        h = block.qkv.quantize(ops, x)
    h = ops.project_to_codes(*h, block.qkv.parts, dtype, block.scales)
    h = block.attention.attend_merged(h, mask, cache, block.scales, out_scale)
    x = ops.project(h, out_scale, block.out.parts, dtype, x)

    up, activation, down = block.mlp
    if block.norms_first:
        h = ops.norm_quantize(x, block.mlp_norm, *up.rounding())
    else:
        *h, x = ops.norm_quantize(x, block.attention_norm, *up.rounding(keep_floats=True))
    if activation == "relu":
        h = ops.project_to_codes(*h, up.parts, dtype, [down.static_scale], True), down.static_scale
    else:
        h = ops.project(*h, up.parts, dtype)
        h = block.mlp.rows_for_down(ops, h)
    x = ops.project(*h, down.parts, dtype, x)
    return x if block.norms_first else normalize(x, block.mlp_norm)
