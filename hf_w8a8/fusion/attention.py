"""The step between an attention's two projections: q/k norms, RoPE, the write to the KV cache, and attention."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from transformers import EncoderDecoderCache

from hf_w8a8.attention.int8_module import SCALES, Int8Attention
from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import BIAS, SINKS, Cached, Causal, Dense, Merged, Problem, is_standard
from hf_w8a8.compat.cache import update_cache
from hf_w8a8.fallback import Uncapturable, Unfusable
from hf_w8a8.fusion.arguments import ANGLES, BOUNDS, MASK, SHARED, OddCall
from hf_w8a8.fusion.description import Attention
from hf_w8a8.fusion.mlp import code_scale
from hf_w8a8.fusion.parts import MISFIT, Parts, eps_of
from hf_w8a8.fusion.projection import Projection, Rows
from hf_w8a8.kv_cache.layer import KVShape
from hf_w8a8.kv_cache.table import Handle, PromptLayer, StandInLayer, can_read_mask, kernel_layer
from hf_w8a8.layers.partial_lora import ImageTokens
from hf_w8a8.ops.blocks import dense, values_of
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8.ops.protocols import CpuAttention, Kernels
from hf_w8a8_kernels.operands import CacheRef, Fresh, Growth, HeadLayout, Norm, Quantized, Rope, Weights


class Inputs(NamedTuple):
    """What a call adds. With `last_only`, only the last token's row is wanted. `bounds` part a packed input."""

    cache: Any = None
    mask: Any = None
    rope: Rope | None = None
    bounds: torch.Tensor | None = None
    options: Any = None
    last_only: bool = False
    shared: Any = None
    growth: Growth | None = None


class FusedAttention(NamedTuple):
    """It `is_merged` where attention can read the projection as it lies."""

    first: Projection
    last: Projection
    description: Attention
    module: Any
    kernels: Kernels | None
    layout: HeadLayout
    norms: tuple[Norm, Norm] | None
    options: dict[str, Any]
    query_factor: float
    is_merged: bool
    cpu_kernel: CpuAttention | None

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> Inputs:
        return inputs_for(self.description, self.options, x, arguments, cache, last_only)

    def start(self, rows: Rows, images: ImageTokens | None) -> torch.Tensor:
        return self.first.multiply(rows, images)

    def middle(self, qkv: torch.Tensor, inputs: Inputs) -> Rows:
        norms = self.norms
        if self.query_factor != 1:
            qkv[..., : self.last.inputs].mul_(self.query_factor)
        if norms and self.description.across_heads:
            self.first.ops.norm_in_place(qkv, norms)
            norms = None
        problem = self._as_merged(qkv, inputs) if self.is_merged else self._by_heads(qkv, norms, inputs)
        problem.cpu_kernel = self.cpu_kernel
        out = attend(problem)
        if inputs.last_only:
            out, qkv = out[:, -1:], qkv[:, -1:]
        if not self.layout.gated:
            return self.last.quantize(out)
        gates = qkv[..., : 2 * self.last.inputs].unflatten(-1, (self.layout.heads, 2, -1))[..., 1, :]
        return self.last.gate_quantize(out, gates, "sigmoid")

    def _as_merged(self, qkv: torch.Tensor, inputs: Inputs) -> Problem[Merged]:
        if inputs.rope:
            self.first.ops.apply_rope_(qkv, inputs.rope.cos, inputs.rope.sin)
        (*_, tokens, width), size = qkv.shape, self.description.head_dim
        shape = qkv.numel() // (tokens * width), self.layout.heads, tokens, size
        queries = qkv.as_strided(shape, (tokens * width, size, width, 1))
        return Problem(
            self.module, queries, Merged(qkv, inputs.bounds, self.kernels), _without_blank(inputs.mask), inputs.options
        )

    def _by_heads(self, qkv: torch.Tensor, norms: tuple[Norm, Norm] | None, inputs: Inputs) -> Problem[Any]:
        module, kernels, layout, (batch, count, _) = self.module, self.kernels, self.layout, qkv.shape
        kv_shape = KVShape(batch, layout.kv_heads, self.description.head_dim, qkv.dtype, qkv.device)
        implementation = module.config._attn_implementation
        if self.description.borrows is not None:
            return self._on_borrowed(qkv, norms, inputs)
        can_write = kernels and inputs.cache is not None and kv_shape.has_kernels(layout.heads)
        can_write = can_write and inputs.options.get(BIAS) is None  # the decode kernel adds none
        layer = kernel_layer(inputs.cache, module.layer_idx) if can_write else None
        if isinstance(layer, StandInLayer):
            return self._on_stand_in(qkv, norms, inputs, layer, kv_shape)
        is_step = (
            layer is not None
            and count == 1
            and is_standard(implementation)
            and can_read_mask(layer, inputs.mask, kv_shape)
        )
        is_short = layer is not None and is_step and layer.short_steps > 0
        cache_ref = None if layer is None else layer.claim(kv_shape, count)
        if layer is not None and cache_ref and is_step and self._can_stay_fresh:
            return self._fresh(qkv, norms, inputs, Cached(layer, cache_ref, kv_shape), inputs.mask, is_short)
        queries, keys, values = self._heads(qkv, norms, inputs, cache_ref, layer is not None and layer.int8)

        context: Cached | Dense
        if layer is not None and cache_ref and is_step:
            context = Cached(layer, cache_ref, kv_shape)
        elif layer is not None and cache_ref and layer.cumulative_length > count:
            context = Dense(*layer.visible_to(count))
        else:
            context = Dense(keys, values)
            if inputs.cache is not None and not cache_ref:
                context = Dense(*update_cache(inputs.cache, keys, values, module.layer_idx, inputs.options))
        if (lent := self.description.lends) is not None:
            inputs.shared[lent] = tuple(context) if isinstance(context, Dense) else cast(Any, layer).visible_to(count)
        return Problem(module, queries, context, inputs.mask, inputs.options, inputs.last_only, implementation)

    def _on_stand_in(
        self, qkv: torch.Tensor, norms: tuple[Norm, Norm] | None, inputs: Inputs, layer: StandInLayer, kv_shape: KVShape
    ) -> Problem[Any]:
        count, packing, kernels = qkv.shape[1], layer.packing, cast(Kernels, self.kernels)
        if not layer.is_blank(inputs.mask):
            raise Uncapturable("its attention takes a mask of its own")
        cache_ref = layer.claim(kv_shape, count)
        if count == 1 and not (layer.is_dense or layer.is_empty) and self._can_stay_fresh:
            return self._fresh(qkv, norms, inputs, Cached(layer, cache_ref, kv_shape), None, layer.is_short)
        # The keys' shift must be known before the first is rounded.
        writes_apart = packing is not None or (layer.int8 and layer.is_empty) or layer.in_float is not None
        queries, keys, values = self._heads(qkv, norms, inputs, None if writes_apart else cache_ref, layer.int8)
        if writes_apart:
            if layer.int8:
                lasts = keys if packing is None else keys.index_select(2, packing.bounds[1:] - 1).transpose(0, 2)
                kernels.write_key_affine(lasts, cache_ref)
            kernels.write(keys, values, cache_ref, layer.int8, packing)
        if isinstance(layer, PromptLayer) and not layer.is_empty:
            keys, values = layer.real.visible_to(count)
        if (lent := self.description.lends) is not None:
            inputs.shared[lent] = (Handle(layer, cache_ref, kv_shape, (keys, values) if layer.is_dense else None),) * 2
        if layer.in_float:
            cache_ref, layer = layer.in_float.claim(kv_shape, count), layer.in_float
            kernels.write(keys, values, cache_ref, False)
        context = Causal(keys, values, layer) if layer.is_dense else Cached(layer, cache_ref, kv_shape)
        problem = Problem(self.module, queries, context, None, inputs.options, inputs.last_only)
        if count > 1 and not problem.is_causal:
            raise Uncapturable("its attention is not causal")
        return problem

    @property
    def _can_stay_fresh(self) -> bool:
        """Whether the attention kernel can do for one token what `_heads` does."""
        return self.layout.kv_parts == 2 and self.layout.value_eps is None and self.description.lends is None

    def _fresh(
        self,
        qkv: torch.Tensor,
        norms: tuple[Norm, Norm] | None,
        inputs: Inputs,
        cached: Cached,
        mask: Any,
        is_short: bool,
    ) -> Problem[Cached]:
        queries = qkv[:, :, None, : self.description.head_dim].expand(-1, self.layout.heads, -1, -1)  # for their shape
        context = cached._replace(fresh=Fresh(qkv, self.layout, inputs.rope, norms, is_short))
        return Problem(self.module, queries, context, mask, inputs.options)

    def _on_borrowed(self, qkv: torch.Tensor, norms: tuple[Norm, Norm] | None, inputs: Inputs) -> Problem[Any]:
        queries, (keys, values) = (
            self._heads(qkv, norms, inputs, None, False)[0],
            inputs.shared[self.description.borrows],
        )
        if not isinstance(keys, Handle):
            context = Dense(keys.to(qkv.device), values.to(qkv.device))
            return Problem(self.module, queries, context, inputs.mask, inputs.options, inputs.last_only)
        layer, cache_ref, kv_shape, in_float = keys
        fits = kv_shape.has_kernels_for(queries)
        if not (fits and layer.is_blank(inputs.mask) and (in_float or qkv.shape[1] == cast(Any, layer).count)):
            raise Uncapturable("its queries do not fit the keys that it borrows")
        lent = Causal(*in_float, layer) if in_float else Cached(layer, cache_ref, kv_shape)
        return Problem(self.module, queries, lent, None, inputs.options, inputs.last_only)

    def _heads(
        self, qkv: torch.Tensor, norms: tuple[Norm, Norm] | None, inputs: Inputs, cache_ref: CacheRef | None, int8: bool
    ) -> Sequence[torch.Tensor]:
        """Queries, keys and values, [batch, heads, tokens, size] each. With a `cache_ref`, that is written too."""
        layout = self.layout
        if inputs.cache is inputs.rope is norms is None and layout == HeadLayout(layout.heads, layout.kv_heads):
            heads = qkv.view(*qkv.shape[:2], layout.stored, -1).transpose(1, 2)
            return heads.split_with_sizes([layout.heads, layout.kv_heads, layout.kv_heads], 1)
        if self.kernels and cache_ref:
            heads = self.kernels.queries_and_keys(qkv, layout, inputs.rope, norms, cache_ref, int8)
        else:
            heads = self.first.ops.queries_and_keys(qkv, layout, inputs.rope, norms)
        computed = heads.transpose(1, 2).split_with_sizes(layout.computed, 1)
        return (*computed, values_of(qkv, layout)) if len(computed) == 2 else computed


class AttentionOnCodes(NamedTuple):
    """Its module holds static scales, so the GEMM before it and the attention itself write the next step's codes."""

    first: Projection
    last: Projection
    description: Attention
    module: Int8Attention
    parts: list[Weights]
    scales: list[torch.Tensor]

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> Inputs:
        return inputs_for(self.description, {}, x, arguments, cache, False)

    def start(self, rows: Quantized, images: ImageTokens | None) -> torch.Tensor:
        return self.first.ops.project_to_codes(rows.codes, rows.scales, self.parts, self.first.dtype, self.scales)

    def middle(self, qkv: torch.Tensor, inputs: Inputs) -> Quantized:
        scale = code_scale(self.last)
        return Quantized(self.module.attend_merged(qkv, inputs.mask, inputs.cache, self.scales, scale), scale)


def inputs_for(
    attention: Attention,
    options: Mapping[str, Any],
    x: torch.Tensor,
    arguments: dict[str, Any],
    cache: Any,
    last_only: bool,
) -> Inputs:
    cache, mask = cache if attention.is_cached else None, arguments.get(MASK) if attention.takes_mask else None
    cache = cache.self_attention_cache if isinstance(cache, EncoderDecoderCache) else cache
    if cache is not None and not hasattr(cache, "update"):
        raise OddCall
    rope = _rope(attention.rope, arguments[ANGLES], x, attention.head_dim) if attention.rope else None
    bounds = arguments.get(BOUNDS) if x.ndim == 2 else None
    if x.ndim == 2 and (not torch.is_tensor(bounds) or bounds.ndim != 1 or len(bounds) < 2):
        raise OddCall
    return Inputs(
        cache, mask, rope, bounds, {**attention.keywords.of(arguments), **options}, last_only, arguments.get(SHARED)
    )


def bind_attention(parts: Parts, attention: Attention, is_packed: bool) -> FusedAttention | AttentionOnCodes:
    module, size = parts.child(attention.module), attention.head_dim
    qkv, out = parts.projection(*attention.qkv), parts.projection(attention.out)
    heads, of_queries = out.inputs // size, out.inputs * (1 + attention.gated)
    kv_parts = 0 if attention.borrows is not None else 1 if len(attention.qkv) == 2 else 2
    kv_heads = (sum(qkv.widths) - of_queries) // (kv_parts * size) if kv_parts else 1
    widths = [of_queries, *[kv_heads * size] * kv_parts]
    if qkv.widths not in (widths, [sum(widths)]) or out.inputs % size or kv_heads < 1 or heads % kv_heads:
        raise Unfusable(MISFIT)
    if isinstance(module, Int8Attention):
        return _on_codes(parts, attention, qkv, out)

    norms = _qk_norms(parts, attention, widths[:2] if attention.across_heads else [size, size])
    value_eps = eps_of(parts.child(attention.value_norm), attention.value_norm) if attention.value_norm else None
    layout = HeadLayout(heads, kv_heads, attention.interleaved, attention.gated, kv_parts, value_eps)
    is_plain = layout == HeadLayout(heads, kv_heads, attention.interleaved)
    if not is_plain and (attention.interleaved or (norms and attention.across_heads)):
        raise Unfusable("there is no kernel for the layout of its heads")
    is_merged = is_plain and not (attention.is_cached or attention.interleaved or heads != kv_heads)
    is_merged &= attention.lends is None
    is_merged &= (attention.across_heads or not norms) and attention.rope in (None, "halves" if is_packed else None)
    if is_packed and not is_merged:
        raise Unfusable("there is no kernel for its attention on packed tokens")
    options, factor = dict(attention.options), attention.query_factor
    if factor != 1 and (parts.backend.kernels or norms):
        options["scaling"], factor = options["scaling"] * factor, 1
    if attention.sinks:
        options[SINKS] = parts.tensor(attention.sinks, (heads,))
    module = module if attention.module else weakref.proxy(module)  # a layer holds its binding
    kernels, on_cpu = parts.backend.kernels, parts.backend.attend_on_cpu if parts.uses_kernels else None
    return FusedAttention(qkv, out, attention, module, kernels, layout, norms, options, factor, is_merged, on_cpu)


def _on_codes(parts: Parts, attention: Attention, qkv: Projection, out: Projection) -> AttentionOnCodes:
    module = parts.child(attention.module)
    if parts.wrappers:
        raise Unfusable(f"{min(parts.wrappers)} has an adapter (merge it to generate faster)")
    if not (qkv.lead and qkv.is_merged) or len(qkv.widths) != 3:
        raise Unfusable(f"{' and '.join(attention.qkv)} differ in rotation, bias or calibration")
    code_scale(out)
    scales = [module._buffers.get(name) for name in SCALES]
    for scale in scales:
        parts.check(attention.module, scale, torch.float32, (1,))
    return AttentionOnCodes(qkv._replace(row_kernels=None), out, attention, module, qkv.lead.parts, scales)


def _qk_norms(parts: Parts, attention: Attention, widths: list[int]) -> tuple[Norm, Norm] | None:
    if not attention.qk_norms:
        return None
    query, key = map(parts.defined_norm, (attention.qk_norms[0], attention.qk_norms[-1]), widths)
    kinds = ("rms",) if attention.across_heads else ("rms", "rms_plus_one")
    are_plain = query.kind in kinds and query.bias is None and key.bias is None
    if (
        not are_plain
        or (query.kind, query.eps) != (key.kind, key.eps)
        or (attention.across_heads and attention.interleaved)
    ):
        raise Unfusable("the norms of queries and keys differ, or are no RMS norms")
    return query, key


def _rope(pairs: str, angles: Any, x: torch.Tensor, size: int) -> Rope:
    cos, sin = angles
    leading, tokens, width = list(cos.shape[:-1]), list(x.shape[:-1]), Rope(cos, sin, pairs).channels
    if (
        (leading != tokens and (x.ndim == 2 or leading != [1, tokens[1]]))
        or width not in range(2 if x.ndim == 3 else size + size % 2, size + 1, 2)
        or (pairs == "quarters" and width % 4)
        or (sin.shape, sin.dtype, sin.device, cos.device) != (cos.shape, cos.dtype, x.device, x.device)
        or cos.dtype not in FLOAT_TYPES
    ):
        raise OddCall("its RoPE angles have an unexpected form")
    return Rope(dense(cos), dense(sin), pairs)


def _without_blank(mask: Any) -> Any:
    """While a graph is captured, transformers 5.17 passes a broadcast True in place of no mask."""
    is_broadcast = torch.is_tensor(mask) and mask.dtype is torch.bool and mask.is_cuda and mask.stride(-1) == 0
    return None if is_broadcast and torch.cuda.is_current_stream_capturing() else mask
