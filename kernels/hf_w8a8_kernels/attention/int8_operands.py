"""How the INT8 attention kernel reads its operands, and two quick passes that arrange them for a long prompt.

INT8 tensor cores want the summed axis contiguous, so values are transposed once. A bool mask is packed into bits.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to

_MASK_ROWS = 32


def padded_size(size: int) -> int:
    return max(triton.next_power_of_2(size), 32)


@triton.jit
def load_tokens(
    tensor: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    tokens: tl.tensor,
    end: tl.tensor,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Codes [tokens, PADDED], counted from token `start`. `end` is None where all of them exist."""
    channels = tl.arange(0, PADDED)[None, :]
    at = tensor + tl.cast(start, tl.int64) * stride + (tokens[:, None] * stride + channels)
    if end is not None:
        return tl.load(at, (start + tokens[:, None] < end) & (channels < SIZE), 0)
    elif SIZE < PADDED:
        return tl.load(at, channels < SIZE, 0)
    else:
        return tl.load(at)


@triton.jit
def to_operand_order(tile: tl.tensor) -> tl.tensor:
    """Reorders each 16 columns, so that a product's result becomes an INT8 operand without leaving its thread."""
    split = tl.reshape(tile, (tile.shape[0], tile.shape[1] // 16, 2, 4, 2))
    return tl.reshape(tl.permute(split, (0, 1, 3, 2, 4)), tile.shape)


@triton.jit
def load_values(
    values: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    PREPARED: tl.constexpr,
    TOKENS: tl.constexpr,
    PADDED: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """Codes [TOKENS, PADDED], with the tokens in the order of `to_operand_order`."""
    places = tl.arange(0, TOKENS)
    if PREPARED:
        return tl.trans(tl.load(values + start * PADDED + (tl.arange(0, PADDED)[:, None] * TOKENS + places[None, :])))
    else:
        tokens = places // 16 * 16 + places // 2 % 2 * 8 + places // 4 % 4 * 2 + places % 2
        return load_tokens(values, stride, start, tokens, end, PADDED, SIZE)


@triton.jit
def _transpose_kernel(
    values: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    block, tiles = tl.program_id(0).to(tl.int64), tl.cdiv(length, TOKENS)
    values += block // tiles // HEADS * batch_stride + block // tiles % HEADS * head_stride
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    tile = load_values(values, stride, block % tiles * TOKENS, length, False, TOKENS, PADDED, SIZE)
    tl.store(out + (block * PADDED + tl.arange(0, PADDED)[:, None]) * TOKENS + tl.arange(0, TOKENS)[None, :], tile.T)


@functools.cache
def transpose_program(gpu: Gpu, heads: int, size: int, tokens: int) -> Program:
    codes, wide = multiple_of_16(pointer_to(torch.int8)), multiple_of_16("i64")
    types = {"values": codes, "batch_stride": wide, "head_stride": wide, "stride": multiple_of_16("i32")}
    constants = {"HEADS": heads, "SIZE": size, "PADDED": padded_size(size), "TOKENS": tokens}
    constants["OVERLAP"] = gpu.overlaps_launches
    return Program(_transpose_kernel, gpu, {**types, "out": codes, "length": "i32"}, constants, 4, 1)


def transposed_values(gpu: Gpu, values: torch.Tensor, located: Sequence[int], tokens: int) -> torch.Tensor:
    """[batch, heads, length, size] to whole tiles [padded size, tokens]. `located` is its address and strides."""
    batch, heads, length, size = values.shape
    out = values.new_empty((batch * heads * -(-length // tokens), padded_size(size), tokens))
    transpose_program(gpu, heads, size, tokens).launch(len(out), *located, out.data_ptr(), length)
    return out


@triton.jit
def _pack_kernel(
    mask: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    length: tl.tensor,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    words, blocks = tl.cdiv(length, 64) * 2, tl.cdiv(T, ROWS)
    word, block = tl.program_id(0) % words, (tl.program_id(0) // words).to(tl.int64)
    batch, rows, bits = block // blocks, block % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, 32)[None, :]
    at = mask.to(tl.pointer_type(tl.uint8)) + batch * batch_stride + rows[:, None] * row_stride + word * 32 + bits
    seen = tl.load(at, (rows[:, None] < T) & (word * 32 + bits < length), 0) != 0
    tl.store(out + (batch * T + rows) * words + word, tl.sum(seen.to(tl.int32) << bits, 1), rows < T)


@functools.cache
def pack_program(gpu: Gpu) -> Program:
    types = dict.fromkeys(("mask", "batch_stride", "row_stride"), "i64")
    types |= {"out": pointer_to(torch.int32), "T": "i32", "length": "i32"}
    return Program(_pack_kernel, gpu, {**types}, {"ROWS": _MASK_ROWS, "OVERLAP": gpu.overlaps_launches}, 4, 1)


def packed_mask(gpu: Gpu, mask: torch.Tensor) -> torch.Tensor:
    """Bool [batch, 1, tokens, keys] with contiguous rows to int32, with two words for every 64 keys."""
    batch, _, T, length = mask.shape
    out = mask.new_empty((batch, 1, T, -(-length // 64) * 2), dtype=torch.int32)
    located = mask.data_ptr(), mask.stride(0), mask.stride(2)
    pack_program(gpu).launch(batch * -(-T // _MASK_ROWS) * out.shape[3], *located, out.data_ptr(), T, length)
    return out


@triton.jit
def unpack_mask(rows: tl.tensor, start: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """From pointers [rows, 1] into a packed mask to bool [rows, KEYS]."""
    tl.static_assert(KEYS == 64)
    slots = tl.arange(0, KEYS)[None, :]
    words = tl.where(slots < 32, tl.load(rows + start // 32), tl.load(rows + start // 32 + 1))
    return (words & (1 << (slots % 32))) != 0


@triton.jit
def span_of_mask(rows: tl.tensor, length: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The first tile of keys that any of the rows sees, and the end of the last."""
    words = tl.cdiv(length, 32)
    first, end = length, length * 0
    for start in range(0, words, 16):
        places = start + tl.arange(0, 16)
        used = tl.max((tl.load(rows + places[None, :], places[None, :] < words, 0) != 0).to(tl.int32), 0) > 0
        first = tl.minimum(first, tl.min(tl.where(used, places * 32 // KEYS * KEYS, length)))
        end = tl.maximum(end, tl.max(tl.where(used, places * 32 + 1, 0)))
    return first, end
