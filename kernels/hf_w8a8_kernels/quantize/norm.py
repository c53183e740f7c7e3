"""RMSNorm and LayerNorm, fused with the rounding to INT8 or with a residual add.

All tensors are contiguous, have one dtype and start on 16-byte boundaries.
"""

import functools
from typing import cast

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row, wait_for_weights
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import Norm, Quantized
from hf_w8a8_kernels.quantize.in_cuda import quantized_in_cuda
from hf_w8a8_kernels.quantize.rows import (
    AHEAD,
    UNCALIBRATED,
    Calibrated,
    calibrated_by,
    divisor_ahead,
    launch_quantizing,
    quantize_tile,
    quantizing_program,
    tile_indices,
)
from hf_w8a8_kernels.tiles import goes_in_pieces


@triton.jit
def with_weight(normed: tl.tensor, weight: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """KIND is "rms", "layer" or "rms_plus_one", as in `Norm`."""
    if KIND == "rms_plus_one":
        return normed * (1.0 + weight.to(tl.float32))
    else:
        return normed * weight.to(tl.float32)


@triton.jit
def _row_means(values: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    """For a tile laid out by `tile_indices`: the mean of the row that each of its lines belongs to."""
    if ROWS == 1:
        return tl.sum(values) / K
    else:
        LINES: tl.constexpr = values.shape[0] // ROWS
        means = tl.sum(tl.reshape(tl.sum(values, 1), (ROWS, LINES)), 1) / K
        return tl.reshape(tl.broadcast_to(means[:, None], (ROWS, LINES)), (ROWS * LINES,))[:, None]


@triton.jit
def _moment(
    x: tl.tensor,
    mean: tl.tensor,
    first: tl.tensor,
    M: tl.tensor,
    POWER: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    row, column = tile_indices(ROWS, SPAN)
    for start in tl.static_range(0, K, SPAN):
        # Spelled as in `quantize_tile`, so that the compiler loads the row once.
        inside = (first + row < M) & (start + column < K)
        values = tl.load(x + (row * K + (start + column)), inside, 0.0).to(tl.float32)
        if mean is not None:
            values = tl.where(inside, values - mean, 0.0)
        if POWER == 2:
            values *= values
        if start == 0:
            total = values
        else:
            total += values
    return _row_means(total, K, ROWS)


@triton.jit
def _statistics(
    x: tl.tensor,
    first: tl.tensor,
    M: tl.tensor,
    eps: tl.tensor,
    KIND: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tuple:
    """What to subtract from each row, and what to multiply it by then."""
    if KIND == "layer":
        mean = _moment(x, None, first, M, 1, K, ROWS, SPAN)
        return mean, tl.rsqrt(_moment(x, mean, first, M, 2, K, ROWS, SPAN) + eps)
    else:
        return 0.0, tl.rsqrt(_moment(x, None, first, M, 2, K, ROWS, SPAN) + eps)


@triton.jit
def _normed(operands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, K: tl.constexpr) -> tl.tensor:
    x, weight, mean, factor = operands[:4]
    values = tl.load(x + (row * K + column), inside, 0.0).to(tl.float32)
    gains = weight if len(weight.shape) == 2 else tl.load(weight + column, column < K, 0.0)
    values = with_weight((values - mean) * factor, gains, operands[5])
    if operands[4] is not None:
        values += tl.load(operands[4] + column, column < K, 0.0).to(tl.float32)
    return values.to(x.dtype.element_ty)


@triton.jit
def _norm_quantize_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    divisor: tl.tensor,
    static_scale: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    floats: tl.tensor,
    M: tl.tensor,
    early: tl.tensor,
    K: tl.constexpr,
    ROTATE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    wait_for_weights(OVERLAP, early)
    ahead = divisor_ahead(divisor, K, ROWS, SPAN, x.dtype.element_ty)
    if K <= SPAN and SPAN <= AHEAD:
        column = tile_indices(ROWS, SPAN)[1]
        gains = tl.load(weight + column, column < K, 0.0)
    else:
        gains = weight
    first = first_row(ROWS, OVERLAP)
    x += first * K
    mean, factor = _statistics(x, first, M, eps, KIND, K, ROWS, SPAN)
    quantize_tile(
        _normed,
        (x, gains, mean, factor, bias, KIND),
        (divisor, static_scale, ahead),
        (codes, scales, floats),
        first,
        M,
        K,
        ROTATE,
        ROWS,
        SPAN,
    )


@triton.jit
def _norm_add_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    residual: tl.tensor,
    scalar: tl.tensor,
    out: tl.tensor,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    first = first_row(1, OVERLAP) * K
    mean, factor = _statistics(x + first, 0, 1, eps, KIND, K, 1, SPAN)
    row, column = tile_indices(1, SPAN)
    for start in range(0, K, SPAN):
        at = start + column
        normed = _normed((x + first, weight, mean, factor, bias, KIND), row, at, at < K, K)
        total = normed.to(tl.float32) + tl.load(residual + first + at, at < K).to(tl.float32)
        if scalar is not None:
            total = total.to(normed.dtype).to(tl.float32) * tl.load(scalar).to(tl.float32)
        tl.store(out + first + at, total, at < K)


def _input_types(dtype: torch.dtype, has_bias: bool) -> dict[str, str | None]:
    tensor = multiple_of_16(pointer_to(dtype))
    return {"x": tensor, "weight": tensor, "bias": tensor if has_bias else None, "eps": "fp32"}


@functools.cache
def norm_quantize_program(
    gpu: Gpu,
    K: int,
    dtype: torch.dtype,
    kind: str,
    has_bias: bool,
    rotate: bool,
    keep_floats: bool,
    calibrated: Calibrated = UNCALIBRATED,
    in_pieces: bool = False,
) -> Program:
    inputs, options = _input_types(dtype, has_bias), {"KIND": kind}
    return quantizing_program(
        _norm_quantize_kernel, gpu, inputs, options, K, dtype, rotate, calibrated, True, keep_floats, True, in_pieces
    )


@functools.cache
def norm_add_program(
    gpu: Gpu, K: int, dtype: torch.dtype, kind: str, has_bias: bool, is_scaled: bool = False
) -> Program:
    rows = multiple_of_16(pointer_to(dtype))
    types = _input_types(dtype, has_bias) | {
        "residual": rows,
        "scalar": pointer_to(dtype) if is_scaled else None,
        "out": rows,
    }
    span = min(max(triton.next_power_of_2(K), 64), 8192)
    constants = {"K": K, "SPAN": span, "OVERLAP": gpu.overlaps_launches, "KIND": kind}
    return Program(_norm_add_kernel, gpu, types, constants, warps=8)


def norm_quantize(
    x: torch.Tensor,
    norm: Norm,
    rotate: bool,
    keep_floats: bool = False,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> Quantized:
    if rotate and static_scale is None and (rows := quantized_in_cuda(x, norm, None, keep_floats, divisor)):
        return rows
    kind, weight, bias, eps = norm
    gpu, calibrated = describe_gpu(x.get_device()), calibrated_by(divisor, static_scale)
    K, has_bias = x.shape[-1], bias is not None
    in_pieces = static_scale is not None and goes_in_pieces(x.numel() // K, K)
    program = norm_quantize_program(gpu, K, x.dtype, kind, has_bias, rotate, keep_floats, calibrated, in_pieces)
    return launch_quantizing(program, x, divisor, static_scale, weight.data_ptr(), address_of(bias), eps)


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    rows = quantized_in_cuda(x, norm, None, True, None, rounds=False) or norm_quantize(x, norm, False, True)
    return cast(torch.Tensor, rows.floats)


def norm_add(x: torch.Tensor, norm: Norm, residual: torch.Tensor, scalar: torch.Tensor | None = None) -> torch.Tensor:
    kind, weight, bias, eps = norm
    program = norm_add_program(
        describe_gpu(x.get_device()), x.shape[-1], x.dtype, kind, bias is not None, scalar is not None
    )
    out = torch.empty_like(x)
    inputs = x.data_ptr(), weight.data_ptr(), address_of(bias), eps, residual.data_ptr(), address_of(scalar)
    program.launch(x.shape[:-1].numel(), *inputs, out.data_ptr())
    return out
