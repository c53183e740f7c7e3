"""Flash attention on INT8 queries, keys and values with static scales. Both products run on INT8 tensor cores.

A first pass finds each row's largest score, so the second sums integers and never rescales them, and the result does
not depend on the tiles. Softmax weights are rounded to 14 bits of the largest, and multiply the values as two digits.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.int8_operands import (
    load_tokens,
    load_values,
    padded_size,
    to_operand_order,
    transposed_values,
)
from hf_w8a8_kernels.attention.kv_cache import (
    BUFFER,
    CAPACITY,
    KEYS,
    MASK_ADDRESS,
    MASK_STRIDE,
    SLOT,
    VALUES,
    buffer_at,
    from_table,
)
from hf_w8a8_kernels.attention.masks import packed_mask, span_of_mask, unpack_mask
from hf_w8a8_kernels.common import prefetch, with_aligned_rows
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    element_type,
    multiple_of_16,
    pointer_to,
)
from hf_w8a8_kernels.quantize.rows import saturate_to_codes
from hf_w8a8_kernels.tiles import AttentionTile, choose_int8_attention_tile

_LOG2_E = tl.constexpr(1.4426950408889634)
_HIDDEN = tl.constexpr(-(2**30))  # below any product of codes


@triton.jit
def _scores(
    queries: tl.tensor,
    context: tl.tuple,
    start: tl.tensor,
    AT_EDGE: tl.constexpr,
    MASK: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    """Integers, or under a float mask base-2 logits; and which of them count. Only a tile AT_EDGE hides any."""
    keys, stride, length, last_seen, mask_rows, mask_length, unit = context
    tile = load_tokens(keys, stride, start, tl.arange(0, BLOCK_N), length if AT_EDGE else None, queries.shape[1], SIZE)
    scores = tl.dot(queries, tl.trans(tile), out_dtype=tl.int32)
    slots = start + tl.arange(0, BLOCK_N)[None, :]
    seen = tl.full((1, 1), 1, tl.int1)
    if AT_EDGE:
        if MASK is None:
            seen = slots <= last_seen
        elif MASK == tl.int32:
            seen = unpack_mask(mask_rows, start, BLOCK_N)
        elif MASK == tl.uint8:
            seen = (tl.load(mask_rows + slots, slots < mask_length, 1) != 0) & (slots < length)
        else:
            added = tl.load(mask_rows + slots, slots < length, float("-inf")).to(tl.float32)
            scores = scores.to(tl.float32) * unit + added * _LOG2_E
    return scores, seen


@triton.jit
def _with_largest(largest: tl.tensor, scored: tl.tuple) -> tl.tensor:
    scores, seen = scored
    return tl.maximum(largest, tl.max(tl.where(seen, scores, _HIDDEN) if scores.dtype == tl.int32 else scores, 1))


@triton.jit
def _add_values(state: tl.tuple, scored: tl.tuple, largest: tl.tensor, unit: tl.tensor, tile: tl.tensor) -> tl.tuple:
    high, low, total = state
    scores, seen = scored
    below = scores - largest[:, None]
    if scores.dtype == tl.int32:
        below = below.to(tl.float32) * unit
    shares = to_operand_order(tl.where(seen, tl.exp2(below), 0.0))
    # Adding 1.5 * 2**23 leaves the rounded weight in the low bits. Its low byte is signed, so the high one rounds up.
    bits = tl.fma(shares, 16383.0, 12582912.0).to(tl.int32, bitcast=True)
    raised = tl.fma(shares, 16383.0, 12582912.0 + 128).to(tl.int32, bitcast=True)
    high = tl.dot((raised >> 8).to(tl.int8), tile, high, out_dtype=tl.int32)
    low = tl.dot(bits.to(tl.int8), tile, low, out_dtype=tl.int32)
    return high, low, total + tl.sum(bits - 0x4B400000, 1)


@triton.jit
def _int8_attention_kernel(
    queries: tl.tensor,
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    out: tl.tensor,
    query_scale: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    out_scale: tl.tensor,
    scaling: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    stride: tl.tensor,
    length: tl.tensor,
    mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_row_stride: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    MASK: tl.constexpr,
    ONE_QUERY: tl.constexpr,
    PREPARED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    AHEAD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Without a MASK, the T queries are the last of `length` tokens and attend causally. An int32 MASK is packed.

    PREPARED values are what `transposed_values` gives. Others are laid out as the keys.
    """
    blocks = tl.cdiv(T, BLOCK_M)
    sequences = tl.num_programs(0) // blocks
    first = (blocks - 1 - tl.program_id(0) // sequences) * BLOCK_M  # the longest rows start first
    batch, head = (tl.program_id(0) % sequences // HEADS).to(tl.int64), (tl.program_id(0) % HEADS).to(tl.int64)
    if table is not None:
        keys, values = buffer_at(table, KEYS, keys, tl.int8), buffer_at(table, VALUES, values, tl.int8)
        head_stride = from_table(table, CAPACITY, 0) * SIZE
        batch_stride, length = HEADS * head_stride, from_table(table, SLOT, 0).to(tl.int32) + 1
        mask, mask_batch_stride = from_table(table, MASK_ADDRESS, 0), from_table(table, MASK_STRIDE, 0)
    offset = batch * batch_stride + head * head_stride
    keys += offset
    if PREPARED:
        offset = (batch * HEADS + head) * tl.cdiv(length, BLOCK_N) * (BLOCK_N * PADDED)
    values += offset
    if OVERLAP:
        if AHEAD:
            early = tl.minimum(tl.arange(0, AHEAD), length - 1).to(tl.int64) * stride
            prefetch(keys + early)
            prefetch(values + early)
        gdc_wait()
        gdc_launch_dependents()

    queries += batch * query_batch_stride + head * query_head_stride
    block = load_tokens(queries, query_token_stride, first, tl.arange(0, BLOCK_M), T, PADDED, SIZE)
    unit = tl.load(query_scale) * tl.load(key_scale) * scaling * _LOG2_E
    rows = first + tl.arange(0, BLOCK_M)[:, None]
    real_rows = tl.minimum(rows, T - 1)
    if MASK is None:
        whole, end = (length - T + first + 1) // BLOCK_N * BLOCK_N, tl.minimum(length - T + first + BLOCK_M, length)
        mask_rows = mask
    else:
        whole, end = length * 0, length
        mask_rows = mask.to(tl.pointer_type(MASK)) + batch * mask_batch_stride
        if not ONE_QUERY:
            mask_rows += real_rows.to(tl.int64) * mask_row_stride
        if MASK == tl.int32:
            whole, _, end = span_of_mask(mask_rows, length, BLOCK_N)
    context = (keys, stride, length, length - T + real_rows, mask_rows, tl.where(mask == 0, 0, length), unit)

    if MASK is None or MASK.is_int():
        largest = tl.full((BLOCK_M,), _HIDDEN, tl.int32)
    else:
        largest = tl.full((BLOCK_M,), -3e38, tl.float32)
    if MASK is None:
        for start in range(0, whole, BLOCK_N):
            largest = _with_largest(largest, _scores(block, context, start, False, MASK, SIZE, BLOCK_N))
    for start in tl.range(whole, end, BLOCK_N, num_stages=1 if MASK is None else None):
        largest = _with_largest(largest, _scores(block, context, start, True, MASK, SIZE, BLOCK_N))

    zeros = tl.zeros((BLOCK_M, PADDED), tl.int32)
    state = zeros, zeros, tl.zeros((BLOCK_M,), tl.int32)
    if MASK is None:
        for start in range(0, whole, BLOCK_N):
            scores = _scores(block, context, start, False, MASK, SIZE, BLOCK_N)
            tile = load_values(values, stride, start, None, PREPARED, BLOCK_N, PADDED, SIZE)
            state = _add_values(state, scores, largest, unit, tile)
    for start in tl.range(whole, end, BLOCK_N, num_stages=1 if MASK is None else None):
        scores = _scores(block, context, start, True, MASK, SIZE, BLOCK_N)
        tile = load_values(values, stride, start, length, PREPARED, BLOCK_N, PADDED, SIZE)
        state = _add_values(state, scores, largest, unit, tile)

    factor = tl.load(value_scale) / tl.maximum(state[2], 1).to(tl.float32)
    if out_scale is not None:
        factor /= tl.load(out_scale)
    result = tl.fma(state[0].to(tl.float32), 256.0, state[1].to(tl.float32)) * factor[:, None]
    if out_scale is not None:
        result = saturate_to_codes(result)
    channels = tl.arange(0, PADDED)[None, :]
    tl.store(out + ((batch * T + rows) * HEADS + head) * SIZE + channels, result, (rows < T) & (channels < SIZE))


@functools.cache
def int8_attention_program(
    gpu: Gpu,
    tile: AttentionTile,
    heads: int,
    size: int,
    dtype: torch.dtype,
    mask_dtype: torch.dtype | None,
    one_query: bool,
    has_table: bool,
) -> Program:
    scale, wide, narrow = pointer_to(torch.float32), multiple_of_16("i64"), multiple_of_16("i32")
    types: dict[str, str | None] = {"queries": multiple_of_16(pointer_to(torch.int8))}
    types |= {"query_batch_stride": wide, "query_head_stride": wide, "query_token_stride": narrow}
    types["out"] = multiple_of_16(pointer_to(dtype))
    types |= dict.fromkeys(("query_scale", "key_scale", "value_scale"), scale)
    types |= {"out_scale": scale if dtype is torch.int8 else None, "scaling": "fp32", "T": "i32"}
    types |= {"table": "i64" if has_table else None} | dict.fromkeys(("keys", "values"), BUFFER)
    types |= {"batch_stride": wide, "head_stride": wide, "stride": narrow, "length": "i32"}
    types |= dict.fromkeys(("mask", "mask_batch_stride", "mask_row_stride"), "i64")
    constants = {
        "HEADS": heads,
        "SIZE": size,
        "PADDED": padded_size(size),
        "MASK": mask_dtype and element_type(mask_dtype),
        "ONE_QUERY": one_query,
        "PREPARED": tile.is_tall,
        "BLOCK_M": tile.queries,
        "BLOCK_N": tile.keys,
        "AHEAD": tile.ahead,
        "OVERLAP": gpu.overlaps_launches,
    }
    return Program(_int8_attention_kernel, gpu, types, constants, tile.warps, tile.stages)


def attend_codes(
    queries: torch.Tensor,
    context: tuple[torch.Tensor, torch.Tensor] | int,
    mask: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    scaling: float,
    out: torch.dtype | torch.Tensor,
) -> torch.Tensor:
    """Codes [batch, heads, tokens, size] to [batch, tokens, heads * size], for a `size` that is a multiple of 16.

    `context` is the keys and the values, or for one query the address of a table that locates them and the mask.
    `mask` is [batch, 1, tokens, keys]: bool hides keys, float is added, and None is causal. `scales` are those of
    queries, keys and values. `out` is a float dtype, or the static scale of an INT8 result.
    """
    batch, heads, T, size = queries.shape
    queries, of_queries = with_aligned_rows(queries)
    gpu = describe_gpu(queries.get_device())
    tile = choose_int8_attention_tile(gpu, T, batch * heads)
    mask_dtype, of_mask = None, (0, 0, 0)
    located: tuple[int, ...]
    if isinstance(context, int):
        mask_dtype, located = torch.bool, (context, 0, 0, 0, 0, size, 0)
    else:
        (keys, of_keys), (values, of_values) = map(with_aligned_rows, context)
        if of_keys[1:] != of_values[1:]:
            (keys, of_keys), (values, of_values) = map(with_aligned_rows, (keys.contiguous(), values.contiguous()))
        if tile.is_tall:
            values = transposed_values(gpu, values, of_values, tile.keys)
        located = 0, of_keys[0], values.data_ptr(), *of_keys[1:], keys.shape[2]
        if mask is not None:
            mask = mask if mask.stride(3) == 1 else mask.contiguous()
            if tile.is_tall and mask.dtype is torch.bool:
                mask = packed_mask(mask)
            mask_dtype, of_mask = mask.dtype, (mask.data_ptr(), mask.stride(0), mask.stride(2))

    dtype, out_scale = (out, None) if isinstance(out, torch.dtype) else (torch.int8, out)
    program = int8_attention_program(gpu, tile, heads, size, dtype, mask_dtype, T == 1, isinstance(context, int))
    result = queries.new_empty((batch, T, heads * size), dtype=dtype)
    tensors = *of_queries, result.data_ptr(), *map(address_of, (*scales, out_scale))
    program.launch(batch * heads * -(-T // tile.queries), *tensors, scaling, T, *located, *of_mask)
    return result
