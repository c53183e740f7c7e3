"""The INT8 GEMM in Triton: for unaligned operands, for sm_100, and where there is no NVRTC."""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.architectures import Tile
from hf_w8a8_kernels.common import prefetch, tile_origin
from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to
from hf_w8a8_kernels.quantize.in_cuda import RowForm
from hf_w8a8_kernels.quantize.rows import saturate_to_codes

MAX_PARTS = 3
NO_SCALES = (0,) * MAX_PARTS


class Operands(NamedTuple):
    """What a GEMM is compiled for, besides its tile. `parts` weights give the output's columns, side by side."""

    K: int
    dtype: torch.dtype  # of the output; int8 is written at a static scale for each part
    bias_dtype: torch.dtype | None
    parts: int
    has_addend: bool
    aligned: bool  # the codes and weights start on 16-byte boundaries
    even_n: bool  # N is a multiple of 16
    gate: str | None = None  # an activation: the first half of the columns goes through it and multiplies the second
    half: int = 0  # the width of each of those halves
    factor_dtype: torch.dtype | None = None
    one_scale: bool = False  # for all rows of the codes
    relu: bool = False  # before an int8 output is rounded
    row: RowForm | None = None  # of floats, which the streaming GEMM rounds itself


@triton.jit
def of_columns(vectors: tl.tuple, starts: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """The address of each output column's entry in its own part's vector. Part i + 1 begins at `starts[i]`."""
    addresses = vectors[0] + columns
    for part in tl.static_range(len(starts)):
        inside_part = columns - starts[part]
        addresses = tl.where(inside_part >= 0, vectors[part + 1] + inside_part, addresses)
    return addresses


@triton.jit
def _weight_rows(
    weights: tl.tuple, starts: tl.tuple, columns: tl.tensor, K: tl.constexpr, UNIT: tl.constexpr
) -> tl.tensor:
    """`of_columns` for rows that start at multiples of UNIT bytes.

    Triton's releases differ in whether alignment survives a `where`, hinted or not. All see it in a product.
    """
    units = columns * (K // UNIT)
    for part in tl.static_range(len(starts)):
        distance = (weights[part + 1].to(tl.int64) - weights[0].to(tl.int64)) // UNIT
        units = tl.where(columns >= starts[part], distance + (columns - starts[part]) * (K // UNIT), units)
    return weights[0] + units * UNIT


@triton.jit
def inverse_out_scales(out_scales: tl.tuple, starts: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """One over the static scale of each output column's part."""
    inverse = tl.div_rn(1.0, tl.load(out_scales[0])) + (columns * 0).to(tl.float32)
    for part in tl.static_range(len(starts)):
        inverse = tl.where(columns >= starts[part], tl.div_rn(1.0, tl.load(out_scales[part + 1])), inverse)
    return inverse


@triton.jit
def output_codes(steps: tl.tensor, RELU: tl.constexpr) -> tl.tensor:
    if RELU:
        steps = tl.maximum(steps, 0.0)
    return saturate_to_codes(steps)


@triton.jit
def _portable_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    weight_0: tl.tensor,
    weight_scale_0: tl.tensor,
    bias_0: tl.tensor,
    weight_1: tl.tensor,
    weight_scale_1: tl.tensor,
    bias_1: tl.tensor,
    weight_2: tl.tensor,
    weight_scale_2: tl.tensor,
    bias_2: tl.tensor,
    start_1: tl.tensor,
    start_2: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_scale_0: tl.tensor,
    out_scale_1: tl.tensor,
    out_scale_2: tl.tensor,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    ONE_SCALE: tl.constexpr,
    RELU: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first_row, first_column = tile_origin(tl.program_id(0), M, N, BLOCK_M, BLOCK_N)
    rows = first_row + tl.arange(0, BLOCK_M)
    columns = first_column + tl.arange(0, BLOCK_N)
    depth = tl.arange(0, BLOCK_K)
    starts = (start_1, start_2)[: PARTS - 1]
    weight_rows = _weight_rows((weight_0, weight_1, weight_2), starts, tl.minimum(columns, N - 1).to(tl.int64), K, UNIT)

    if OVERLAP:
        if K >= 512:
            # Fetch the first weights while the kernel before this one still runs.
            prefetch(weight_rows[:, None] + 128 * tl.arange(0, 4)[None, :])
        gdc_wait()
        gdc_launch_dependents()

    row_scale = tl.load(scales + rows * (0 if ONE_SCALE else 1), rows < M)
    column_scale = tl.load(of_columns((weight_scale_0, weight_scale_1, weight_scale_2), starts, columns), columns < N)
    offsets = rows.to(tl.int64)[:, None] * N + columns[None, :]
    inside = (rows[:, None] < M) & (columns[None, :] < N)
    # Loaded ahead of the main loop where registers allow, which hides the latency.
    EARLY: tl.constexpr = BLOCK_M * BLOCK_N <= 4096
    if addend is not None and EARLY:
        added = tl.load(addend + offsets, inside)
    if out_scale_0 is not None:
        inverse = inverse_out_scales((out_scale_0, out_scale_1, out_scale_2), starts, columns)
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
    if bias_0 is not None:
        bias = tl.load(of_columns((bias_0, bias_1, bias_2), starts, columns), columns < N)
        result += bias.to(tl.float32)[None, :]
    if factor is not None:
        result *= tl.load(factor + columns, columns < N).to(tl.float32)[None, :]
    if addend is not None:
        if not EARLY:
            added = tl.load(addend + offsets, inside)
        result = result.to(out.dtype.element_ty).to(tl.float32) + added.to(tl.float32)
    if out_scale_0 is not None:
        result = output_codes(result * inverse[None, :], RELU)
    tl.store(out + offsets, result, inside)


def _types(operands: Operands) -> dict[str, str | None]:
    matrix = multiple_of_16(pointer_to(torch.int8), operands.aligned)
    out = multiple_of_16(pointer_to(operands.dtype))
    types: dict[str, str | None] = {
        "codes": matrix,
        "scales": pointer_to(torch.float32),
        "factor": pointer_to(operands.factor_dtype) if operands.factor_dtype else None,
        "addend": out if operands.has_addend else None,
        "out": out,
    }
    bias = pointer_to(operands.bias_dtype) if operands.bias_dtype else None
    for part in range(MAX_PARTS):
        of_part = {"weight": matrix, "weight_scale": pointer_to(torch.float32), "bias": bias}
        types |= {f"{name}_{part}": kind if part < operands.parts else None for name, kind in of_part.items()}
    types |= {f"start_{part}": "i32" if part < operands.parts else None for part in range(1, MAX_PARTS)}
    types |= {"M": "i32", "N": multiple_of_16("i32", operands.even_n)}
    out_scale = pointer_to(torch.float32) if operands.dtype is torch.int8 else None
    return types | {f"out_scale_{part}": out_scale if part < operands.parts else None for part in range(MAX_PARTS)}


@functools.cache
def portable_program(gpu: Gpu, tile: Tile, operands: Operands) -> Program:
    constants = {
        "K": operands.K,
        "PARTS": operands.parts,
        "ONE_SCALE": operands.one_scale,
        "RELU": operands.relu,
        "UNIT": math.gcd(operands.K, 16) if operands.aligned else 1,
        "BLOCK_M": tile.m,
        "BLOCK_N": tile.n,
        "BLOCK_K": tile.k,
        "OVERLAP": gpu.overlaps_launches,
    }
    return Program(_portable_gemm_kernel, gpu, _types(operands), constants, warps=4, stages=tile.stages)
