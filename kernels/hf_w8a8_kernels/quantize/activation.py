"""An activation, alone or as the gate of other values, fused with the rounding to INT8."""

import functools

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row, wait_for_weights
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import ClampedGate, Quantized
from hf_w8a8_kernels.quantize.in_cuda import quantized_in_cuda
from hf_w8a8_kernels.quantize.rows import (
    UNCALIBRATED,
    Calibrated,
    calibrated_by,
    divisor_ahead,
    launch_quantizing,
    quantize_tile,
    quantizing_program,
)


@triton.jit
def _times_sigmoid(x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    # The square of one fast reciprocal root takes a third of the instructions of a division.
    root = tl.rsqrt(1.0 + tl.exp2(gate * -1.4426950408889634))
    return x * root * root


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    """Within 6e-7 of the exact one, in a third of the instructions of `erf`."""
    size = tl.abs(x)
    # A minimax fit to log2 of the normal distribution's tail. It keeps falling, so it needs no clamp.
    power = tl.fma(size, -0.00048763117, 0.0071943982)
    power = tl.fma(size, power, -0.052131699)
    power = tl.fma(size, power, -0.45962004)
    power = tl.fma(size, power, -1.1509823)
    power = tl.fma(size, power, -1.0000051)
    return tl.fma(size * -1.0, tl.exp2(power), tl.maximum(x, 0.0))


@triton.jit
def activate(values: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "silu":
        return _times_sigmoid(values, values)
    elif FUNCTION == "gelu_tanh":
        return _times_sigmoid(values, 1.5957691216057308 * (values + 0.044715 * values * values * values))
    elif FUNCTION == "gelu_quick":
        return _times_sigmoid(values, 1.702 * values)
    elif FUNCTION == "sigmoid":
        return _times_sigmoid(1.0, values)
    elif FUNCTION == "relu":
        return tl.where(values < 0, 0.0, values)  # unlike a maximum, this keeps a NaN
    elif FUNCTION == "relu2":
        return tl.where(values < 0, 0.0, values * values)
    else:
        tl.static_assert(FUNCTION == "gelu")
        return _gelu(values)


@triton.jit
def _activated(operands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, K: tl.constexpr) -> tl.tensor:
    x = operands[0] + (row * (2 * K if operands[2] else K) + column)
    values = activate(tl.load(x, inside, 0.0).to(tl.float32), operands[1])
    if operands[2]:
        values *= tl.load(x + K, inside, 0.0).to(tl.float32)
    return values.to(x.dtype.element_ty)


@triton.jit
def _clamped(operands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """A gate and its value are loaded as one word."""
    DTYPE: tl.constexpr = operands[0].dtype.element_ty
    HALF: tl.constexpr = tl.int32 if DTYPE == tl.float32 else tl.int16
    words = operands[0].to(tl.pointer_type(tl.int64 if DTYPE == tl.float32 else tl.int32))
    pairs = tl.load(words + (row * K + column), inside, 0)
    gate = pairs.to(HALF).to(DTYPE, bitcast=True).to(tl.float32)
    up = (pairs >> DTYPE.primitive_bitwidth).to(HALF).to(DTYPE, bitcast=True).to(tl.float32)
    gate = tl.where(gate > operands[2], operands[2], gate)  # unlike a minimum, this keeps a NaN
    up = tl.where(up > operands[2], operands[2], tl.where(up < -operands[2], -operands[2], up))
    return ((up + 1) * _times_sigmoid(gate, operands[1] * gate)).to(DTYPE)


@triton.jit
def _activate_quantize_kernel(
    x: tl.tensor,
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
    FUNCTION: tl.constexpr,
    GATED: tl.constexpr,
    SLOPE: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    wait_for_weights(OVERLAP, early)
    ahead = divisor_ahead(divisor, K, ROWS, SPAN, x.dtype.element_ty)
    first = first_row(ROWS, OVERLAP)
    x += first * (2 * K if GATED else K)
    calibrated, outputs = (divisor, static_scale, ahead), (codes, scales, floats)
    if LIMIT is None:
        quantize_tile(_activated, (x, FUNCTION, GATED), calibrated, outputs, first, M, K, ROTATE, ROWS, SPAN)
    else:
        quantize_tile(_clamped, (x, SLOPE, LIMIT), calibrated, outputs, first, M, K, ROTATE, ROWS, SPAN)


@functools.cache
def activation_program(
    gpu: Gpu,
    K: int,
    dtype: torch.dtype,
    function: str | ClampedGate,
    gated: bool,
    rotate: bool,
    keep_floats: bool,
    calibrated: Calibrated = UNCALIBRATED,
) -> Program:
    name, slope, limit = (function, None, None) if isinstance(function, str) else (None, *function)
    x, options = multiple_of_16(pointer_to(dtype)), {"FUNCTION": name, "GATED": gated, "SLOPE": slope, "LIMIT": limit}
    return quantizing_program(
        _activate_quantize_kernel, gpu, {"x": x}, options, K, dtype, rotate, calibrated, True, keep_floats, True
    )


def activate_quantize(
    x: torch.Tensor,
    function: str | ClampedGate,
    gated: bool,
    rotate: bool,
    keep_floats: bool = False,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> Quantized:
    """`x` is contiguous and starts on a 16-byte boundary. If `gated`, its first half is the gate."""
    is_usual = rotate and static_scale is None and not gated and function != "sigmoid"
    if is_usual and isinstance(function, str) and (rows := quantized_in_cuda(x, None, function, keep_floats, divisor)):
        return rows
    K = x.shape[-1] // (2 if gated else 1)
    gpu, calibrated = describe_gpu(x.get_device()), calibrated_by(divisor, static_scale)
    program = activation_program(gpu, K, x.dtype, function, gated, rotate, keep_floats, calibrated)
    return launch_quantizing(program, x, divisor, static_scale)


@triton.jit
def _gated(operands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, K: tl.constexpr) -> tl.tensor:
    x, gates = operands[0] + (row * operands[3] + column), operands[1] + row * operands[4]
    gate = tl.load(gates + (column + column // operands[6] * (operands[5] - operands[6])), inside, 0.0)
    return (activate(gate.to(tl.float32), operands[2]) * tl.load(x, inside, 0.0).to(tl.float32)).to(gate.dtype)


@triton.jit
def _gate_quantize_kernel(
    x: tl.tensor,
    gates: tl.tensor,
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
    FUNCTION: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GROUP_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    wait_for_weights(OVERLAP, early)
    ahead = divisor_ahead(divisor, K, ROWS, SPAN, x.dtype.element_ty)
    first = first_row(ROWS, OVERLAP)
    quantize_tile(
        _gated,
        (x + first * STRIDE, gates + first * GATE_STRIDE, FUNCTION, STRIDE, GATE_STRIDE, GROUP_STRIDE, GROUP),
        (divisor, static_scale, ahead),
        (codes, scales, floats),
        first,
        M,
        K,
        ROTATE,
        ROWS,
        SPAN,
    )


@functools.cache
def gate_program(
    gpu: Gpu,
    K: int,
    dtype: torch.dtype,
    function: str,
    steps: tuple[int, ...],
    aligned: bool,
    rotate: bool,
    keep_floats: bool,
    calibrated: Calibrated = UNCALIBRATED,
) -> Program:
    inputs: dict[str, str | None] = dict.fromkeys(("x", "gates"), multiple_of_16(pointer_to(dtype), aligned))
    options = {"FUNCTION": function} | dict(zip(("STRIDE", "GATE_STRIDE", "GROUP_STRIDE", "GROUP"), steps, strict=True))
    return quantizing_program(
        _gate_quantize_kernel, gpu, inputs, options, K, dtype, rotate, calibrated, aligned, keep_floats, True
    )


def gate_quantize(
    x: torch.Tensor,
    gates: torch.Tensor,
    function: str,
    rotate: bool,
    keep_floats: bool = False,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> Quantized:
    """`x` [..., K] times the activated `gates` [..., groups, K / groups]. Only their last axes need be contiguous."""
    (*leading, K), rows, gates = x.shape, x.reshape(-1, x.shape[-1]), gates.reshape(-1, *gates.shape[-2:])
    steps = rows.stride(0), gates.stride(0), gates.stride(1), gates.shape[2]
    gpu, aligned = describe_gpu(x.get_device()), (rows.data_ptr() | gates.data_ptr()) % 16 == 0
    program = gate_program(
        gpu, K, x.dtype, function, steps, aligned, rotate, keep_floats, calibrated_by(divisor, static_scale)
    )
    return launch_quantizing(program, rows.view(*leading, K), divisor, static_scale, gates.data_ptr())
