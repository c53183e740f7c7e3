"""Flash attention of each token to all those of its own segment (an image, a frame or a window), in one launch.

It reads a merged projection [tokens, queries + keys + values]. A head is split into two powers of two, so one of 80
channels costs 64 + 16 and not 128.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import float_product
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import FloatTile, choose_attention_tile


@triton.jit
def _first_slot(bounds: tl.tensor, segment: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """Leaves each segment enough blocks of queries for its length, with no sum over those before it."""
    return tl.load(bounds + segment) // BLOCK_M + segment


@triton.jit
def find_segment(bounds: tl.tensor, count: tl.tensor, slot: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The segment that a slot serves, and the slot's first query in it, which may lie past its end."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        is_reached = _first_slot(bounds, middle, BLOCK_M) <= slot
        low, high = tl.where(is_reached, middle, low), tl.where(is_reached, high, middle)
    return low, tl.maximum(slot - _first_slot(bounds, low, BLOCK_M), 0) * BLOCK_M


@triton.jit
def _locate(bounds: tl.tensor, count: tl.tensor, T: tl.tensor, slot: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The start and length of a slot's segment, and the slot's first query in it."""
    if bounds is None:
        length = T // count
        return slot // tl.cdiv(length, BLOCK_M) * length, length, slot % tl.cdiv(length, BLOCK_M) * BLOCK_M
    else:
        segment, first = find_segment(bounds, count, slot, BLOCK_M)
        # The host has not seen the bounds, so wrong ones must not lead outside the tensors.
        start = tl.maximum(tl.load(bounds + segment), 0)
        return start, tl.minimum(tl.load(bounds + segment + 1), T) - start, first


@triton.jit
def _load(
    rows: tl.tensor, is_row: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """COUNT channels from FIRST on. `is_row` is None where all rows exist."""
    channels = FIRST + tl.arange(0, COUNT)[None, :]
    if is_row is not None:
        return tl.load(rows[:, None] + channels, is_row[:, None] & (channels < SIZE), 0.0)
    elif FIRST + COUNT > SIZE:
        return tl.load(rows[:, None] + channels, channels < SIZE, 0.0)
    else:
        return tl.load(rows[:, None] + channels)


@triton.jit
def _online_softmax_step(
    state: tl.tuple,
    queries: tl.tuple,
    keys: tl.tensor,
    is_key: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
) -> tl.tuple:
    """One step of the running softmax. `keys` holds the addresses of a block's keys."""
    largest, total, main, rest = state
    scores = float_product(queries[0], _load(keys, is_key, 0, MAIN, SIZE).T, None)
    if REST > 0:
        scores = float_product(queries[1], _load(keys, is_key, MAIN, REST, SIZE).T, scores)
    if is_key is not None:
        scores = tl.where(is_key[None, :], scores, float("-inf"))
    new_largest = tl.maximum(largest, tl.max(scores, 1) * scale)
    weights = tl.exp2(tl.fma(scores, scale, (new_largest * -1.0)[:, None]))
    decay = tl.exp2(largest - new_largest)
    total = tl.fma(total, decay, tl.sum(weights, 1))
    weights = weights.to(queries[0].dtype)
    main = float_product(weights, _load(keys + WIDTH, is_key, 0, MAIN, SIZE), main * decay[:, None])
    if REST > 0:
        rest = float_product(weights, _load(keys + WIDTH, is_key, MAIN, REST, SIZE), rest * decay[:, None])
    return new_largest, total, main, rest


@triton.jit
def _segment_attention_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    count: tl.tensor,
    T: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    LAST_N: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Without `bounds`, the `count` segments have one length. `scale` includes log2(e)."""
    WIDTH: tl.constexpr = HEADS * SIZE
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    head = tl.program_id(0) % HEADS
    start, length, first = _locate(bounds, count, T, tl.program_id(0) // HEADS, BLOCK_M)
    if first >= length:
        return

    qkv += start.to(tl.int64) * (3 * WIDTH) + head * SIZE
    rows = first + tl.arange(0, BLOCK_M)
    at = qkv + rows.to(tl.int64) * (3 * WIDTH)
    main_queries = _load(at, rows < length, 0, MAIN, SIZE)
    if REST > 0:
        queries = main_queries, _load(at, rows < length, MAIN, REST, SIZE)
    else:
        queries = main_queries, main_queries
    largest, total = tl.full((BLOCK_M,), float("-inf"), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    state = largest, total, tl.zeros((BLOCK_M, MAIN), tl.float32), tl.zeros((BLOCK_M, REST + (REST == 0)), tl.float32)

    whole = length // BLOCK_N * BLOCK_N
    for key in range(0, whole, BLOCK_N):
        keys = qkv + (tl.cast(key, tl.int64) * (3 * WIDTH) + WIDTH) + tl.arange(0, BLOCK_N) * (3 * WIDTH)
        state = _online_softmax_step(state, queries, keys, None, scale, WIDTH, SIZE, MAIN, REST)
    # A class token leaves a single key over, so the last ones go in narrow blocks.
    for key in tl.range(whole, length, LAST_N, num_stages=1):
        last = key + tl.arange(0, LAST_N)
        last_keys = qkv + WIDTH + last.to(tl.int64) * (3 * WIDTH)
        state = _online_softmax_step(state, queries, last_keys, last < length, scale, WIDTH, SIZE, MAIN, REST)

    inverse = (1.0 / state[1])[:, None]
    out += (start + rows).to(tl.int64)[:, None] * WIDTH + head * SIZE
    channels = tl.arange(0, MAIN)[None, :]
    tl.store(out + channels, state[2] * inverse, (rows < length)[:, None] & (channels < SIZE))
    if REST > 0:
        further = MAIN + tl.arange(0, REST)[None, :]
        tl.store(out + further, state[3] * inverse, (rows < length)[:, None] & (further < SIZE))


@functools.cache
def segment_attention_program(
    gpu: Gpu, tile: FloatTile, heads: int, size: int, dtype: torch.dtype, has_bounds: bool
) -> Program:
    main = max(1 << size.bit_length() - 1, 16)
    rest = max(triton.next_power_of_2(size - main), 16) if size > main else 0
    tensor, bounds = multiple_of_16(pointer_to(dtype)), pointer_to(torch.int32) if has_bounds else None
    types = {"qkv": tensor, "out": tensor, "bounds": bounds, "count": "i32", "T": "i32", "scale": "fp32"}
    constants = {"HEADS": heads, "SIZE": size, "MAIN": main, "REST": rest, "BLOCK_M": tile.m, "BLOCK_N": tile.n}
    constants |= {"LAST_N": tile.k, "OVERLAP": gpu.overlaps_launches}
    return Program(_segment_attention_kernel, gpu, types, constants, tile.warps, tile.stages)


def attend_in_segments(qkv: torch.Tensor, heads: int, scale: float, bounds: torch.Tensor | None) -> torch.Tensor:
    """[..., tokens, 3 * width] to [..., tokens, width], for heads of up to 128 channels and a positive `scale`.

    The segments lie between the int32 `bounds`, or without those along the first axis. All tensors are contiguous.
    """
    gpu, leading, width = describe_gpu(qkv.get_device()), qkv.shape[:-1], qkv.shape[-1] // 3
    T, count = leading.numel(), leading[0] if bounds is None else len(bounds) - 1
    tile = choose_attention_tile(gpu, T // count, width // heads, qkv.dtype.itemsize)
    program = segment_attention_program(gpu, tile, heads, width // heads, qkv.dtype, bounds is not None)
    slots = count * -(-(T // count) // tile.m) if bounds is None else T // tile.m + count
    out = qkv.new_empty((*leading, width))
    program.launch(
        slots * heads, qkv.data_ptr(), out.data_ptr(), address_of(bounds), count, T, scale * 1.4426950408889634
    )
    return out
