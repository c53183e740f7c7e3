"""How the INT8 attention kernel reads its operands, and a quick pass that arranges them for a long prompt.

INT8 tensor cores want the summed axis contiguous, so values are transposed once.
"""

import functools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to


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
