"""Causal flash attention of sequences that lie end to end, as a batching engine packs them.

A block's rows are a few tokens with all the query heads of one KV head, so those heads read their keys once.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.varlen_encoder import find_segment
from hf_w8a8_kernels.common import float_product, with_aligned_rows
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import AttentionTile, choose_packed_attention_tile

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def capped(scores: tl.tensor, scaling: tl.tensor, softcap: tl.tensor) -> tl.tuple:
    """The scores, and the factor that makes base-2 logarithms of them."""
    if softcap is None:
        return scores, scaling * _LOG2_E
    else:
        return 1 - 2 / (1 + tl.exp(scores * (2 * scaling / softcap))), softcap * _LOG2_E


@triton.jit
def online_softmax_step(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    scaling: tl.tensor,
    softcap: tl.tensor,
) -> tl.tuple:
    """One step of the running softmax. `visible` is None where every row sees every key."""
    largest, weight_sum, total = state
    scores, factor = capped(float_product(query, keys.T, None), scaling, softcap)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1) * factor)
    weights = tl.exp2(tl.fma(scores, factor, (new_largest * -1.0)[:, None]))
    rescale = tl.exp2(largest - new_largest)
    total = float_product(weights.to(query.dtype), values, total * rescale[:, None])
    return new_largest, tl.fma(weight_sum, rescale, tl.sum(weights, 1)), total


@triton.jit
def _extent(bounds: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Start and length, inside the tensor: the warm-up of transformers 5.17 rewrites the bounds of a running step."""
    start = tl.maximum(tl.load(bounds + sequence), 0)
    return start, tl.minimum(tl.load(bounds + sequence + 1), total) - start


@triton.jit
def _packed_attention_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    out: tl.tensor,
    query_bounds: tl.tensor,
    key_bounds: tl.tensor,
    query_total: tl.tensor,
    key_total: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    scaling: tl.tensor,
    softcap: tl.tensor,
    window: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = ROWS // GROUP
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    # A sequence's last tokens have the most keys, so they start first.
    head, slot = tl.program_id(0) % KV_HEADS, slots - 1 - tl.program_id(0) // KV_HEADS
    sequence, first = find_segment(query_bounds, count, slot, TOKENS)
    query_start, length = _extent(query_bounds, sequence, query_total)
    key_start, key_count = _extent(key_bounds, sequence, key_total)
    if (first >= length) | (key_count < length):
        return

    rows, channels, tile = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :], tl.arange(0, KEYS)
    tokens, heads = first + rows // GROUP, (head * GROUP + rows % GROUP)[:, None]
    inside = ((rows < TOKENS * GROUP) & (tokens < length))[:, None] & (channels < SIZE)
    packed = (query_start + tokens).to(tl.int64)[:, None]
    query = tl.load(queries + packed * query_stride + heads * query_head_stride + channels, inside, 0.0)
    keys += key_start * key_stride + head * key_head_stride + (tile[:, None] * key_stride + channels)
    values += key_start * value_stride + head * value_head_stride + (tile[:, None] * value_stride + channels)

    past = key_count - length
    own, end = (past + tokens)[:, None], tl.minimum(past + first + TOKENS, key_count)
    state = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, PADDED), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + rows % GROUP).to(tl.float32) * _LOG2_E
        state = tl.maximum(sink, -3e38), tl.where(sink > -3e38, 1.0, 0.0), state[2]
    if window is None:
        begin = (past + first + 1) // KEYS * KEYS
        for key in range(0, begin, KEYS):
            key_tile = tl.load(keys + key * key_stride, channels < SIZE, 0.0)
            value_tile = tl.load(values + key * value_stride, channels < SIZE, 0.0)
            state = online_softmax_step(state, query, key_tile, value_tile, None, scaling, softcap)
    else:
        begin = tl.maximum(past + first + 1 - window, 0)
    for key in range(begin, end, KEYS):
        held, visible = (key + tile < end)[:, None] & (channels < SIZE), (key + tile)[None, :] <= own
        if window is not None:
            visible &= (key + tile)[None, :] > own - window
        key_tile = tl.load(keys + key * key_stride, held, 0.0)
        value_tile = tl.load(values + key * value_stride, held, 0.0)
        state = online_softmax_step(state, query, key_tile, value_tile, visible, scaling, softcap)

    mean = state[2] * (1.0 / tl.maximum(state[1], 1e-30))[:, None]
    tl.store(out + (packed * (KV_HEADS * GROUP) + heads) * SIZE + channels, mean, inside)


def token_types(dtype: torch.dtype) -> dict[str, str | None]:
    """Of a kernel's first parameters: queries, keys and values [tokens, heads, size], each with its strides."""
    types: dict[str, str | None] = {}
    for tensor, one in (("queries", "query"), ("keys", "key"), ("values", "value")):
        types[tensor] = multiple_of_16(pointer_to(dtype))
        types |= dict.fromkeys((f"{one}_stride", f"{one}_head_stride"), multiple_of_16("i64"))
    return types


@functools.cache
def packed_attention_program(
    gpu: Gpu,
    tile: AttentionTile,
    kv_heads: int,
    group: int,
    size: int,
    dtype: torch.dtype,
    is_capped: bool,
    has_window: bool,
    sinks: torch.dtype | None = None,
) -> Program:
    types = token_types(dtype) | {"out": multiple_of_16(pointer_to(dtype))}
    types |= dict.fromkeys(("query_bounds", "key_bounds"), pointer_to(torch.int32))
    types |= dict.fromkeys(("query_total", "key_total", "count", "slots"), "i32") | {"scaling": "fp32"}
    types |= {"softcap": "fp32" if is_capped else None, "window": "i32" if has_window else None}
    types["sinks"] = pointer_to(sinks) if sinks else None
    constants = {"KV_HEADS": kv_heads, "GROUP": group, "SIZE": size, "PADDED": triton.next_power_of_2(size)}
    constants |= {"ROWS": tile.queries, "KEYS": tile.keys, "OVERLAP": gpu.overlaps_launches}
    return Program(_packed_attention_kernel, gpu, types, constants, tile.warps, tile.stages)


def attend_packed(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bounds: tuple[torch.Tensor, torch.Tensor],
    scaling: float,
    softcap: float | None,
    window: int | None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """All are [tokens, heads, size], with up to 16 query heads for each KV head. `scaling` is positive.

    The int32 `bounds` of queries and of keys part the sequences, whose queries are their last tokens. Tokens past the
    last bound get zeros.
    """
    (tokens, heads, size), kv_heads, count = queries.shape, keys.shape[1], len(bounds[0]) - 1
    gpu, group = describe_gpu(queries.get_device()), heads // kv_heads
    tile = choose_packed_attention_tile(gpu, tokens <= count, size, queries.dtype.itemsize)
    kinds = queries.dtype, softcap is not None, window is not None, None if sinks is None else sinks.dtype
    program = packed_attention_program(gpu, tile, kv_heads, group, size, *kinds)
    aligned = [with_aligned_rows(tensor) for tensor in (queries, keys, values)]
    out, slots = queries.new_zeros(queries.shape), tokens // (tile.queries // group) + count
    addresses = *(number for _, numbers in aligned for number in numbers), *(t.data_ptr() for t in (out, *bounds))
    program.launch(
        slots * kv_heads, *addresses, tokens, len(keys), count, slots, scaling, softcap, window, address_of(sinks)
    )
    return out
