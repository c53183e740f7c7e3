"""A bool mask as bits, so that attention reads little of it and skips the keys that it hides.

A row has two words for every 64 keys. Three more say, to the word, where its visible keys begin, where its hidden ones
begin, and where its visible ones end.
"""

import functools
import math

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to

_ROWS = 8


@triton.jit
def _pack_kernel(
    mask: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    length: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    all_rows: tl.tensor,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    rows, words = tl.minimum(first_row(ROWS, OVERLAP) + tl.arange(0, ROWS), all_rows - 1), tl.cdiv(length, 64) * 2
    mask += (rows // T * batch_stride + rows % T * row_stride)[:, None, None]
    out += rows[:, None] * (words + 3)
    begin, end = tl.zeros((ROWS, 16), tl.int32) + length, tl.zeros((ROWS, 16), tl.int32)
    hidden, bits = begin, tl.arange(0, 32)[None, None, :]
    for start in range(0, words, 16):
        word = start + tl.arange(0, 16)[None, :]
        keys = 32 * word[:, :, None] + bits
        packed = tl.sum((tl.load(mask + keys, keys < length, 0) != 0).to(tl.int32) << bits, 2)
        tl.store(out + word, packed, word < words)
        begin = tl.minimum(begin, tl.where(packed != 0, 32 * word, length))
        hidden = tl.minimum(hidden, tl.where(packed != -1, 32 * word, length))
        end = tl.where(packed != 0, tl.minimum(32 * word + 32, length), end)
    tl.store(out + words, tl.min(begin, 1)[:, None])
    tl.store(out + words + 1, tl.min(hidden, 1)[:, None])
    tl.store(out + words + 2, tl.max(end, 1)[:, None])


@functools.cache
def pack_program(gpu: Gpu, aligned: bool = True) -> Program:
    of_mask = {"mask": pointer_to(torch.int8), "batch_stride": "i64", "row_stride": "i64", "length": "i32"}
    types: dict[str, str | None] = {name: multiple_of_16(kind, aligned) for name, kind in of_mask.items()}
    types |= {"out": pointer_to(torch.int32), "T": "i32", "all_rows": "i32"}
    return Program(_pack_kernel, gpu, types, {"ROWS": _ROWS, "OVERLAP": gpu.overlaps_launches}, warps=4)


def packed_mask(mask: torch.Tensor) -> torch.Tensor:
    """Bool [batch, 1, tokens, keys] to int32. Rows that are views of one stay so."""
    mask = mask if mask.stride(3) == 1 else mask.contiguous()
    batch, T, length = (mask.shape[axis] if mask.stride(axis) else 1 for axis in (0, 2, 3))
    out = mask.new_empty((batch, 1, T, -(-length // 64) * 2 + 3), dtype=torch.int32)
    located = mask.data_ptr(), mask.stride(0) * (batch > 1), mask.stride(2) * (T > 1), length
    program = pack_program(describe_gpu(mask.get_device()), math.gcd(*located) % 16 == 0)
    program.launch(-(-batch * T // _ROWS), *located, out.data_ptr(), T, batch * T)
    return out.expand(*mask.shape[:3], -1)


@triton.jit
def unpack_mask(rows: tl.tensor, start: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """From pointers [rows, 1] into a packed mask to bool [rows, KEYS]."""
    tl.static_assert(KEYS == 64)
    slots = tl.arange(0, KEYS)[None, :]
    words = tl.where(slots < 32, tl.load(rows + start // 32), tl.load(rows + start // 32 + 1))
    return (words & (1 << (slots % 32))) != 0


@triton.jit
def span_of_mask(rows: tl.tensor, length: tl.tensor, KEYS: tl.constexpr) -> tl.tuple:
    """The first tile of keys that any of the rows sees, the first that any sees only in part, and the end of all."""
    rows += tl.cdiv(length, 64) * 2
    return tl.min(tl.load(rows)) // KEYS * KEYS, tl.min(tl.load(rows + 1)) // KEYS * KEYS, tl.max(tl.load(rows + 2))
