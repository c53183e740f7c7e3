"""The fused encoder layer: the decoder's producers and GEMM, around attention in both directions."""

from typing import Any

import torch
from torch import nn

from hf_w8a8.fusion.encoder_attention import attention
from hf_w8a8.fusion.encoder_guard import EncoderBlock, gather
from hf_w8a8.fusion.family import FAMILY, EncoderFamily
from hf_w8a8.fusion.parts import Unfusable, check_input
from hf_w8a8.interception import recorded_outputs
from hf_w8a8.logs import log_once
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.ops.linear import FLOAT_TYPES

_BATCHED = ("hidden_states", "attention_mask")
_PACKED = ("hidden_states", "cu_seqlens", "position_embeddings")


class FusedEncoderLayer:
    """A mixin. A call that the guard turns down runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses for itself, and a tracer cannot see our launches.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and (family := vars(self).get(FAMILY)):
            inputs = dict(zip(_PACKED if family.packed else _BATCHED, args, strict=False), **kwargs)
            try:
                if len(inputs) != len(args) + len(kwargs):
                    raise Unfusable("it was not called as its model calls it")
                block = _admit(self, family, inputs)
            except Unfusable as obstacle:
                log_once(f"{type(self).__name__} runs unfused: {obstacle}")
            else:
                return _run(block, family, inputs.pop("hidden_states"), inputs)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def _admit(layer: nn.Module, family: EncoderFamily, inputs: dict[str, Any]) -> EncoderBlock:
    x: Any = inputs.get("hidden_states")
    check_input(x, axes=2 if family.packed else 3)
    block = gather(layer, family, x.dtype, x.device)
    if "attentions" in recorded_outputs():
        raise Unfusable("output_attentions is set")
    if x.shape[-1] != block.qkv.inputs:
        raise Unfusable("its input has another width")
    if family.packed:
        _check_packing(x, block.out.inputs // block.heads, inputs.get("cu_seqlens"), inputs.get("position_embeddings"))
    return block


def _check_packing(x: torch.Tensor, size: int, bounds: Any, angles: Any) -> None:
    if not torch.is_tensor(bounds) or bounds.ndim != 1 or len(bounds) < 2 or angles is None:
        raise Unfusable("it was not called as its model calls it")
    cos, sin = angles
    if (
        {(part.shape, part.dtype, part.device) for part in angles} != {((len(x), size), cos.dtype, x.device)}
        or cos.dtype not in FLOAT_TYPES
        or size % 2
        or (torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad))
    ):
        raise Unfusable("its rotary angles have an unexpected form")


def _run(block: EncoderBlock, family: EncoderFamily, x: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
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

    h = ops.norm_quantize(x, block.mlp_norm, *block.up.rounding())
    h = ops.project(*h, block.up.parts, dtype, gate=block.activation if family.gated else None)
    if h.shape[-1] < sum(block.up.widths):  # the projection has applied the gate
        h = block.down.quantize(ops, block.down.input_of(h))
    else:
        h = ops.activate_quantize(h, block.activation, family.gated, *block.down.rounding())
    return ops.project(*h, block.down.parts, dtype, addend=x, gain=mlp_scale)
