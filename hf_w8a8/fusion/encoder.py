"""The fused encoder layer: the decoder's producers and GEMM, around attention in both directions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.admission import ODD_CALL, check_call, fused_or_own
from hf_w8a8.fusion.encoder_attention import attention
from hf_w8a8.fusion.encoder_guard import EncoderBlock, gather
from hf_w8a8.fusion.family import FAMILY, EncoderFamily
from hf_w8a8.fusion.parts import check_input
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.ops.linear import FLOAT_TYPES

_BATCHED = ("hidden_states", "attention_mask")
_PACKED = ("hidden_states", "cu_seqlens", "position_embeddings")


class FusedEncoderLayer:
    """A mixin. A call that the guard turns down runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return fused_or_own(self, _admit, super().forward, args, kwargs)  # type: ignore[misc]


def _admit(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], torch.Tensor]:
    family = vars(layer)[FAMILY]
    inputs = dict(zip(_PACKED if family.packed else _BATCHED, args, strict=False), **kwargs)
    if len(inputs) != len(args) + len(kwargs):
        raise Unfusable(ODD_CALL)
    x: Any = inputs.pop("hidden_states", None)
    check_input(x, axes=2 if family.packed else 3)
    block = gather(layer, family, x.dtype, x.device)
    check_call(x, block.qkv)
    if family.packed:
        _check_packing(x, block.out.inputs // block.heads, inputs.get("cu_seqlens"), inputs.get("position_embeddings"))
    return functools.partial(_run, family, block, x, inputs)


def _check_packing(x: torch.Tensor, size: int, bounds: Any, angles: Any) -> None:
    if not torch.is_tensor(bounds) or bounds.ndim != 1 or len(bounds) < 2 or angles is None:
        raise Unfusable(ODD_CALL)
    cos, sin = angles
    if (
        {(part.shape, part.dtype, part.device) for part in angles} != {((len(x), size), cos.dtype, x.device)}
        or cos.dtype not in FLOAT_TYPES
        or size % 2
        or (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
    ):
        raise Unfusable("its rotary angles have an unexpected form")


def _run(family: EncoderFamily, block: EncoderBlock, x: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
    ops, x, dtype = route_for(x.device).blocks, dense(x), x.dtype
    attention_scale, mlp_scale = block.layer_scales or (None, None)

    # One name for each step's result, so that a large batch holds two of them at a time.
    h: Any = ops.norm_quantize(x, block.attention_norm, *block.qkv.rounding())
    h = ops.project(*h, block.qkv.parts, dtype)
    if block.qk_norms:
        ops.norm_in_place(h, block.qk_norms)
    if family.packed:
        ops.turn_in_place(h, *map(dense, inputs.pop("position_embeddings")))
    h = attention(ops, block, family, h, inputs)
    h = block.out.quantize(ops, h)
    x = ops.project(*h, block.out.parts, dtype, addend=x, gain=attention_scale)

    mlp = block.mlp
    h = ops.norm_quantize(x, block.mlp_norm, *mlp.up.rounding())
    h = ops.project(*h, mlp.up.parts, dtype, gate=mlp.gate)
    h = mlp.rows_for_down(ops, h)
    return ops.project(*h, mlp.down.parts, dtype, addend=x, gain=mlp_scale)
