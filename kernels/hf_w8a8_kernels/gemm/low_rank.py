"""Low-rank branches beside an INT8 projection, in two launches: into the narrow middle, and out onto the result.

They serve up to three merged layers at once. The second can apply an MLP's gate, so that its halves are not written
again. With few rows or a small rank, the first splits K over its blocks, and the second adds their parts.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import prefetch, tile_origin
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    multiple_of_16,
    pointer_to,
    weights_are_steady,
)
from hf_w8a8_kernels.operands import LowRank
from hf_w8a8_kernels.quantize.activation import activate
from hf_w8a8_kernels.tiles import FloatTile, choose_low_rank_tiles, count_tiles

_MAX_BRANCHES = 3


@triton.jit
def _narrow_kernel(
    x: tl.tensor,
    down_0: tl.tensor,
    down_1: tl.tensor,
    down_2: tl.tensor,
    gaps: tl.tensor,
    middle: tl.tensor,
    M: tl.tensor,
    early: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    BRANCHES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`middle` is [M, SPLITS, BRANCHES, RANK]. `gaps` is 0, or the address of a byte for each row that is to be zero.

    If `early`, it runs beside the projection's GEMM, which lets it start only once `x` is written.
    """
    ACROSS: tl.constexpr = (RANK + BLOCK_N - 1) // BLOCK_N
    SHARE: tl.constexpr = (K + SPLITS * BLOCK_K - 1) // (SPLITS * BLOCK_K) * BLOCK_K
    block = tl.program_id(0)
    columns, branch = block % ACROSS * BLOCK_N + tl.arange(0, BLOCK_N), block // ACROSS % BRANCHES
    split = block // (ACROSS * BRANCHES) % SPLITS
    rows = (block // (ACROSS * BRANCHES * SPLITS) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)
    down = down_0 if branch == 0 else down_1 if branch == 1 else down_2
    if OVERLAP:
        if early == 0:
            gdc_wait()
        gdc_launch_dependents()

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for k in range(0, SHARE, BLOCK_K):
        depth = split * SHARE + k + tl.arange(0, BLOCK_K)
        inside = depth < (K if K != SPLITS * SHARE else 2**30)
        left = tl.load(x + rows[:, None] * K + depth[None, :], (rows < M)[:, None] & inside[None, :], 0.0)
        right = tl.load(down + columns[None, :] * K + depth[:, None], (columns < RANK)[None, :] & inside[:, None], 0.0)
        total = tl.dot(left, right.to(left.dtype), total, input_precision="ieee")
    if OVERLAP:
        gdc_wait()
    is_gap = tl.load(gaps.to(tl.pointer_type(tl.int8)) + rows, rows < tl.where(gaps != 0, M, 0), 0) != 0
    target = middle + ((rows[:, None] * SPLITS + split) * BRANCHES + branch) * RANK + columns[None, :]
    tl.store(target, tl.where(is_gap[:, None], 0.0, total), (rows[:, None] < M) & (columns[None, :] < RANK))


@triton.jit
def _widened(
    middle: tl.tensor,
    is_row: tl.tensor,
    up: tl.tensor,
    is_column: tl.tensor,
    DTYPE: tl.constexpr,
    RANK: tl.constexpr,
    BRANCHES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """`middle` and `up` point at rows of RANK values. Rows that are masked out count as zeros."""
    total = tl.zeros((middle.shape[0], up.shape[0]), tl.float32)
    for k in range(0, RANK, BLOCK_K):
        depth = k + tl.arange(0, BLOCK_K)
        inside = depth < (RANK if RANK % BLOCK_K else 2**30)
        right = tl.load(up[None, :] + depth[:, None], is_column[None, :] & inside[:, None], 0.0)
        parts, is_held = middle[:, None] + depth[None, :], is_row[:, None] & inside[None, :]
        left = tl.load(parts, is_held, 0.0)
        for split in tl.static_range(1, SPLITS):
            left += tl.load(parts + split * BRANCHES * RANK, is_held, 0.0)
        total = tl.dot(left.to(DTYPE), right.to(DTYPE), total, input_precision="ieee")
    return total


@triton.jit
def _widen_kernel(
    middle: tl.tensor,
    up_0: tl.tensor,
    scaling_0: tl.tensor,
    up_1: tl.tensor,
    scaling_1: tl.tensor,
    up_2: tl.tensor,
    scaling_2: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    M: tl.tensor,
    WIDTH: tl.constexpr,
    FIRST_0: tl.constexpr,
    N_0: tl.constexpr,
    FIRST_1: tl.constexpr,
    N_1: tl.constexpr,
    FIRST_2: tl.constexpr,
    N_2: tl.constexpr,
    GATE: tl.constexpr,
    RANK: tl.constexpr,
    BRANCHES: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`middle` belongs to `count` rows from `first` on. `base` is [M, WIDTH]. Without a GATE, it is `out` too."""
    DTYPE: tl.constexpr = base.dtype.element_ty
    # Each branch's columns are padded to whole tiles.
    END_0: tl.constexpr = (N_0 + BLOCK_N - 1) // BLOCK_N * BLOCK_N
    END_1: tl.constexpr = END_0 + (0 if GATE is not None else (N_1 + BLOCK_N - 1) // BLOCK_N * BLOCK_N)
    first_row, column = tile_origin(tl.program_id(0), M, END_1 + N_2, BLOCK_M, BLOCK_N)
    rows = (first_row + tl.arange(0, BLOCK_M)).to(tl.int64)
    has_branch = (rows >= first) & (rows < first + count)
    middle += (rows - first) * (SPLITS * BRANCHES * RANK)
    up, scaling, N = up_0, scaling_0, N_0
    if GATE is None and BRANCHES > 1:
        branch = (column >= END_0).to(tl.int32) + (column >= END_1).to(tl.int32)
        up = up_0 if branch == 0 else up_1 if branch == 1 else up_2
        scaling = tl.where(branch == 0, scaling_0, tl.where(branch == 1, scaling_1, scaling_2))
        N = tl.where(branch == 0, N_0, tl.where(branch == 1, N_1, N_2))
        base += tl.where(branch == 0, FIRST_0, tl.where(branch == 1, FIRST_1, FIRST_2))
        column -= tl.where(branch == 0, 0, tl.where(branch == 1, END_0, END_1))
        middle += branch * RANK
    else:
        base += FIRST_0
    columns = column + tl.arange(0, BLOCK_N)
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    base += rows[:, None] * WIDTH + columns[None, :]
    if OVERLAP:
        if BLOCK_M == 16:  # a decoding step has time for that while its GEMM runs
            prefetch(up + tl.minimum(columns, N - 1) * RANK)
            if GATE is not None:
                prefetch(up_1 + tl.minimum(columns, N - 1) * RANK)
        gdc_wait()
        gdc_launch_dependents()

    own = tl.load(base, inside)
    added = _widened(middle, has_branch, up + columns * RANK, columns < N, DTYPE, RANK, BRANCHES, SPLITS, BLOCK_K)
    result = own + scaling * added
    if GATE is None:
        tl.store(base, result, inside)
    else:
        gate, own = activate(result, GATE).to(DTYPE), tl.load(base + N, inside)
        added = _widened(
            middle + RANK, has_branch, up_1 + columns * RANK, columns < N, DTYPE, RANK, BRANCHES, SPLITS, BLOCK_K
        )
        tl.store(out + rows[:, None] * N + columns[None, :], gate * (own + scaling_1 * added), inside)


class Branches(NamedTuple):
    """What the kernels are compiled for. `columns` has each branch's first, and its number, among `width`."""

    K: int
    rank: int
    width: int
    columns: tuple[tuple[int, int], ...]
    gate: str | None
    dtype: torch.dtype
    weight_dtype: torch.dtype

    def middle_dtype(self, splits: int) -> torch.dtype:
        return self.dtype if splits == 1 else torch.float32


def _program(
    kernel: Any, gpu: Gpu, types: dict, constants: dict, tile: FloatTile, depth: int, form: Branches, splits: int
) -> Program:
    itemsize = max(form.dtype.itemsize, form.weight_dtype.itemsize if form.rank > 32 else 0)
    block_k = min(tile.k * 2 // itemsize, max(triton.next_power_of_2(depth), 16))
    constants = constants | {"RANK": form.rank, "BRANCHES": len(form.columns), "SPLITS": splits}
    blocks = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": block_k, "OVERLAP": gpu.overlaps_launches}
    return Program(kernel, gpu, types, constants | blocks, tile.warps, tile.stages)


def _rows_of(width: int, dtype: torch.dtype) -> str:
    """The type of an address that may be that of any row."""
    return multiple_of_16(pointer_to(dtype), width * dtype.itemsize % 16 == 0)


@functools.cache
def _narrow_program(gpu: Gpu, tile: FloatTile, splits: int, form: Branches) -> Program:
    weights, middle = (multiple_of_16(pointer_to(dtype)) for dtype in (form.weight_dtype, form.middle_dtype(splits)))
    types = {"x": _rows_of(form.K, form.dtype), "down_0": weights, "down_1": weights, "down_2": weights}
    types |= {"gaps": "i64", "middle": middle, "M": "i32", "early": "i32"}
    return _program(_narrow_kernel, gpu, types, {"K": form.K}, tile, form.K, form, splits)


@functools.cache
def _widen_program(gpu: Gpu, tile: FloatTile, splits: int, form: Branches) -> Program:
    types, constants = (
        {"middle": multiple_of_16(pointer_to(form.middle_dtype(splits)))},
        dict[str, Any](WIDTH=form.width),
    )
    for index, (first, N) in enumerate((*form.columns, (0, 0), (0, 0))[:_MAX_BRANCHES]):
        types |= {f"up_{index}": multiple_of_16(pointer_to(form.weight_dtype)), f"scaling_{index}": "fp32"}
        constants |= {f"FIRST_{index}": first, f"N_{index}": N}
    types |= {"base": _rows_of(form.width, form.dtype), "out": multiple_of_16(pointer_to(form.dtype))}
    types |= dict.fromkeys(("first", "count", "M"), "i32")
    return _program(_widen_kernel, gpu, types, constants | {"GATE": form.gate}, tile, form.rank, form, splits)


@functools.lru_cache(maxsize=1024)
def plan_low_rank(gpu: Gpu, count: int, M: int, form: Branches) -> tuple[Program, int, Program, int]:
    """Each program with its number of blocks, for branches on `count` of the M rows that are written."""
    branches = len(form.columns)
    narrow, splits, widen = choose_low_rank_tiles(
        gpu, count, form.K, form.rank, branches, bool(form.gate), form.dtype.itemsize
    )
    return (
        _narrow_program(gpu, narrow, splits, form._replace(width=0, columns=((0, 0),) * branches, gate=None)),
        count_tiles(narrow, count, form.rank) * branches * splits,
        _widen_program(gpu, widen, splits, form._replace(K=0)),
        sum(count_tiles(widen, M, N) for _, N in form.columns[: 1 if form.gate else None]),
    )


def add_low_rank(
    base: torch.Tensor,
    x: torch.Tensor,
    branches: Sequence[LowRank],
    span: slice,
    gaps: torch.Tensor | None,
    gate: str | None = None,
) -> torch.Tensor:
    """Adds up to three branches of one rank to `base` in place, in the rows of `span` less those that `gaps` marks.

    With a `gate` there are two, for the two halves of `base`, and the result is a new tensor: activation(first half) *
    second half. All tensors are contiguous, on one GPU, and start on 16-byte boundaries. `base` is the GEMM's that was
    launched last.
    """
    (rank, K), width, dtype, first = branches[0].down.shape, base.shape[-1], x.dtype, span.start
    count, rows = span.stop - first, x.data_ptr() + first * K * dtype.itemsize
    if gate is None:  # only the span is touched, so it passes for the whole
        out, source, first, M = base, base.data_ptr() + first * width * dtype.itemsize, 0, count
    else:
        out, source, M = base.new_empty((*base.shape[:-1], width // 2)), base.data_ptr(), base.numel() // width
    columns = tuple((each.first, len(each.up)) for each in branches)
    form = Branches(K, rank, width, columns, gate, dtype, branches[0].down.dtype)
    narrow, narrow_blocks, widen, widen_blocks = plan_low_rank(describe_gpu(x.get_device()), count, M, form)
    splits, three = narrow.constants["SPLITS"], (*branches, branches[0], branches[0])[:_MAX_BRANCHES]
    middle = x.new_empty(count * splits * len(branches) * rank, dtype=form.middle_dtype(splits))
    downs = (each.down.data_ptr() for each in three)
    narrow.launch(narrow_blocks, rows, *downs, address_of(gaps), middle.data_ptr(), count, weights_are_steady.get())
    ups = (number for each in three for number in (each.up.data_ptr(), each.scaling))
    widen.launch(widen_blocks, middle.data_ptr(), *ups, source, out.data_ptr(), first, count, M)
    return out
