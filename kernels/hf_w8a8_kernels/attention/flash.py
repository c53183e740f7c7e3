"""Flash attention for prompts and encoders: causal, unmasked or under a packed mask.

Sequences lie along a batch's first axis, or end to end between bounds. A block's rows are a few tokens with all the
query heads of one KV head, so those heads read their keys once. A head is split into two powers of two, so one of 80
channels costs 64 + 16 and not 128.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.masks import span_of_mask, unpack_mask
from hf_w8a8_kernels.attention.softmax import LOG2_E, online_softmax_step
from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import AttentionTile


@triton.jit
def _first_slot(bounds: tl.tensor, sequence: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    """Leaves each sequence enough blocks of queries for its length, with no sum over those before it."""
    return tl.load(bounds + sequence) // TOKENS + sequence


@triton.jit
def _find_sequence(bounds: tl.tensor, count: tl.tensor, slot: tl.tensor, TOKENS: tl.constexpr) -> tl.tuple:
    """The one that a slot serves, and the slot's first query in it, which may lie past its end."""
    if bounds is None:
        return slot // count, slot % count * TOKENS
    else:
        low, high = count * 0, count
        while high - low > 1:
            middle = (low + high) // 2
            is_reached = _first_slot(bounds, middle, TOKENS) <= slot
            low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
        return low, tl.maximum(slot - _first_slot(bounds, low, TOKENS), 0) * TOKENS


@triton.jit
def _extent(bounds: tl.tensor, sequence: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Start and length, inside the tensor: the host has not seen the bounds, and transformers 5.17 may rewrite them."""
    if bounds is None:
        return total.to(tl.int64) * 0, total
    else:
        start = tl.maximum(tl.load(bounds + sequence), 0)
        return start.to(tl.int64), tl.minimum(tl.load(bounds + sequence + 1), total) - start


@triton.jit
def _load_part(
    rows: tl.tensor, is_row: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if is_row is not None:
        return tl.load(rows + channels, is_row & (channels < SIZE), 0.0)
    elif FIRST + COUNT > SIZE:
        return tl.load(rows + channels, channels < SIZE, 0.0)
    else:
        return tl.load(rows + channels)


@triton.jit
def _load(rows: tl.tensor, is_row: tl.tensor, MAIN: tl.constexpr, REST: tl.constexpr, SIZE: tl.constexpr) -> tl.tuple:
    """The parts of the heads at `rows` [rows, 1]. `is_row` is None where all exist."""
    if REST > 0:
        return _load_part(rows, is_row, 0, MAIN, SIZE), _load_part(rows, is_row, MAIN, REST, SIZE)
    else:
        return (_load_part(rows, is_row, 0, MAIN, SIZE),)


@triton.jit
def _flash_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_batch_stride: tl.tensor,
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
    mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_row_stride: tl.tensor,
    QUERY_STEP: tl.constexpr,
    KEY_STEP: tl.constexpr,
    VALUE_STEP: tl.constexpr,
    UNIT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    CAUSAL: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`count` is that of the sequences between the bounds or, without those, of each sequence's slots."""
    TOKENS: tl.constexpr = ROWS // GROUP
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    # A sequence's last tokens may have the most keys, so they start first.
    head, slot = tl.program_id(0) % KV_HEADS, slots - 1 - tl.program_id(0) // KV_HEADS
    sequence, first = _find_sequence(query_bounds, count, slot, TOKENS)
    query_start, length = _extent(query_bounds, sequence, query_total)
    key_start, key_count = _extent(key_bounds, sequence, key_total)
    past, batch = key_count - length, sequence.to(tl.int64) * (query_bounds is None)
    if (first >= length) | (CAUSAL & (past < 0)):
        return

    rows = tl.arange(0, ROWS)[:, None]
    tokens, heads = first + rows // GROUP, head * GROUP + rows % GROUP
    is_row = (rows < TOKENS * GROUP) & (tokens < length)
    queries += (batch * query_batch_stride + heads * query_head_stride) * UNIT + (query_start + tokens) * QUERY_STEP
    keys += (batch * key_batch_stride + head * key_head_stride) * UNIT + key_start * KEY_STEP
    values += (batch * value_batch_stride + head * value_head_stride) * UNIT + key_start * VALUE_STEP
    query = _load(queries, is_row, MAIN, REST, SIZE)

    largest, weight_sum = tl.full((ROWS,), -3e38, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head * GROUP + tl.arange(0, ROWS) % GROUP).to(tl.float32) * LOG2_E
        largest, weight_sum = tl.maximum(sink, -3e38), tl.where(sink > -3e38, 1.0, 0.0)
    if REST > 0:
        state = largest, weight_sum, tl.zeros((ROWS, MAIN), tl.float32), tl.zeros((ROWS, REST), tl.float32)
    else:
        state = largest, weight_sum, tl.zeros((ROWS, MAIN), tl.float32)  # type: ignore[assignment]

    # All rows see all keys before `whole`. The others that they see lie between `begin` and `end`.
    if mask is not None:
        mask += batch * mask_batch_stride + tl.minimum(tokens, tl.minimum(first + TOKENS, length) - 1) * mask_row_stride
        begin, whole, end = span_of_mask(mask, key_count, KEYS)
        begin = tl.maximum(begin, whole)
    elif CAUSAL:
        whole, end = (past + first + 1) // KEYS * KEYS, tl.minimum(past + first + TOKENS, key_count)
        begin = whole if window is None else tl.maximum(past + first + 1 - window, 0)
    else:
        whole, end = key_count // KEYS * KEYS, key_count
        begin = whole

    if window is None:
        tile = tl.arange(0, KEYS)[:, None]
        for key in range(0, whole, KEYS):
            key_tile = _load(keys + tl.cast(key, tl.int64) * KEY_STEP + tile * KEY_STEP, None, MAIN, REST, SIZE)
            value_tile = _load(values + tl.cast(key, tl.int64) * VALUE_STEP + tile * VALUE_STEP, None, MAIN, REST, SIZE)
            state = online_softmax_step(state, query, key_tile, value_tile, None, scaling, softcap)
    # A class token leaves a single key over, so without a mask the last ones go in narrow tiles.
    IS_PLAIN: tl.constexpr = mask is None and not CAUSAL
    EDGE: tl.constexpr = 16 if IS_PLAIN else KEYS
    edge = tl.arange(0, EDGE)
    for key in tl.range(begin, end, EDGE, num_stages=1 if IS_PLAIN else None):
        places, held = (key + edge)[None, :], (key + edge < end)[:, None]
        if mask is not None:
            visible = unpack_mask(mask, key, KEYS)
        elif CAUSAL:
            visible = places <= past + tokens
            if window is not None:
                visible &= places > past + tokens - window
        else:
            visible = places < end
        start = tl.cast(key, tl.int64)
        key_tile = _load(keys + start * KEY_STEP + edge[:, None] * KEY_STEP, held, MAIN, REST, SIZE)
        value_tile = _load(values + start * VALUE_STEP + edge[:, None] * VALUE_STEP, held, MAIN, REST, SIZE)
        state = online_softmax_step(state, query, key_tile, value_tile, visible, scaling, softcap)

    inverse = (1.0 / tl.maximum(state[1], 1e-30))[:, None]
    out += ((batch * length + query_start + tokens) * (KV_HEADS * GROUP) + heads) * SIZE
    for part in tl.static_range(len(query)):
        channels = part * MAIN + tl.arange(0, query[part].shape[1])[None, :]
        tl.store(out + channels, state[2 + part] * inverse, is_row & (channels < SIZE))


class Layout(NamedTuple):
    """`steps` are the strides between the tokens of queries, keys and values. The others are passed in `unit`s."""

    kv_heads: int
    group: int
    size: int
    dtype: torch.dtype
    steps: tuple[int, ...]
    unit: int = 8
    aligned: bool = True


class Variant(NamedTuple):
    is_causal: bool = False
    has_bounds: bool = False
    has_mask: bool = False
    is_capped: bool = False
    has_window: bool = False
    sinks: torch.dtype | None = None


@functools.cache
def flash_program(gpu: Gpu, tile: AttentionTile, layout: Layout, variant: Variant) -> Program:
    size, tensor = layout.size, pointer_to(layout.dtype)
    main = max(1 << size.bit_length() - 1, 16)
    rest = max(triton.next_power_of_2(size - main), 16) if size > main else 0
    types: dict[str, str | None] = dict.fromkeys(("queries", "keys", "values"), multiple_of_16(tensor, layout.aligned))
    types |= {f"{name}_{axis}_stride": "i64" for name in ("query", "key", "value") for axis in ("batch", "head")}
    types["out"] = multiple_of_16(tensor)
    types |= dict.fromkeys(("query_bounds", "key_bounds"), pointer_to(torch.int32) if variant.has_bounds else None)
    types |= dict.fromkeys(("query_total", "key_total", "count", "slots"), "i32") | {"scaling": "fp32"}
    types |= {"softcap": "fp32" if variant.is_capped else None, "window": "i32" if variant.has_window else None}
    types["sinks"] = pointer_to(variant.sinks) if variant.sinks else None
    types["mask"] = pointer_to(torch.int32) if variant.has_mask else None
    types |= dict.fromkeys(("mask_batch_stride", "mask_row_stride"), "i64")
    constants: dict[str, Any] = dict(zip(("QUERY_STEP", "KEY_STEP", "VALUE_STEP"), layout.steps, strict=True))
    constants |= {"UNIT": layout.unit, "KV_HEADS": layout.kv_heads, "GROUP": layout.group, "SIZE": size}
    constants |= {"MAIN": main, "REST": rest, "CAUSAL": variant.is_causal, "ROWS": tile.queries, "KEYS": tile.keys}
    constants["OVERLAP"] = gpu.overlaps_launches
    return Program(_flash_attention_kernel, gpu, types, constants, tile.warps, tile.stages)
