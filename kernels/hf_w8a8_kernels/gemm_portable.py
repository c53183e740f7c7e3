"""The INT8 GEMM for sm_80 and newer. It also serves decoding and unaligned operands on Hopper."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.program import Gpu, Program, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import Tile


@triton.jit
def tile_origin(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Tiles run down bands of 2048 rows, so that those in flight share operands in L2."""
    BAND: tl.constexpr = 2048 // BLOCK_M
    per_band = BAND * ((N + BLOCK_N - 1) // BLOCK_N)
    first = tile // per_band * BAND
    height = min((M + BLOCK_M - 1) // BLOCK_M - first, BAND)
    return (first + tile % per_band % height) * BLOCK_M, tile % per_band // height * BLOCK_N


@triton.jit
def _portable_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first_row, first_column = tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    weight_rows = weight + tl.minimum(columns, N - 1).to(tl.int64) * K

    if OVERLAP:
        if K >= 512:
            # Draw the first weights into L2 while the kernel before this one still runs.
            lines = weight_rows[:, None] + 128 * tl.arange(0, 4)[None, :]
            tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)
        gdc_wait()
        gdc_launch_dependents()

    row_scale = tl.load(scales + rows, rows < M)
    column_scale = tl.load(weight_scale + columns, columns < N)
    left = codes + rows.to(tl.int64)[:, None] * K + depth[None, :]
    right = weight_rows[None, :] + depth[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(left + k, rows[:, None] < M, 0)
            b = tl.load(right + k)
        else:
            a = tl.load(left + k, (rows[:, None] < M) & (depth[None, :] < K - k), 0)
            b = tl.load(right + k, depth[:, None] < K - k, 0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)

    result = total.to(tl.float32) * column_scale[None, :] * row_scale[:, None]
    if HAS_BIAS:
        result += tl.load(bias + columns, columns < N).to(tl.float32)[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    tl.store(out + rows.to(tl.int64)[:, None] * N + columns[None, :], result, inside)


def gemm_types(dtype: torch.dtype, bias_dtype: torch.dtype | None, aligned: bool, even_n: bool) -> dict[str, str]:
    return {
        "codes": multiple_of_16(pointer_to(torch.int8), aligned),
        "scales": pointer_to(torch.float32),
        "weight": multiple_of_16(pointer_to(torch.int8), aligned),
        "weight_scale": pointer_to(torch.float32),
        "bias": pointer_to(bias_dtype or dtype),
        "out": multiple_of_16(pointer_to(dtype)),
        "M": "i32",
        "N": multiple_of_16("i32", even_n),
    }


@functools.cache
def portable_program(
    gpu: Gpu, tile: Tile, K: int, dtype: torch.dtype, bias_dtype: torch.dtype | None, aligned: bool, even_n: bool
) -> Program:
    """`even_n` says that N is a multiple of 16."""
    constants = {
        "K": K,
        "HAS_BIAS": bias_dtype is not None,
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "OVERLAP": gpu.overlaps_launches,
    }
    types = gemm_types(dtype, bias_dtype, aligned, even_n)
    return Program(_portable_gemm_kernel, gpu, types, constants, warps=4, stages=tile.stages)
