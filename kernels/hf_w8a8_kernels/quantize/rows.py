"""Float rows to INT8 codes with one scale a row, after an optional Hadamard rotation in blocks of 64.

A quantizing kernel does this to rows which it computes on the way. All of them share `quantize_tile`.
Calibration may add a float32 `divisor` for each channel, and a `static_scale` for all rows, at which codes saturate.
A minus sign on that scale only lets them reach -128.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row, float_product, wait_for_weights
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    multiple_of_16,
    pointer_to,
    weights_are_steady,
)
from hf_w8a8_kernels.operands import Quantized
from hf_w8a8_kernels.quantize.in_cuda import quantized_in_cuda

AHEAD = tl.constexpr(4096)  # the widest span whose weights are held in registers beside its values


@triton.jit
def _sylvester_over_8(SIZE: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Each block makes its own, so every instruction counts: a sign is looked up in a word of parities."""
    tl.static_assert(SIZE <= 64)
    index = tl.arange(0, SIZE)
    parities = tl.full((), 0x6996966996696996, tl.int64)
    sign = (parities >> (index[:, None] & index[None, :])).to(tl.int32)
    if DTYPE == tl.float32:
        return ((sign << 31) + 0x3E000000).to(DTYPE, bitcast=True)
    else:
        return ((sign << 15) + (0x3E00 if DTYPE == tl.bfloat16 else 0x3000)).to(tl.int16).to(DTYPE, bitcast=True)


@triton.jit
def rotate_blocks(values: tl.tensor) -> tl.tensor:
    """[blocks, size] times the Sylvester matrix over 8, summed in float32. At size 64 that is orthonormal."""
    return float_product(values, _sylvester_over_8(values.shape[1], values.dtype), None)


@triton.jit
def magnitude_bits(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Each row's largest magnitude, as an integer: unlike a float maximum, that one keeps a NaN."""
    per_block = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)
    return tl.max(tl.reshape(per_block, (ROWS, values.shape[0] // ROWS)), 1)


@triton.jit
def scale_of(bits: tl.tensor) -> tl.tensor:
    floored = tl.maximum(bits, 0x0D800000)  # 2**-100, so that the scale has a finite reciprocal
    scale = floored.to(tl.float32, bitcast=True) * (1.0 / 127.0)
    return tl.where(bits < 0x7F800000, scale, float("nan"))


@triton.jit
def round_to_codes(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    inverse = tl.broadcast_to(tl.div_rn(1.0, scale)[:, None], (scale.shape[0], values.shape[0] // scale.shape[0]))
    # Adding 1.5 * 2**23 rounds half to even and leaves the integer in the low bits.
    shifted = values * tl.reshape(inverse, (values.shape[0],))[:, None] + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def saturate_to_codes(steps: tl.tensor, lowest: tl.tensor = -127.0) -> tl.tensor:
    return (tl.minimum(tl.maximum(steps, lowest), 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def tile_indices(ROWS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """SPAN columns of each of ROWS rows, as a matrix with one block of 64 to a line."""
    block = tl.arange(0, ROWS * SPAN // 64)[:, None]
    return block // (SPAN // 64), block % (SPAN // 64) * 64 + tl.arange(0, 64)[None, :]


@triton.jit
def _load_divisor(divisor: tl.tensor, column: tl.tensor, K: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """For 16-bit values its reciprocal, as the square of a fast reciprocal root: a third of a division's cost."""
    values = tl.load(divisor + column, column < K, 1.0)
    if DTYPE == tl.float32:
        return values
    else:
        root = tl.rsqrt(values)
        return root * root


@triton.jit
def divisor_ahead(
    divisor: tl.tensor, K: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Where registers can hold all of it, so that a decoding step loads it while the kernel before ends."""
    if divisor is not None and K <= SPAN and SPAN <= AHEAD:
        return _load_divisor(divisor, tile_indices(ROWS, SPAN)[1], K, DTYPE)
    else:
        return tl.zeros((1,), tl.float32)


@triton.jit
def _blocks(
    values: tl.tensor,
    floats: tl.tensor,
    calibrated: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    K: tl.constexpr,
    ROTATE: tl.constexpr,
) -> tl.tensor:
    if floats is not None:
        tl.store(floats + (row * K + column), values, inside)
    if calibrated[0] is not None:
        held = calibrated[2] if len(calibrated[2].shape) == 2 else _load_divisor(calibrated[0], column, K, values.dtype)
        values = values / held if values.dtype == tl.float32 else (values.to(tl.float32) * held).to(values.dtype)
    if ROTATE:
        return rotate_blocks(values)
    else:
        return values.to(tl.float32)


@triton.jit
def quantize_tile(
    COMPUTE: tl.constexpr,
    operands: tl.tuple,
    calibrated: tl.tuple,
    outputs: tl.tuple,
    first: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    ROTATE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """`COMPUTE(operands, row, column, inside, K)` gives the float values, with zeros where `inside` is false.

    `row` counts from `first`. `calibrated` holds the divisor and the static scale, either of which may be None, and
    the `divisor_ahead`. `outputs` holds the codes, the scales and, if they are wanted too, the float rows.
    """
    WIDTH: tl.constexpr = (K + 63) // 64 * 64 if ROTATE else K
    codes = outputs[0] + first * WIDTH
    floats = None if outputs[2] is None else outputs[2] + first * K
    row, column = tile_indices(ROWS, SPAN)
    is_row = first + row < M

    if calibrated[1] is not None:
        signed_scale = tl.load(calibrated[1])
        static_scale, lowest = tl.abs(signed_scale), tl.where(signed_scale < 0, -128.0, -127.0)
        inverse, bits = tl.div_rn(1.0, static_scale), tl.zeros((ROWS * SPAN // 64, 64), tl.int32)
        for start in tl.static_range(0, WIDTH, SPAN):
            at = start + column
            inside = is_row & (at < K)
            values = _blocks(COMPUTE(operands, row, at, inside, K), floats, calibrated, row, at, inside, K, ROTATE)
            tl.store(codes + (row * WIDTH + at), saturate_to_codes(values * inverse, lowest), is_row & (at < WIDTH))
            bits = tl.maximum(bits, values.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        scale = tl.where(magnitude_bits(bits, ROWS) < 0x7F800000, static_scale, float("nan"))
    elif WIDTH <= SPAN:
        inside = is_row & (column < K)
        values = COMPUTE(operands, row, column, inside, K)
        values = _blocks(values, floats, calibrated, row, column, inside, K, ROTATE)
        scale = scale_of(magnitude_bits(values, ROWS))
        tl.store(codes + (row * WIDTH + column), round_to_codes(values, scale), is_row & (column < WIDTH))
    else:
        # The row does not fit in registers: compute it once for its scale and again for its codes.
        bits = tl.zeros((ROWS,), tl.int32)
        for start in range(0, WIDTH, SPAN):
            at = start + column
            inside = is_row & (at < K)
            values = _blocks(COMPUTE(operands, row, at, inside, K), floats, calibrated, row, at, inside, K, ROTATE)
            bits = tl.maximum(bits, magnitude_bits(values, ROWS))
        scale = scale_of(bits)
        for start in range(0, WIDTH, SPAN):
            at = start + column
            inside = is_row & (at < K)
            values = _blocks(COMPUTE(operands, row, at, inside, K), None, calibrated, row, at, inside, K, ROTATE)
            tl.store(codes + (row * WIDTH + at), round_to_codes(values, scale), is_row & (at < WIDTH))

    rows = first + tl.arange(0, ROWS)
    tl.store(outputs[1] + rows, scale, rows < M)


@triton.jit
def _as_stored(operands: tl.tuple, row: tl.tensor, column: tl.tensor, inside: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(operands[0] + (row * K + column), inside, 0.0)


@triton.jit
def _quantize_kernel(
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
) -> None:
    wait_for_weights(OVERLAP, early)
    ahead = divisor_ahead(divisor, K, ROWS, SPAN, x.dtype.element_ty)
    first = first_row(ROWS, OVERLAP)
    x += first * K
    quantize_tile(
        _as_stored, (x,), (divisor, static_scale, ahead), (codes, scales, floats), first, M, K, ROTATE, ROWS, SPAN
    )


class Calibrated(NamedTuple):
    """Which of calibration's tensors a quantizing kernel is compiled for."""

    divisor: bool = False
    static_scale: bool = False


UNCALIBRATED = Calibrated()


def calibrated_by(divisor: torch.Tensor | None, static_scale: torch.Tensor | None) -> Calibrated:
    if divisor is None and static_scale is None:
        return UNCALIBRATED
    return Calibrated(divisor is not None, static_scale is not None)


def padded_width(K: int, rotate: bool) -> int:
    return K + -K % 64 if rotate else K


def quantizing_program(
    kernel: Any,
    gpu: Gpu,
    inputs: dict[str, str | None],
    options: dict[str, Any],
    K: int,
    dtype: torch.dtype,
    rotate: bool,
    calibrated: Calibrated,
    aligned: bool = True,
    keep_floats: bool = False,
    computes: bool = False,
    in_pieces: bool = False,
) -> Program:
    """For a kernel whose parameters are `inputs`, those of `_quantize_kernel` after its `x`, and `options`.

    One that `computes` much on each value gets more warps for a wide row, and so holds a wider one. `in_pieces`
    takes each row in short spans.
    """
    span = max(triton.next_power_of_2(padded_width(K, rotate)), 64)
    # What the warps hold without spilling. Float32's three products and narrow loads need more registers.
    if dtype.itemsize == 4:
        fitting_span = 2048
    else:
        fitting_span = (32768 if computes else 16384) if aligned and K % 4 == 0 else 4096
    if calibrated.divisor:  # as many float32 values again
        fitting_span, computes = min(fitting_span, 16384), True
    if span > fitting_span:
        span = min(fitting_span, 8192)
    rows = max(min(4096, fitting_span) // span, 1)
    if in_pieces:
        span, rows = 1024, 1
    outputs = {
        "divisor": multiple_of_16(pointer_to(torch.float32)) if calibrated.divisor else None,
        "static_scale": pointer_to(torch.float32) if calibrated.static_scale else None,
        "codes": multiple_of_16(pointer_to(torch.int8)),
        "scales": pointer_to(torch.float32),
        "floats": multiple_of_16(pointer_to(dtype)) if keep_floats else None,
        "M": "i32",
        "early": "i32",
    }
    constants = {"K": K, "ROTATE": rotate, "ROWS": rows, "SPAN": span, "OVERLAP": gpu.overlaps_launches}
    if computes and span > 4096:
        # With more registers, a multiprocessor would hold one row and could not load the next meanwhile.
        return Program(kernel, gpu, inputs | outputs, constants | options, max(span // 2048, 8), max_registers=128)
    return Program(kernel, gpu, inputs | outputs, constants | options, warps=4)


def count_blocks(program: Program, M: int) -> int:
    return -(-M // program.constants["ROWS"])


def launch_quantizing(
    program: Program, x: torch.Tensor, divisor: torch.Tensor | None, static_scale: torch.Tensor | None, *inputs: float
) -> Quantized:
    """Launch a quantizing kernel on the rows of `x`: codes, scales and, if the program keeps them, the float rows."""
    leading, K = x.shape[:-1], program.constants["K"]
    codes = x.new_empty((*leading, padded_width(K, program.constants["ROTATE"])), dtype=torch.int8)
    scales = x.new_empty((*leading, 1), dtype=torch.float32)
    floats = x.new_empty((*leading, K)) if program.types["floats"] else None
    if M := scales.numel():
        outputs = address_of(divisor), address_of(static_scale), codes.data_ptr(), scales.data_ptr(), address_of(floats)
        program.launch(count_blocks(program, M), x.data_ptr(), *inputs, *outputs, M, weights_are_steady.get())
    return Quantized(codes, scales, floats)


@functools.cache
def quantize_program(
    gpu: Gpu, K: int, dtype: torch.dtype, rotate: bool, aligned: bool, calibrated: Calibrated = UNCALIBRATED
) -> Program:
    x = multiple_of_16(pointer_to(dtype), aligned)
    return quantizing_program(_quantize_kernel, gpu, {"x": x}, {}, K, dtype, rotate, calibrated, aligned)


def quantize_rows(
    x: torch.Tensor, rotate: bool, divisor: torch.Tensor | None = None, static_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float [..., K] to int8 codes [..., K] and float32 scales [..., 1]. `rotate` pads K to a multiple of 64."""
    x = x.contiguous()
    if rotate and static_scale is None and (rows := quantized_in_cuda(x, None, None, False, divisor)):
        return rows[:2]
    gpu, calibrated = describe_gpu(x.get_device()), calibrated_by(divisor, static_scale)
    program = quantize_program(gpu, x.shape[-1], x.dtype, rotate, x.data_ptr() % 16 == 0, calibrated)
    return launch_quantizing(program, x, divisor, static_scale)[:2]
