"""Latent attention as a branch of a fused layer. The cache holds each token's latent and its rotated key."""

from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Absorbed, Causal, Dense, Problem, is_standard
from hf_w8a8.compat.cache import update_cache
from hf_w8a8.fallback import Uncapturable, Unfusable
from hf_w8a8.fusion.arguments import POSITIONS, OddCall
from hf_w8a8.fusion.attention import Inputs, inputs_for
from hf_w8a8.fusion.description import Latent
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import Projection, Rows
from hf_w8a8.kv_cache.layer import KVShape
from hf_w8a8.kv_cache.table import PromptLayer, StandInLayer, can_read_mask, kernel_layer
from hf_w8a8.layers.partial_lora import ImageTokens
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.protocols import Kernels
from hf_w8a8_kernels.operands import CacheRef, Expansion, Growth, Norm, Rope


class FusedLatent(NamedTuple):
    """Without an `expansion`, as with an adapter on `to_heads`, each call expands the whole cache."""

    first: Projection
    last: Projection
    description: Latent
    module: Any
    kernels: Kernels | None
    query_norm: Norm | nn.Module | None
    to_queries: Projection | None
    latent_norm: Norm
    to_heads: Projection
    expansion: Expansion | None
    heads: int

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> Inputs:
        attention, growth = self.description.attention, self.description.growth
        inputs = inputs_for(attention, attention.options, x, arguments, cache, last_only)
        if cast(Rope, inputs.rope).channels != self.first.widths[1] - self.to_heads.inputs:
            raise OddCall("its RoPE angles have an unexpected form")
        if growth is None:
            return inputs
        positions = arguments.get(POSITIONS)
        if not torch.is_tensor(positions) or positions.shape not in (x.shape[:2], (1, x.shape[1])):
            raise OddCall
        return inputs._replace(growth=Growth(dense(positions.to(x.device, torch.int64).expand(x.shape[:2])), *growth))

    def start(self, rows: Rows, images: ImageTokens | None) -> list[torch.Tensor]:
        queries, compressed = self.first.multiply_apart(rows)
        if self.to_queries:
            queries = self.to_queries.multiply(self.to_queries.norm_quantize(dense(queries), self.query_norm), None)
        return [queries, compressed]

    def middle(self, projected: list[torch.Tensor], inputs: Inputs) -> Rows:
        (batch, count, width), rank, module = projected[1].shape, self.to_heads.inputs, self.module
        kv_shape = KVShape(batch, 1, rank, projected[1].dtype, projected[1].device).with_values(width - rank)
        layer = kernel_layer(inputs.cache, module.layer_idx) if self.kernels and kv_shape.has_latent_kernels() else None
        is_stand_in, is_step = isinstance(layer, StandInLayer), False
        if isinstance(layer, StandInLayer):
            if layer.int8 or layer.packing or not layer.is_blank(inputs.mask) or not (layer.is_dense or self.expansion):
                raise Uncapturable("its latent attention has an INT8 cache, an adapter or a mask of its own")
        elif layer is not None:
            is_step = (
                count == 1
                and is_standard(module.config._attn_implementation)
                and can_read_mask(layer, inputs.mask, kv_shape)
            )
        cache_ref = None if layer is None or layer.int8 else layer.claim(kv_shape, count)
        queries, latents, rotated = self._heads(projected, inputs, cache_ref)

        mask = None if is_stand_in else inputs.mask
        context: Any
        if (
            layer
            and cache_ref
            and self.expansion
            and (is_step or (isinstance(layer, StandInLayer) and not layer.is_dense))
        ):
            context = Absorbed(layer, cache_ref, self.expansion)
        elif isinstance(layer, StandInLayer):
            held = (
                layer.real.visible_to(count)
                if isinstance(layer, PromptLayer) and not layer.is_empty
                else (latents, rotated)
            )
            context = Causal(*self._expanded(*held), layer)
        elif layer and cache_ref:
            context = Dense(*self._expanded(*layer.visible_to(count)))
        elif inputs.cache is not None:
            context = Dense(
                *self._expanded(*update_cache(inputs.cache, latents, rotated, module.layer_idx, inputs.options))
            )
        else:
            context = Dense(*self._expanded(latents, rotated))
        out = attend(Problem(module, queries.transpose(1, 2), context, mask, inputs.options, inputs.last_only))
        return self.last.quantize(out[:, -1:] if inputs.last_only else out)

    def _heads(
        self, projected: list[torch.Tensor], inputs: Inputs, cache_ref: CacheRef | None
    ) -> tuple[torch.Tensor, ...]:
        given = projected[0], projected[1], self.heads, self.latent_norm, cast(Rope, inputs.rope), inputs.growth
        if self.kernels and cache_ref:
            return self.kernels.latent_heads(*given, cache_ref)
        return self.first.ops.latent_heads(*given)

    def _expanded(self, latents: torch.Tensor, rotated: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values [batch, heads, tokens, size]."""
        if type(latents) is not torch.Tensor:
            raise Uncapturable("the attention kernel has no form for its latents")
        heads = self.to_heads.multiply(self.to_heads.quantize(dense(latents[:, 0])), None).unflatten(
            -1, (self.heads, -1)
        )
        size = self.last.inputs // self.heads
        keys = torch.cat([heads[..., :-size], rotated.transpose(1, 2).expand(-1, -1, self.heads, -1)], -1)
        return keys.transpose(1, 2), heads[..., -size:].transpose(1, 2)


def bind_latent(parts: Parts, latent: Latent) -> FusedLatent:
    attention = latent.attention
    first, last, to_heads = (
        parts.projection(*attention.qkv),
        parts.projection(attention.out),
        parts.projection(latent.to_heads),
    )
    to_queries = parts.projection(latent.to_queries) if latent.to_queries else None
    heads, rank = (to_queries or first).widths[0] // attention.head_dim, to_heads.inputs
    key_size = attention.head_dim - (first.widths[1] - rank)
    fits = (
        to_heads.widths[0] == heads * key_size + last.inputs
        and not last.inputs % heads
        and 0 < key_size < attention.head_dim
    )
    if not fits or (to_queries and to_queries.inputs != first.widths[0]):
        raise Unfusable(MISFIT)
    norm = parts.defined_norm(latent.latent_norm, rank)
    if norm.kind != "rms" or norm.bias is not None:
        raise Unfusable(f"{latent.latent_norm.path} is no plain RMS norm")
    expansion = None
    if to_heads.lead and not (to_heads.keeps_floats or to_heads.lead.collective) and key_size <= 256:
        (codes, scales, bias), (rotate, divisor, static_scale) = to_heads.lead.parts[0], to_heads.rounding
        if bias is None and static_scale is None and codes.data_ptr() % 16 == 0:
            expansion = Expansion(codes, scales, rotate, divisor, rank, key_size)
    query_norm, module = parts.norm(latent.query_norm, first.widths[0]), parts.child(attention.module)
    return FusedLatent(
        first, last, latent, module, parts.backend.kernels, query_norm, to_queries, norm, to_heads, expansion, heads
    )
