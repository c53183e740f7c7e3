"""The fused all-INT8 decoder layer: only the residual stream is float, and every step writes the next one's codes."""

from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache

from hf_w8a8.fusion.family import FAMILY, Int8DecoderFamily
from hf_w8a8.fusion.int8_attention import SCALES, Int8Attention
from hf_w8a8.fusion.parts import MISFIT, Parts, Projection, Unfusable, check_input, check_mlp, children_of
from hf_w8a8.interception import recorded_outputs
from hf_w8a8.logs import log_once
from hf_w8a8.ops.blocks import Norm, dense, normalize
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.versions import CACHE


class Int8Block(NamedTuple):
    attention: Int8Attention
    scales: list[torch.Tensor]
    norms_first: bool
    attention_norm: Norm
    qkv: Projection
    out: Projection
    mlp_norm: Norm
    up: Projection
    activation: str | None  # None: a ReLU, which the GEMM applies
    down: Projection


class FusedInt8DecoderLayer:
    """A mixin. A call that the guard turns down runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The compiler fuses for itself, and a tracer cannot see our launches.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and FAMILY in vars(self):
            try:
                block = _admit(self, args, kwargs)
            except Unfusable as obstacle:
                log_once(f"{type(self).__name__} runs unfused: {obstacle}")
            else:
                return _run(block, dense(args[0]), kwargs.get("attention_mask"), kwargs.get(CACHE))
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def gather(layer: nn.Module, family: Int8DecoderFamily, dtype: torch.dtype, device: torch.device) -> Int8Block:
    """Raises `Unfusable` unless the layer's children are what the family describes, and nothing watches them."""
    parts = Parts(children_of(layer, family.borrows_from), family.norm_kinds, dtype, device)
    qkv, out = parts.projection(*family.qkv), parts.projection(family.out)
    up, down = parts.projection(*family.up), parts.projection(family.down)
    attention, width = parts.child(family.attention), qkv.inputs
    if not isinstance(attention, Int8Attention):
        raise Unfusable("its attention is not INT8")
    if qkv.widths != [out.inputs] * 3 or out.inputs % attention.head_dim or out.widths[0] != width:
        raise Unfusable(MISFIT)
    check_mlp(up, down, False, width)
    activation = None if type(parts.child(family.activation)) is nn.ReLU else parts.activation(family.activation)
    for reader in (out,) if activation else (out, down):
        if reader.rotate or reader.divisor is not None or reader.static_scale is None:
            raise Unfusable("a layer that should read codes rotates, divides or scales its input itself")
    scales = [parts.scale(family.attention, name) for name in SCALES]
    first, second = parts.norm(family.attention_norm, width), parts.norm(family.mlp_norm, width)
    return Int8Block(attention, scales, bool(layer.do_layer_norm_before), first, qkv, out, second, up, activation, down)


def _admit(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Int8Block:
    uses_old_keyword = CACHE != "past_key_values" and "past_key_values" in kwargs
    if len(args) != 1 or uses_old_keyword or not isinstance(kwargs.get(CACHE), Cache | None):
        raise Unfusable("it was not called as its model calls it")
    check_input(args[0], axes=3)
    block = gather(layer, vars(layer)[FAMILY], args[0].dtype, args[0].device)
    if "attentions" in recorded_outputs():
        raise Unfusable("output_attentions is set")
    if args[0].shape[2] != block.qkv.inputs:
        raise Unfusable("its input has another width")
    return block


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

    if block.norms_first:
        h = ops.norm_quantize(x, block.mlp_norm, *block.up.rounding())
    else:
        *h, x = ops.norm_quantize(x, block.attention_norm, *block.up.rounding(keep_floats=True))
    if block.activation is None:
        h = ops.project_to_codes(*h, block.up.parts, dtype, [block.down.static_scale], True), block.down.static_scale
    else:
        h = ops.project(*h, block.up.parts, dtype)
        h = ops.activate_quantize(h, block.activation, False, *block.down.rounding())
    x = ops.project(*h, block.down.parts, dtype, x)
    return x if block.norms_first else normalize(x, block.mlp_norm)
