"""Low-rank branches beside an INT8 projection, in two launches: into the narrow middle, and out onto the result.

The second can apply an MLP's gate, so that the gate and its other half are not written again.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import tile_origin
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import LowRank
from hf_w8a8_kernels.quantize.activation import activate
from hf_w8a8_kernels.tiles import FloatTile, choose_low_rank_tiles, count_tiles


@triton.jit
def _product(
    left: tl.tensor, is_left: tl.tensor, right: tl.tensor, is_right: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """`left` and `right` point at rows of K values. Rows that are masked out count as zeros."""
    depth = tl.arange(0, BLOCK_K)
    total = tl.zeros((left.shape[0], right.shape[0]), tl.float32)
    for k in range(0, K, BLOCK_K):
        inside = depth < (BLOCK_K if K % BLOCK_K == 0 else K - k)
        a = tl.load(left[:, None] + (k + depth)[None, :], is_left[:, None] & inside[None, :], 0.0)
        b = tl.load(right[None, :] + (k + depth)[:, None], is_right[None, :] & inside[:, None], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit
def _narrow_kernel(
    x: tl.tensor,
    down_0: tl.tensor,
    down_1: tl.tensor,
    gaps: tl.tensor,
    middle: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BRANCHES: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`middle` is [M, BRANCHES, RANK]. `gaps` is 0, or the address of a byte for each row that is to be zero."""
    ACROSS: tl.constexpr = (RANK + BLOCK_N - 1) // BLOCK_N
    block = tl.program_id(0)
    columns, branch = block % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N), block // ACROSS % BRANCHES
    rows = (block // (ACROSS * BRANCHES) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    down = down_0 if branch == 0 else down_1
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    is_gap = tl.load(gaps.to(tl.pointer_type(tl.int8)) + rows, rows < tl.where(gaps != 0, M, 0), 0) != 0
    total = _product(x + rows * K, rows < M, down + columns * K, columns < RANK, K, BLOCK_K)
    target = middle + (rows[:, None] * BRANCHES + branch) * RANK + columns[None, :]
    tl.store(target, tl.where(is_gap[:, None], 0.0, total), (rows[:, None] < M) & (columns[None, :] < RANK))


@triton.jit
def _widen_kernel(
    middle: tl.tensor,
    up_0: tl.tensor,
    scaling_0: tl.tensor,
    up_1: tl.tensor,
    scaling_1: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    M: tl.tensor,
    N: tl.constexpr,
    RANK: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`middle` belongs to `count` rows from `first` on. With a GATE, `base` is [M, 2 N]; without, it may be `out`."""
    BRANCHES: tl.constexpr = 1 if GATE is None else 2
    first_row, first_column = tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rows = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)
    columns = first_column + tl.arange(0, BLOCK_N)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    has_branch = (rows >= first) & (rows < first + count)
    middle += (rows - first) * (BRANCHES * RANK)
    base += rows[:, None] * (BRANCHES * N) + columns[None, :]
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    own = tl.load(base, inside)
    result = own + scaling_0 * _product(middle, has_branch, up_0 + columns * RANK, columns < N, RANK, BLOCK_K)
    if GATE is not None:
        gate, own = activate(result, GATE).to(own.dtype), tl.load(base + N, inside)
        added = _product(middle + RANK, has_branch, up_1 + columns * RANK, columns < N, RANK, BLOCK_K)
        result = gate * (own + scaling_1 * added)
    tl.store(out + rows[:, None] * N + columns[None, :], result, inside)


def _program(
    kernel: Any, gpu: Gpu, types: dict, constants: dict, tile: FloatTile, depth: int, dtype: torch.dtype
) -> Program:
    block_k = min(tile.k * 2 // dtype.itemsize, max(triton.next_power_of_2(depth), 16))
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": block_k, "OVERLAP": gpu.overlaps_launches}
    return Program(kernel, gpu, types, constants | blocks, tile.warps, tile.stages)


def _rows_of(width: int, dtype: torch.dtype) -> str:
    """The type of an address that may be that of any row."""
    return multiple_of_16(pointer_to(dtype), width * dtype.itemsize % 16 == 0)


@functools.cache
def _narrow_program(gpu: Gpu, tile: FloatTile, K: int, rank: int, branches: int, dtype: torch.dtype) -> Program:
    tensor = multiple_of_16(pointer_to(dtype))
    types = {"x": _rows_of(K, dtype), "down_0": tensor, "down_1": tensor, "gaps": "i64", "middle": tensor, "M": "i32"}
    return _program(_narrow_kernel, gpu, types, {"K": K, "RANK": rank, "BRANCHES": branches}, tile, K, dtype)


@functools.cache
def _widen_program(gpu: Gpu, tile: FloatTile, N: int, rank: int, gate: str | None, dtype: torch.dtype) -> Program:
    tensor, rows = multiple_of_16(pointer_to(dtype)), _rows_of(N, dtype)
    types = {"middle": tensor, "up_0": tensor, "scaling_0": "fp32", "up_1": tensor, "scaling_1": "fp32"}
    types |= {"base": rows, "out": rows, "first": "i32", "count": "i32", "M": "i32"}
    return _program(_widen_kernel, gpu, types, {"N": N, "RANK": rank, "GATE": gate}, tile, rank, dtype)


@functools.lru_cache(maxsize=1024)
def plan_low_rank(
    gpu: Gpu, count: int, M: int, N: int, K: int, rank: int, gate: str | None, dtype: torch.dtype
) -> tuple[Program, int, Program, int]:
    """Each program with its number of blocks, for branches on `count` of the M rows that are written."""
    branches = 2 if gate else 1
    narrow, widen = choose_low_rank_tiles(gpu, count, rank, branches, dtype.itemsize)
    return (
        _narrow_program(gpu, narrow, K, rank, branches, dtype),
        count_tiles(narrow, count, rank) * branches,
        _widen_program(gpu, widen, N, rank, gate, dtype),
        count_tiles(widen, M, N),
    )


def add_low_rank(
    base: torch.Tensor,
    x: torch.Tensor,
    branches: Sequence[LowRank],
    span: slice,
    gaps: torch.Tensor | None,
    gate: str | None = None,
) -> torch.Tensor:
    """Adds `scaling * x @ down.T @ up.T` to `base` in place, in the rows of `span` less those that `gaps` marks.

    With a `gate` there are two branches of one rank, for the two halves of `base`, and the result is a new tensor:
    activation(first half) * second half. All tensors are contiguous, on one GPU, and start on 16-byte boundaries.
    """
    (down_0, up_0, scaling_0), (down_1, up_1, scaling_1) = branches[0], branches[-1]
    (rank, K), N, dtype, first = down_0.shape, up_0.shape[0], x.dtype, span.start
    count, rows = span.stop - first, x.data_ptr() + first * K * dtype.itemsize
    if gate is None:  # only the span is touched, so it passes for the whole
        out, source = base, base.data_ptr() + first * N * dtype.itemsize
        target, first, M = source, 0, count
    else:
        out = base.new_empty((*base.shape[:-1], N))
        source, target, M = base.data_ptr(), out.data_ptr(), out.numel() // N
    narrow, narrow_blocks, widen, widen_blocks = plan_low_rank(
        describe_gpu(x.get_device()), count, M, N, K, rank, gate, dtype
    )
    middle = x.new_empty(count * len(branches) * rank)
    narrow.launch(narrow_blocks, rows, down_0.data_ptr(), down_1.data_ptr(), address_of(gaps), middle.data_ptr(), count)
    ups = up_0.data_ptr(), scaling_0, up_1.data_ptr(), scaling_1
    widen.launch(widen_blocks, middle.data_ptr(), *ups, source, target, first, count, M)
    return out
