"""The backends that run our kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.attention.problem import (
    BIAS,
    SINKS,
    Absorbed,
    Cached,
    Causal,
    Codes,
    Dense,
    Merged,
    Packed,
    Problem,
    cap_and_window,
    flash_is_faster,
    is_plainly_causal,
    is_standard,
)
from hf_w8a8.fallback import Uncapturable, log_once
from hf_w8a8.kv_cache.layer import MAX_GROUP
from hf_w8a8.kv_cache.table import locate_mask
from hf_w8a8.ops import cpu
from hf_w8a8.ops.dispatch import backend_for, kernels_for

# What changes the result of transformers' attention functions, besides the scaling and causality.
_VARIANTS = (BIAS, "softcap", "sliding_window", SINKS, "cu_seq_lens_q")


def decode(problem: Problem[Cached]) -> torch.Tensor:
    (layer, cache_ref, kv_shape, fresh), queries = problem.context, problem.queries.transpose(1, 2)
    mask, options = locate_mask(problem.mask, cache_ref), (problem.scaling, *cap_and_window(problem))
    return kernels_for(kv_shape.device).attend(
        queries, kv_shape.kv_heads, cache_ref, layer.int8, mask, *options, problem.sinks, 0, fresh
    )


def decode_latents(problem: Problem[Absorbed]) -> torch.Tensor:
    (_, cache_ref, expansion), (_, heads, _, size) = problem.context, problem.queries.shape
    kernels, group = kernels_for(problem.queries.device), max(n for n in range(1, MAX_GROUP + 1) if heads % n == 0)
    queries, mask = kernels.absorb(problem.queries.transpose(1, 2), expansion), locate_mask(problem.mask, cache_ref)
    options = problem.scaling, *cap_and_window(problem), problem.sinks, size - expansion.key_size
    means = kernels.attend(queries, heads // group, cache_ref, False, mask, *options)
    return kernels.expand(means.unflatten(-1, (heads, -1)), expansion)


def causal_at_one_size(
    attend: Callable[[Problem[Causal]], torch.Tensor], problem: Problem[Causal]
) -> torch.Tensor | None:
    """The kernels need keys and values of one size, a multiple of 16, so they are padded."""
    queries, (keys, values, layer) = problem.queries, problem.context
    size, options = values.shape[3], problem.options | {"scaling": problem.scaling}
    widest = -(-max(keys.shape[3], size) // 16) * 16
    if keys.shape[3] == size == widest:
        return None
    queries, keys, values = (
        each if each.shape[3] == widest else F.pad(each, (0, widest - each.shape[3]))
        for each in (queries, keys, values)
    )
    out = attend(replace(problem, queries=queries, context=Causal(keys, values, layer), options=options))
    return out.unflatten(-1, (-1, widest))[..., :size].flatten(2)


def causal_on_hopper(problem: Problem[Causal]) -> torch.Tensor | None:
    keys, values, _ = problem.context
    has_whole_tiles = (keys.shape[2] - problem.queries.shape[2]) % 128 == 0  # ahead of the queries
    return _on_hopper(problem, keys, values) if is_plainly_causal(problem) and has_whole_tiles else None


def causal_flash(problem: Problem[Causal]) -> torch.Tensor:
    queries, (keys, values, layer) = problem.queries, problem.context
    if problem.scaling <= 0:
        raise Uncapturable("its attention's scaling is not positive")
    kernels, options = kernels_for(queries.device), (*cap_and_window(problem), problem.sinks)
    if not layer.packing:
        return kernels.attend_densely(queries, keys, values, None, problem.scaling, True, *options)
    flat, bounds = [each[0].transpose(0, 1) for each in (queries, keys, values)], layer.packing.bounds
    return kernels.attend_packed(flat[0], flat[1], flat[2], (bounds, bounds), problem.scaling, *options).flatten(1)[
        None
    ]


def masked(problem: Problem[Dense]) -> torch.Tensor | None:
    """What transformers' SDPA computes under a bool mask."""
    queries, (keys, values), mask, options = problem.queries, problem.context, problem.mask, problem.options
    batch, heads, tokens, size = queries.shape
    if queries.itemsize != 2 or size > 128 or problem.scaling <= 0:
        return None
    if (kernels := backend_for(queries.device).kernels) is None:
        return None
    if problem.implementation != "sdpa" or not is_standard("sdpa"):
        return None
    if options.get("dropout") or options.get("softcap") is not None or options.get(BIAS) is not None:
        return None
    # The kernel takes bare addresses.
    if not all(
        type(each) is torch.Tensor and each.ndim == 4 and each.device == queries.device for each in (keys, values, mask)
    ):
        return None
    _, kv_heads, length, _ = keys.shape
    fits = keys.shape == values.shape == (batch, kv_heads, length, size) and keys.dtype == values.dtype == queries.dtype
    is_grouped = heads % kv_heads == 0 and heads // kv_heads <= MAX_GROUP
    spans = mask.dtype is torch.bool and mask.shape[1::2] == (1, length) and length > 0
    if not (fits and is_grouped and spans and len(mask) in (1, batch) and mask.shape[2] in (1, tokens)):
        return None
    return kernels.attend_densely(queries, keys, values, mask.expand(batch, 1, tokens, length), problem.scaling)


def causal_prefill(problem: Problem[Dense]) -> torch.Tensor | None:
    """What transformers' SDPA computes without a mask."""
    queries, (keys, values), options = problem.queries, problem.context, problem.options
    if problem.mask is not None or problem.implementation != "sdpa" or not is_standard("sdpa"):
        return None
    if (backend := backend_for(queries.device)).kernels is None:
        return None
    if options.get("softcap") is not None or options.get(BIAS) is not None or not problem.is_causal:
        return None
    if type(keys) is not torch.Tensor or type(values) is not torch.Tensor:
        return None
    (batch, heads, tokens, size), kv_heads = queries.shape, keys.shape[1]
    expected = (batch, kv_heads, tokens, size), queries.dtype, queries.device
    if heads % kv_heads or any((item.shape, item.dtype, item.device) != expected for item in (keys, values)):
        return None
    if not flash_is_faster(problem) or heads // kv_heads > MAX_GROUP:
        return _on_hopper(problem, keys, values)
    return backend.kernels.attend_densely(queries, keys, values, None, problem.scaling, True)


def on_the_cpu(problem: Problem[Dense]) -> torch.Tensor | None:
    """What SDPA or the eager function computes. Both take a window from the mask."""
    queries, (keys, values), mask, options = problem.queries, problem.context, problem.mask, problem.options
    name, bias = problem.implementation, options.get(BIAS)
    if not (problem.cpu_kernel and name in ("sdpa", "eager") and is_standard(name)):
        return None
    if options.get("dropout") or options.get("softcap") is not None or options.get(SINKS) is not None:
        return None
    # The kernel takes bare addresses.
    given = [each for each in (queries, keys, values, mask, bias) if each is not None]
    if not all(type(each) is torch.Tensor and each.is_cpu and each.ndim == 4 for each in given):
        return None
    (batch, heads, tokens, size), (_, kv_heads, length, _) = queries.shape, keys.shape
    is_causal = mask is None and name == "sdpa" and tokens > 1 and bool(problem.is_causal)
    if mask is not None and (mask.dtype is not torch.bool or name == "eager"):
        mask, bias = None, mask if bias is None else bias + mask
    elif mask is not None and bias is not None and (batch * tokens <= cpu.GRAPHED_ROWS or not mask.any(-1).all()):
        # transformers then gives a query that sees no key the mean of all. A graph cannot look for one.
        mask, bias = None, bias.where(mask, torch.finfo(bias.dtype).min)
    fits = keys.shape == values.shape == (batch, kv_heads, length, size) and heads % kv_heads == 0
    are_floats = all(each is None or each.dtype is torch.float32 for each in (queries, keys, values, bias))
    is_spanned = all(each is None or each.shape[3] == length for each in (mask, bias))
    if not (fits and are_floats and is_spanned) or (is_causal and tokens != length):
        return None
    return problem.cpu_kernel(queries, keys, values, mask, bias, problem.scaling, is_causal)


def _on_hopper(problem: Problem[Any], keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor | None:
    queries, kernel = problem.queries, backend_for(keys.device).attend_causally
    fits = queries.shape[3] in (64, 128) and queries.dtype.itemsize == 2 and problem.scaling > 0
    return kernel(queries, keys, values, problem.scaling, problem.last_only) if kernel and fits else None


def segments(problem: Problem[Merged]) -> torch.Tensor | None:
    (qkv, bounds, kernels), (_, heads, tokens, size) = problem.context, problem.queries.shape
    if kernels is None:
        return None
    is_plain = (
        problem.mask is None and not problem.is_causal and all(problem.options.get(name) is None for name in _VARIANTS)
    )
    if not (is_plain and is_standard(problem.implementation) and size <= 128 and problem.scaling > 0):
        if bounds is not None:
            log_once(f"{type(problem.module).__name__} runs window by window: it is custom, or its heads are too wide")
        return None
    if bounds is not None:
        return kernels.attend_in_segments(qkv, heads, problem.scaling, bounds.to(qkv.device, torch.int32).contiguous())
    # On an H100, our smaller tiles waste less than cuDNN's on a length such as 1025, and lose on wider heads.
    beats_cudnn = size <= 64 and tokens <= 2048 and qkv.itemsize == 2
    return kernels.attend_in_segments(qkv, heads, problem.scaling, None) if beats_cudnn else None


def paged_decode(problem: Problem[Packed]) -> torch.Tensor | None:
    if (pages := problem.context.pages) is None:
        return None
    (queries, keys, values), options = _token_first(problem), problem.options
    table, bounds = options["block_table"], options["cu_seq_lens_k"]
    return (
        kernels_for(queries.device)
        .attend_paged(queries, keys, values, pages, table, bounds, problem.scaling, options.get("softcap"))
        .flatten(1)[None]
    )


def packed_prefill(problem: Problem[Packed]) -> torch.Tensor:
    (queries, keys, values), options = _token_first(problem), problem.options
    bounds, window = (options["cu_seq_lens_q"], options["cu_seq_lens_k"]), options.get("sliding_window") or None
    return (
        kernels_for(queries.device)
        .attend_packed(queries, keys, values, bounds, problem.scaling, options.get("softcap"), window)
        .flatten(1)[None]
    )


def _token_first(problem: Problem[Packed]) -> list[torch.Tensor]:
    keys, values, pages = problem.context
    # The kernels take bare addresses.
    if len(kinds := {(each.dtype, each.device) for each in (problem.queries, keys, values, *(pages or ()))}) > 1:
        raise TypeError(f"Queries, keys, values and their cache need one dtype and one device, but have {kinds}.")
    return [tensor[0].transpose(0, 1) for tensor in (problem.queries, keys, values)]


def on_codes(problem: Problem[Codes]) -> torch.Tensor | None:
    queries, (context, scales, out) = problem.queries, problem.context
    # The compiler and the tracer cannot see our launches.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or not (kernels := backend_for(queries.device).kernels):
        return None
    if queries.shape[3] % 16 or queries.shape[3] > 128:
        log_once("INT8 attention runs in plain torch: the kernel needs heads of a multiple of 16, up to 128")
        return None
    if not all(scale.device == queries.device and scale.dtype is torch.float32 for scale in scales):
        raise TypeError(f"INT8 attention needs float32 scales on {queries.device}.")
    return kernels.attend_codes(queries, context, problem.mask, scales, problem.scaling, out)
