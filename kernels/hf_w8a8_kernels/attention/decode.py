"""Attention of new tokens to a float or INT8 cache, which holds them already.

One token may instead come fresh from its projection. Each block then does the norms and RoPE of its own queries, and
one writes the token to the cache. That spares a launch. With a float cache, it takes the token from its registers.

A block takes all the query heads of one KV head, for one token or a few, over one split of the cache. The grid depends
on the queries alone, and the splits are worked out on the GPU, so a captured launch serves every length. A second
kernel joins the partials. On Hopper, step.py serves a short float cache in one launch.

In latent attention the cache has one head: latents in place of keys, and the keys' rotated part in place of values. A
query meets both, and the latents are what is averaged. Its heads go in groups, as if each group had such a KV head.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.join import count_splits, join_partials
from hf_w8a8_kernels.attention.kv_cache import (
    CACHE_REF_TYPES,
    MASK_ADDRESS,
    MASK_STRIDE,
    Heads,
    from_table,
    locate_head,
    rotate_channels,
    store_rows,
)
from hf_w8a8_kernels.attention.rope import NO_ROPE, RopeForm, rope_arguments, rotated, stored_head
from hf_w8a8_kernels.attention.softmax import LOG2_E
from hf_w8a8_kernels.attention.step import plan_step
from hf_w8a8_kernels.common import float_product, prefetch, with_aligned_rows
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    element_type,
    multiple_of_16,
    pointer_to,
    weights_are_steady,
)
from hf_w8a8_kernels.operands import CacheRef, Fresh, HeadLayout, MaskRef
from hf_w8a8_kernels.quantize.rows import magnitude_bits, scale_of
from hf_w8a8_kernels.tiles import choose_decode_tile, choose_query_rows

# A code's bits are set into a mantissa. In float16: (1152 + code) - 1152.
_TO_FLOAT16 = tl.constexpr("mov.b32 b, 0x64806480; lop3.b32 a, a, 0x00FF00FF, b, 0x6A; sub.f16x2 $0, a, b;}")
# In bfloat16: (128 + the low seven bits) - (128 or 256, by the sign).
_TO_BFLOAT16 = tl.constexpr(
    "lop3.b32 b, a, 0x00800080, 0x43004300, 0xEA; lop3.b32 a, a, 0x007F007F, 0x43004300, 0xEA; sub.bf16x2 $0, a, b;}"
)


@triton.jit
def _once(twice: tl.tensor) -> tl.tensor:
    return tl.split(tl.trans(tl.reshape(twice, (2, twice.shape[0] // 2))))[0][:, None]


@triton.jit
def _in_two_digits(twice: tl.tensor) -> tl.tuple:
    """Queries as (128 * high + low) * unit, so that tensor cores multiply the cached codes as they are.

    `twice` holds all queries and then all of them again. The digits take their places, high then low.
    """
    unit = scale_of(magnitude_bits(twice, twice.shape[0])) / 128
    whole = (twice * (1.0 / unit)[:, None] + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000
    high = (whole + 64) >> 7
    is_high = tl.arange(0, twice.shape[0])[:, None] < twice.shape[0] // 2
    return tl.where(is_high, high, whole - 128 * high).to(tl.int8), _once(unit)


@triton.jit
def _digits_times_codes(digits: tl.tensor, codes: tl.tensor) -> tl.tensor:
    products = tl.reshape(tl.dot(digits, codes, out_dtype=tl.int32), (2, digits.shape[0] // 2, codes.shape[1]))
    high, low = tl.split(tl.permute(products, (1, 2, 0)))
    return (128 * high + low).to(tl.float32)


@triton.jit
def _one_of_pair(pairs: tl.tensor, DTYPE: tl.constexpr, PACKED: tl.constexpr, HIGH: tl.constexpr) -> tl.tensor:
    """The low or high code of each int16, as DTYPE. PACKED converts two at a time."""
    SHIFT: tl.constexpr = "{.reg .b32 a, b; shr.b32 a, $1, 8;" if HIGH else "{.reg .b32 a, b; mov.b32 a, $1;"
    if PACKED and DTYPE == tl.bfloat16:
        return tl.inline_asm_elementwise(SHIFT + _TO_BFLOAT16, "=r,r", [pairs], tl.bfloat16, True, 2)
    elif PACKED and DTYPE == tl.float16:
        return tl.inline_asm_elementwise(SHIFT + _TO_FLOAT16, "=r,r", [pairs], tl.float16, True, 2)
    else:
        return (pairs >> 8 if HIGH else pairs).to(tl.int8).to(DTYPE)


@triton.jit
def _capped(scores: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return softcap - 2 * softcap / (1 + tl.exp(2 * scores / softcap))


@triton.jit
def _with_one_more(largest: tl.tensor, score: tl.tensor) -> tl.tuple:
    """The factor of the weights so far, the new one, and the new largest score."""
    new_largest = tl.maximum(largest, score)
    return tl.exp2(largest - new_largest), tl.exp2(score - new_largest), new_largest


@triton.jit
def _attention_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    token_stride: tl.tensor,
    T: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    scaling: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    window: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    key_affine: tl.tensor,
    capacity: tl.tensor,
    slot: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    QUERIES: tl.constexpr,
    MASK: tl.constexpr,
    TOKENS: tl.constexpr,
    STAGES: tl.constexpr,
    PACKED: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    ROPE_PADDED: tl.constexpr,
    FRESH: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    ANGLES: tl.constexpr,
    PAIRS: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    """A block has QUERIES of the T new tokens, each with a row for every query head. For one, T is None.

    ROPE_DIM is 0 unless the attention is latent.
    """
    QUERY: tl.constexpr = SIZE + ROPE_DIM
    DTYPE: tl.constexpr = queries.dtype.element_ty
    KEEPS_NEW: tl.constexpr = FRESH and not ROTATION
    split, head = tl.program_id(0) % splits, (tl.program_id(0) // splits).to(tl.int64)
    if T is not None:  # the last tokens have the most keys, so they start first
        all_heads = tl.num_programs(0) // splits // tl.cdiv(T, QUERIES)
        first = (tl.cdiv(T, QUERIES) - 1 - tl.program_id(0) // splits // all_heads) * QUERIES
        head %= all_heads
    batch = head // KV_HEADS
    cache_ref = (table, keys, values, scales, key_affine, capacity, slot)
    located = locate_head(cache_ref, batch if ROPE_DIM else head, DTYPE, SIZE, ROTATION, ROPE_DIM)
    key_rows, value_rows, key_scales, value_scales, affine, newest = located
    mask_address = from_table(table, MASK_ADDRESS, mask)
    mask_row = mask_address.to(tl.pointer_type(MASK)) + batch * from_table(table, MASK_STRIDE, mask_stride)

    if T is not None:
        own = newest + first + tl.arange(0, ROWS)[:, None] // GROUP
        oldest, newest = tl.maximum(newest + first - window + 1, 0), newest + tl.minimum(first + QUERIES, T) - 1
    else:
        oldest = tl.maximum(newest - window + 1, 0)
    first_tile = oldest // TOKENS
    tiles = tl.cdiv(newest // TOKENS + 1 - first_tile, splits)
    begin = (first_tile + split * tiles) * TOKENS
    end = tl.minimum(begin + tiles * TOKENS, newest + (0 if KEEPS_NEW else 1))
    mask_end = tl.where(mask_address == 0, 0, end)
    group, channels = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :]
    if OVERLAP:
        # Memory is kept busy while the kernel before ends and the queries are prepared.
        LINE: tl.constexpr = 1024 // key_rows.dtype.element_ty.primitive_bitwidth
        if begin < end:
            ahead = tl.arange(0, 2 * TOKENS * PADDED // LINE) * LINE
            ahead = begin.to(tl.int64) * SIZE + tl.minimum(ahead, (end - begin) * SIZE - 1)
            prefetch(key_rows + ahead)
            if not ROPE_DIM:
                prefetch(value_rows + ahead)
        gdc_launch_dependents()
        gdc_wait()

    loaded = tl.arange(0, 2 * ROWS if ROTATION else ROWS)[:, None] % ROWS
    projected = queries + batch * query_stride
    queries = projected + head % KV_HEADS * (GROUP * QUERY)
    if T is not None:
        rows = tl.minimum(T - first, QUERIES) * GROUP
        query_heads = ((batch * T + first + group // GROUP) * KV_HEADS + head % KV_HEADS) * GROUP + group % GROUP
        queries += (first + loaded // GROUP) * token_stride + loaded % GROUP * QUERY
    else:
        rows, query_heads = GROUP, head * GROUP + group
        queries += loaded * QUERY
    inside = (group[:, None] < rows) & (channels < SIZE)
    # Each partial is its mean of the values, then the base-2 logarithm of its weight.
    if partials is not None:
        records = partials + (query_heads * splits + split) * (SIZE + 16)
        if (begin >= end) & ((split > 0) | (not KEEPS_NEW)):
            tl.store(records + SIZE, float("-inf"), group < rows)
            return

    if FRESH:
        HEADS: tl.constexpr = KV_HEADS * GROUP
        # Keys are rotated on tensor cores, which take 16 rows.
        kv_head, new = (head % KV_HEADS).to(tl.int32), tl.arange(0, 16 if ROTATION else 1)
        is_new, one = new[:, None] == 0, tl.zeros((1, 1), tl.int32)
        at = projected + stored_head(kv_head * GROUP + loaded, HEADS, KV_HEADS, INTERLEAVED, GATED, 2) * SIZE
        key_at = (
            projected + stored_head(HEADS + kv_head + 0 * new[:, None], HEADS, KV_HEADS, INTERLEAVED, GATED, 2) * SIZE
        )
        rope = cos, sin, batch * angle_rows + one, one == 0
        new_value = tl.load(
            key_at + (SIZE if INTERLEAVED else KV_HEADS * SIZE) + channels, is_new & (channels < SIZE), 0.0
        )
        is_shown = tl.load(mask_row + newest, mask_address != 0, 1 if MASK == tl.uint8 else 0)
        new_key = rotated(key_at, is_new, rope, key_weight, eps, SIZE, PADDED, ANGLES, PAIRS, NORM)
        query = rotated(at, loaded < rows, rope, query_weight, eps, SIZE, PADDED, ANGLES, PAIRS, NORM)
        writes = (new == 0) & (split == 0 if KEEPS_NEW else end > newest)
        store_rows(new_key, located, new, writes, True, SIZE, ROTATION)
        store_rows(new_value, located, new, writes, False, SIZE, ROTATION)
        if ROTATION:
            tl.debug_barrier()
    else:
        query = tl.load(queries + channels, (loaded < rows) & (channels < SIZE), 0.0)
    if ROPE_DIM:
        rotating = tl.arange(0, ROPE_PADDED)[None, :]
        rotated_query = tl.load(queries + SIZE + rotating, (loaded < rows) & (rotating < ROPE_DIM), 0.0)
    if ROTATION:
        # Softmax does not see the keys' shift, but the soft cap and the sinks do.
        of_shift = _once(tl.sum(query * tl.load(affine + channels, channels < SIZE, 0.0), 1)) * scaling
        # A quarter of the divisor is at most 1, so float16 cannot overflow.
        query = (query * (0.25 * tl.load(affine + SIZE + channels, channels < SIZE, 0.0))).to(DTYPE)
        digits, unit = _in_two_digits(rotate_channels(query, ROTATION))
        unit *= scaling * (4 * 64 / ROTATION)

    largest = tl.full((ROWS,), -3e38, tl.float32)
    weights = tl.zeros((ROWS, TOKENS), tl.float32)
    total = tl.zeros((ROWS, PADDED), tl.float32)
    even, odd = tl.zeros((ROWS, PADDED // 2), tl.float32), tl.zeros((ROWS, PADDED // 2), tl.float32)
    tile = tl.arange(0, TOKENS)
    # Triton does not pipeline the mask's narrow loads, so each is asked for one tile early.
    ABSENT: tl.constexpr = 1 if MASK == tl.uint8 else 0
    next_mask = tl.load(mask_row + begin + tile, (begin + tile >= oldest) & (begin + tile < mask_end), ABSENT)
    for start in tl.range(begin, end, TOKENS, num_stages=STAGES):
        slots = start + tile
        offsets = tl.cast(start, tl.int64) * SIZE + (tile[:, None] * SIZE + channels)
        held = (slots[:, None] < end) & (channels < SIZE)
        visible = (slots >= oldest) & (slots < end)
        this_mask, next_mask = next_mask, tl.load(mask_row + slots + TOKENS, slots + TOKENS < mask_end, ABSENT)
        if ROTATION:
            # An INT8 cache holds whole tiles, and any code is harmless beside a scale of 0.
            key_tile = tl.trans(tl.load(key_rows + offsets, channels < SIZE, 0))
            scores = (
                _digits_times_codes(digits, key_tile) * unit * tl.load(key_scales + slots, slots < end, 0.0)[None, :]
            )
        elif ROPE_DIM:
            latents = tl.load(key_rows + offsets, held, 0)
            rotated_keys = value_rows + tl.cast(start, tl.int64) * ROPE_DIM + (tile[:, None] * ROPE_DIM + rotating)
            scores = float_product(
                rotated_query, tl.trans(tl.load(rotated_keys, (slots[:, None] < end) & (rotating < ROPE_DIM), 0)), None
            )
            scores = float_product(query, tl.trans(latents), scores) * scaling
        else:
            scores = float_product(query, tl.trans(tl.load(key_rows + offsets, held, 0)), None) * scaling
        if softcap is not None:
            if ROTATION:
                scores += of_shift
            scores = _capped(scores, softcap)
        if MASK == tl.uint8:
            visible &= this_mask != 0
        else:
            scores += this_mask.to(tl.float32)[None, :]
        is_seen = visible[None, :]
        if T is not None:
            is_seen &= (slots[None, :] <= own) & (slots[None, :] > own - window)
        scores = tl.where(is_seen, scores * LOG2_E, float("-inf"))

        new_largest = tl.maximum(largest, tl.max(scores, 1))
        rescale, weight = tl.exp2(largest - new_largest)[:, None], tl.exp2(scores - new_largest[:, None])
        largest, weights = new_largest, weights * rescale + weight
        if ROTATION:
            # Times 127, a scale is in the range of the model's dtype.
            weight = (weight * (127 * tl.load(value_scales + slots, slots < end, 0.0))[None, :]).to(DTYPE)
            # Codes are loaded in pairs, because the hardware transposes 16-bit elements and not bytes.
            pair = tl.arange(0, PADDED // 2)[None, :]
            first_pair = (value_rows + tl.cast(start, tl.int64) * SIZE).to(tl.pointer_type(tl.int16))
            pairs = tl.load(first_pair + (tile[:, None] * (SIZE // 2) + pair), pair < SIZE // 2)
            even = float_product(weight, _one_of_pair(pairs, DTYPE, PACKED, HIGH=False), even * rescale)
            odd = float_product(weight, _one_of_pair(pairs, DTYPE, PACKED, HIGH=True), odd * rescale)
        elif ROPE_DIM:
            total = float_product(weight.to(DTYPE), latents, total * rescale)
        else:
            total = float_product(weight.to(DTYPE), tl.load(value_rows + offsets, held, 0), total * rescale)

    if ROTATION:
        total = tl.interleave(even, odd)
    weight_sum = tl.sum(weights, 1)
    if KEEPS_NEW:
        score = tl.sum(query.to(tl.float32) * new_key.to(tl.float32), 1) * scaling
        if softcap is not None:
            score = _capped(score, softcap)
        score += tl.where(is_shown != 0, 0.0, float("-inf")) if MASK == tl.uint8 else is_shown.to(tl.float32)
        score = tl.where(split == 0, score * LOG2_E, float("-inf"))
        kept, share, largest = _with_one_more(largest, score)
        total, weight_sum = total * kept[:, None] + share[:, None] * new_value.to(tl.float32), weight_sum * kept + share
    if sinks is not None:
        sink = tl.load(sinks + head % KV_HEADS * GROUP + group % GROUP).to(tl.float32)
        if ROTATION and softcap is None:
            sink -= tl.reshape(of_shift, (ROWS,))
        kept, share, largest = _with_one_more(largest, tl.where(split == 0, sink * LOG2_E, float("-inf")))
        total, weight_sum = total * kept[:, None], weight_sum * kept + share
    mean = total / (tl.where(weight_sum == 0, 1.0, weight_sum)[:, None] * (127 if ROTATION else 1))
    if partials is None:
        tl.store(out + query_heads[:, None] * SIZE + channels, mean, inside)
    else:
        tl.store(records[:, None] + channels, mean, inside)
        tl.store(records + SIZE, largest + tl.log2(weight_sum), group < rows)


@functools.cache
def attention_program(
    gpu: Gpu,
    heads: Heads,
    group: int,
    is_split: bool,
    is_capped: bool,
    mask_dtype: torch.dtype,
    rows: int = 0,
    sinks: torch.dtype | None = None,
    rope_dim: int = 0,
    layout: HeadLayout | None = None,
    rope: RopeForm = NO_ROPE,
) -> Program:
    """For one token or, with the `rows` of a block, for several. A fresh token has a `layout`."""
    row_bytes = triton.next_power_of_2(heads.size) * (1 if heads.int8 else heads.dtype.itemsize)
    tile = choose_decode_tile(gpu, row_bytes, heads.size, heads.dtype.itemsize, rows, rope_dim > 0, is_split)
    tensor = multiple_of_16(pointer_to(heads.dtype))
    types = {
        "queries": tensor,
        "query_stride": multiple_of_16("i64"),
        "token_stride": multiple_of_16("i64") if rows else None,
        "T": "i32" if rows else None,
        "out": tensor,
        "partials": multiple_of_16(pointer_to(torch.float32)) if is_split else None,
        "splits": "i32",
        "scaling": "fp32",
        "softcap": "fp32" if is_capped else None,
        "sinks": pointer_to(sinks) if sinks else None,
        "window": "i32",
    }
    constants = heads.constants(gpu) | {
        "GROUP": group,
        "ROWS": rows or max(triton.next_power_of_2(group), 8),
        "QUERIES": rows // group or 1,
        "MASK": element_type(mask_dtype),
        "TOKENS": tile.keys,
        "STAGES": tile.stages,
        "PACKED": gpu.capability >= 90,
        "ROPE_DIM": rope_dim,
        "ROPE_PADDED": max(triton.next_power_of_2(rope_dim), 16),
        "FRESH": layout is not None,
        "INTERLEAVED": bool(layout and layout.interleaved),
        "GATED": bool(layout and layout.gated),
        **rope.constants(),
    }
    types |= CACHE_REF_TYPES | {"mask": "i64", "mask_stride": "i64"} | rope.types(heads.dtype)
    return Program(_attention_kernel, gpu, types, constants, tile.warps, tile.stages)


@functools.lru_cache(maxsize=1024)
def _plan(
    gpu: Gpu, heads: Heads, batch: int, T: int, group: int, is_capped: bool, mask_dtype: torch.dtype, *kinds: Any
) -> tuple[Program, int, int]:
    """With the blocks of one split, and the splits."""
    rows = 0 if T == 1 else choose_query_rows(T * group, heads.size, heads.dtype.itemsize, heads.int8)
    blocks = batch * heads.kv_heads * triton.cdiv(T, rows // group or 1)
    splits = count_splits(gpu, blocks)
    return attention_program(gpu, heads, group, splits > 1, is_capped, mask_dtype, rows, *kinds), blocks, splits


def attend(
    queries: torch.Tensor,
    kv_heads: int,
    cache_ref: CacheRef,
    int8: bool,
    mask: MaskRef,
    scaling: float,
    softcap: float | None,
    window: int | None,
    sinks: torch.Tensor | None = None,
    rope_dim: int = 0,
    fresh: Fresh | None = None,
) -> torch.Tensor:
    """`queries` [batch, tokens, heads, size] are of the slots from `cache_ref`'s own on. Each attends to those up to
    its own, or to the last `window` of them.

    With a table, the mask is the one in it. The result is [batch, tokens, heads * size]. `sinks` [heads] are scores
    that take a share and add nothing. Latent attention's queries end in `rope_dim` channels, which the result lacks.
    With a `fresh` token, only the queries' shape counts.
    """
    batch, T, query_heads, size = queries.shape
    rope, of_rope = rope_arguments(fresh and fresh.rope, fresh and fresh.norms, 1)
    if fresh:
        located = [fresh.qkv.data_ptr(), fresh.qkv.shape[2], 0]
    else:
        queries, located = with_aligned_rows(queries if queries.stride(2) == size else queries.contiguous())
    size -= rope_dim
    gpu, heads = describe_gpu(queries.get_device()), Heads(kv_heads, size, queries.dtype, int8)
    out, window = queries.new_empty((batch, T, query_heads * size)), min(window or 2**30, 2**30)
    is_capped, of_sinks = softcap is not None, None if sinks is None else sinks.dtype
    step = None
    if fresh and fresh.is_short and mask.dtype is torch.bool:
        step = plan_step(gpu, batch, heads, fresh.layout, rope, is_capped, of_sinks)
    if step:
        of_call = out.data_ptr(), address_of(sinks), window, weights_are_steady.get(), scaling, softcap or 0.0
        step(*cache_ref, mask.address, mask.stride, *located[:2], *of_rope, *of_call)
        return out
    kinds = is_capped, mask.dtype, of_sinks, rope_dim
    program, blocks, splits = _plan(gpu, heads, batch, T, query_heads // kv_heads, *kinds, fresh and fresh.layout, rope)
    partials = out if splits == 1 else out.new_empty((batch * T * query_heads * splits, size + 16), dtype=torch.float32)
    tensors = *located[:3], T, out.data_ptr(), partials.data_ptr()
    options = splits, scaling, softcap, address_of(sinks), window
    program.launch(blocks * splits, *tensors, *options, *cache_ref, mask.address, mask.stride, *of_rope)
    if splits > 1:
        join_partials(gpu, partials, out, splits)
    return out
