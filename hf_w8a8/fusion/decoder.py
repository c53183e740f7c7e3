"""The fused decoder layer: four GEMMs, each fed by a kernel that also does the work before it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion import last_token
from hf_w8a8.fusion.admission import ODD_CALL, check_untracked, fused_or_own, is_decoder_call
from hf_w8a8.fusion.attention import attention
from hf_w8a8.fusion.family import FAMILY, DecoderFamily
from hf_w8a8.fusion.guard import Block, gather
from hf_w8a8.fusion.moe import Mixture, add_mixture
from hf_w8a8.fusion.parts import Projection, check_input
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS
from hf_w8a8.ops.blocks import Norm, Rows, dense
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.ops.linear import FLOAT_TYPES


class FusedDecoderLayer:
    """A mixin. A call that the guard turns down runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return fused_or_own(self, _admit, super().forward, args, kwargs)  # type: ignore[misc]


def _admit(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], torch.Tensor]:
    angles, cache, images = kwargs.get("position_embeddings"), kwargs.get(CACHE), kwargs.get(IMAGE_TOKENS)
    if not is_decoder_call(args, kwargs) or angles is None or not (cache is None or hasattr(cache, "update")):
        raise Unfusable(ODD_CALL)
    (x,), (cos, sin) = args, angles
    check_input(x, axes=3)
    check_untracked(kwargs, cos)
    block = gather(layer, vars(layer)[FAMILY], x.dtype, x.device, images is not None)
    if images is not None and images.span.stop > x.shape[0] * x.shape[1]:
        raise Unfusable("its image tokens lie outside its input")
    if kwargs.get("output_attentions") or block.attention.config.output_attentions:
        raise Unfusable("output_attentions is set")
    if (
        x.shape[2] != block.qkv.inputs
        or cos.shape[:-1] not in (x.shape[:2], (1, x.shape[1]))
        or cos.shape[-1] not in range(2, block.attention.head_dim + 1, 2)
        or (sin.shape, sin.dtype, sin.device, cos.device) != (cos.shape, cos.dtype, x.device, x.device)
        or cos.dtype not in FLOAT_TYPES
    ):
        raise Unfusable("its input or its rotary angles have an unexpected form")
    return functools.partial(_run, block, vars(layer)[FAMILY], x, dict(kwargs), last_token.ends_at(layer))


def _run(block: Block, family: DecoderFamily, x: torch.Tensor, kwargs: dict[str, Any], last_only: bool) -> torch.Tensor:
    ops, x, images = route_for(x.device).blocks, dense(x), kwargs.pop(IMAGE_TOKENS, None)
    after_attention, after_mlp = block.output_norms or (None, None)
    keep_floats, last_only = images is not None, last_only and images is None

    def quantize(floats: torch.Tensor, projection: Projection) -> Rows:
        rows = projection.quantize(ops, floats)
        return (*rows, floats) if keep_floats else rows

    def project(
        rows: Rows, projection: Projection, addend: torch.Tensor | None = None, gate: str | None = None
    ) -> torch.Tensor:
        if images is None:
            return ops.project(rows[0], rows[1], projection.parts, x.dtype, addend, gate)
        base = ops.project(rows[0], rows[1], projection.parts, x.dtype, addend)
        return ops.add_low_rank(base, rows[2], projection.branches, images.span, images.gaps_on(x.device), gate)

    def project_onto(rows: Rows, projection: Projection, norm: Norm | None, residual: torch.Tensor) -> torch.Tensor:
        if norm is None:
            return project(rows, projection, residual)
        return ops.norm_add(project(rows, projection), norm, residual)

    # One name for each step's result, so that a long prompt holds two of them at a time.
    h: Any = ops.norm_quantize(x, block.attention_norm, *block.qkv.rounding(keep_floats))
    h = project(h, block.qkv)
    h = attention(ops, block, family, h, kwargs, last_only)
    if last_only:
        h, x = h[:, -1:], dense(x[:, -1:])
    h = quantize(dense(h) if keep_floats else h, block.out)
    x = project_onto(h, block.out, after_attention, x)

    if isinstance(block.mlp, Mixture):
        return add_mixture(x, block.mlp_norm, block.mlp)
    mlp = block.mlp
    h = ops.norm_quantize(x, block.mlp_norm, *mlp.up.rounding(keep_floats))
    h = project(h, mlp.up, gate=mlp.gate)
    h = mlp.rows_for_down(ops, h, keep_floats)
    return project_onto(h, mlp.down, after_mlp, x)
