"""Low-rank branches beside an INT8 projection, in two launches: into the narrow middle, and out onto the result.

The second can apply an MLP's gate, so that the gate and its other half are not written again.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.activation import activate
from hf_w8a8_kernels.gemm_portable import tile_origin
from hf_w8a8_kernels.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to

# down [rank, K], up [N, rank], scaling
Branch = tuple[torch.Tensor, torch.Tensor, float]


class FloatTile(NamedTuple):
    m: int
    n: int
    k: int  # for 16-bit values
    stages: int
    warps: int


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
    columns = tl.multiple_of(first_column, BLOCK_N) + tl.arange(0, BLOCK_N)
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
    kernel: triton.JITFunction, gpu: Gpu, types: dict, constants: dict, tile: FloatTile, depth: int, dtype: torch.dtype
) -> Program:
    block_k = min(tile.k * 2 // dtype.itemsize, max(triton.next_power_of_2(depth), 16))
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": block_k, "OVERLAP": gpu.overlaps_launches}
    return Program(kernel, gpu, types, constants | blocks, tile.warps, tile.stages)


@functools.cache
def narrow_program(gpu: Gpu, tile: FloatTile, K: int, rank: int, branches: int, dtype: torch.dtype) -> Program:
    tensor = multiple_of_16(pointer_to(dtype))
    types = {"x": multiple_of_16(pointer_to(dtype), K * dtype.itemsize % 16 == 0), "down_0": tensor, "down_1": tensor}
    types |= {"gaps": "i64", "middle": tensor, "M": "i32"}
    tile = tile._replace(n=min(tile.n, max(triton.next_power_of_2(rank), 16)))
    return _program(_narrow_kernel, gpu, types, {"K": K, "RANK": rank, "BRANCHES": branches}, tile, K, dtype)


@functools.cache
def widen_program(gpu: Gpu, tile: FloatTile, N: int, rank: int, gate: str | None, dtype: torch.dtype) -> Program:
    tensor, rows = multiple_of_16(pointer_to(dtype)), multiple_of_16(pointer_to(dtype), N * dtype.itemsize % 16 == 0)
    types = {"middle": tensor, "up_0": tensor, "scaling_0": "fp32", "up_1": tensor, "scaling_1": "fp32"}
    types |= {"base": rows, "out": rows, "first": "i32", "count": "i32", "M": "i32"}
    return _program(_widen_kernel, gpu, types, {"N": N, "RANK": rank, "GATE": gate}, tile, rank, dtype)


_SMALL = FloatTile(64, 64, 64, 4, 4)
_TILES = {
    "few rows": FloatTile(64, 64, 128, 5, 4),
    "many rows": FloatTile(128, 128, 64, 4, 8),
    "widen": FloatTile(128, 128, 64, 3, 8),
    "gate": FloatTile(128, 64, 64, 3, 4),
}


def choose_tile(gpu: Gpu, dtype: torch.dtype, job: str) -> FloatTile:
    return _TILES[job] if gpu.capability == 90 and dtype.itemsize == 2 else _SMALL


def add_low_rank(
    base: torch.Tensor,
    x: torch.Tensor,
    branches: Sequence[Branch],
    span: slice,
    gaps: torch.Tensor | None,
    gate: str | None = None,
) -> torch.Tensor:
    """Adds `scaling * x @ down.T @ up.T` to `base` in place, in the rows of `span` less those that `gaps` marks.

    With a `gate` there are two branches of one rank, for the two halves of `base`, and the result is a new tensor:
    activation(first half) * second half. All tensors are contiguous, on one GPU, and start on 16-byte boundaries.
    """
    (down_0, up_0, scaling_0), (down_1, up_1, scaling_1) = branches[0], branches[-1]
    (rank, K), N, dtype, gpu = down_0.shape, up_0.shape[0], x.dtype, describe_gpu(x.get_device())
    first, count = span.start, span.stop - span.start

    middle = x.new_empty((count, len(branches) * rank))
    tile = choose_tile(gpu, dtype, "few rows" if count * len(branches) * rank < 2**20 else "many rows")
    narrow = narrow_program(gpu, tile, K, rank, len(branches), dtype)
    blocks = -(-count // tile.m) * -(-rank // narrow.constants["BLOCK_N"]) * len(branches)
    inputs = x.data_ptr() + first * K * dtype.itemsize, down_0.data_ptr(), down_1.data_ptr(), address_of(gaps)
    narrow.launch(blocks, *inputs, middle.data_ptr(), count)

    if gate is None:
        out, start = base, base.data_ptr() + first * N * dtype.itemsize
        rows = start, start, 0, count, count
    else:
        out = base.new_empty((*base.shape[:-1], N))
        rows = base.data_ptr(), out.data_ptr(), first, count, out.numel() // N
    tile = choose_tile(gpu, dtype, "gate" if gate else "widen")
    ups = up_0.data_ptr(), scaling_0, up_1.data_ptr(), scaling_1
    blocks = -(-rows[-1] // tile.m) * -(-N // tile.n)
    widen_program(gpu, tile, N, rank, gate, dtype).launch(blocks, middle.data_ptr(), *ups, *rows)
    return out
