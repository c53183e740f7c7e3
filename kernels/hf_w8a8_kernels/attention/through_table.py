"""Copies between a cache that a table points to and plain tensors, for a graph in which a model runs its own code."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from hf_w8a8_kernels.attention.kv_cache import BUFFER, CAPACITY, SLOT, buffer_at, from_table
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import Column

_SPAN = 8192  # bytes in a block


@triton.jit
def state_rows(table: tl.tensor) -> tl.tuple:
    """Where the pair of addresses to read is in a recurrent layer's row, and the pair to write. Both 0 without one."""
    shift = from_table(table, SLOT, 0) % 2 * 16
    return table + shift, tl.where(table == 0, 0, table + 16 - shift)


@triton.jit
def _copy_kernel(
    tensor: tl.tensor,
    table: tl.tensor,
    null: tl.tensor,
    COLUMN: tl.constexpr,
    WAY: tl.constexpr,
    BYTES: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = table if WAY == "buffer" else state_rows(table)[1 if WAY == "new state" else 0]
    held = buffer_at(row, COLUMN, null, tl.int8)
    at = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    if OVERLAP:
        gdc_wait()
    if WAY == "new state":
        tl.store(held + at, tl.load(tensor + at, at < BYTES), at < BYTES)
    else:
        tl.store(tensor + at, tl.load(held + at, at < BYTES), at < BYTES)


@functools.cache
def copy_program(gpu: Gpu, column: int, way: str, size: int) -> Program:
    constants = {"COLUMN": column, "WAY": way, "BYTES": size, "SPAN": _SPAN, "OVERLAP": gpu.overlaps_launches}
    return Program(_copy_kernel, gpu, {"tensor": BUFFER, "table": "i64", "null": BUFFER}, constants, warps=4)


def copy(tensor: torch.Tensor, table: int, column: Column, way: str) -> None:
    """Fills a dense `tensor` from a "buffer" or from a recurrent layer's "state", or stores it as the "new state"."""
    program = copy_program(describe_gpu(tensor.get_device()), int(column), way, tensor.nbytes)
    program.launch(-(-tensor.nbytes // _SPAN), tensor.data_ptr(), table, 0)


@triton.jit
def _append_kernel(
    new: tl.tensor,
    out: tl.tensor,
    span: tl.tensor,
    table: tl.tensor,
    null: tl.tensor,
    COLUMN: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = (tl.program_id(0) // tl.cdiv(span, TOKENS)).to(tl.int64)
    places = (tl.program_id(0) % tl.cdiv(span, TOKENS) * TOKENS + tl.arange(0, TOKENS))[:, None]
    slots, channels = from_table(table, SLOT, 0) - (span - 1) + places, tl.arange(0, PADDED)[None, :]
    held = buffer_at(table, COLUMN, null, new.dtype.element_ty) + (head * from_table(table, CAPACITY, 0) + slots) * SIZE
    if OVERLAP:
        gdc_wait()
    is_new = (places == span - 1) & (channels < SIZE)
    newest = tl.load(new + (head + places * 0) * SIZE + channels, is_new, 0)
    older = tl.load(held + channels, (slots >= 0) & (places < span - 1) & (channels < SIZE), 0)
    tl.store(held + channels, newest, is_new)
    tl.store(
        out + (head * span + places) * SIZE + channels,
        tl.where(is_new, newest, older),
        (places < span) & (channels < SIZE),
    )


@functools.cache
def append_program(gpu: Gpu, column: int, size: int, dtype: torch.dtype) -> Program:
    tensor, padded = multiple_of_16(pointer_to(dtype)), triton.next_power_of_2(size)
    types: dict[str, str | None] = {"new": tensor, "out": tensor, "span": "i32", "table": "i64", "null": BUFFER}
    constants = {"COLUMN": column, "SIZE": size, "PADDED": padded, "TOKENS": min(max(_SPAN // 2 // padded, 1), 128)}
    return Program(_append_kernel, gpu, types, constants | {"OVERLAP": gpu.overlaps_launches}, warps=4)


def append(new: torch.Tensor, table: int, column: Column, span: int) -> torch.Tensor:
    """Adds one token, dense [..., 1, size], to a buffer. Gives its last `span` tokens, padded with zeros."""
    *leading, _, size = new.shape
    program = append_program(describe_gpu(new.get_device()), int(column), size, new.dtype)
    out = new.new_empty((*leading, span, size))
    program.launch(
        new.numel() // size * -(-span // program.constants["TOKENS"]), new.data_ptr(), out.data_ptr(), span, table, 0
    )
    return out
