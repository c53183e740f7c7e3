"""Float rows to INT8 codes with one scale a row, after an optional Hadamard rotation in blocks of 64."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to


@triton.jit
def rotate_blocks(values: tl.tensor) -> tl.tensor:
    """[blocks, 64] times the orthonormal Sylvester matrix, summed in float32."""
    index = tl.arange(0, 64)
    parity = index[:, None] & index[None, :]
    parity ^= parity >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    hadamard = tl.where((parity & 1) == 0, 0.125, -0.125).to(values.dtype)
    if values.dtype == tl.float32:
        return tl.dot(values, hadamard, input_precision="tf32x3")
    else:
        return tl.dot(values, hadamard)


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
def _load_blocks(
    x: tl.tensor, row: tl.tensor, column: tl.tensor, is_row: tl.tensor, K: tl.constexpr, ROTATE: tl.constexpr
) -> tl.tensor:
    values = tl.load(x + (row * K + column), is_row & (column < K), 0.0)
    if ROTATE:
        return rotate_blocks(values)
    else:
        return values.to(tl.float32)


@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    M: tl.tensor,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    ROTATE: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    first = tl.program_id(0).to(tl.int64) * ROWS
    x += first * K
    codes += first * WIDTH

    # SPAN columns of each of ROWS rows, as a matrix with one block of 64 to a line.
    block = tl.arange(0, ROWS * SPAN // 64)[:, None]
    row = block // (SPAN // 64)
    column = block % (SPAN // 64) * 64 + tl.arange(0, 64)[None, :]
    is_row = first + row < M

    if WIDTH <= SPAN:
        values = _load_blocks(x, row, column, is_row, K, ROTATE)
        scale = scale_of(magnitude_bits(values, ROWS))
        tl.store(codes + (row * WIDTH + column), round_to_codes(values, scale), is_row & (column < WIDTH))
    else:
        # The row does not fit in registers: read it once for its scale and again for its codes.
        bits = tl.zeros((ROWS,), tl.int32)
        for start in range(0, WIDTH, SPAN):
            bits = tl.maximum(bits, magnitude_bits(_load_blocks(x, row, start + column, is_row, K, ROTATE), ROWS))
        scale = scale_of(bits)
        for start in range(0, WIDTH, SPAN):
            rounded = round_to_codes(_load_blocks(x, row, start + column, is_row, K, ROTATE), scale)
            tl.store(codes + (row * WIDTH + start + column), rounded, is_row & (start + column < WIDTH))

    rows = first + tl.arange(0, ROWS)
    tl.store(scales + rows, scale, rows < M)


@functools.cache
def quantize_program(gpu: Gpu, K: int, dtype: torch.dtype, rotate: bool, aligned: bool) -> Program:
    width = triton.cdiv(K, 64) * 64 if rotate else K
    span = max(triton.next_power_of_2(width), 64)
    # What four warps hold without spilling. Float32's three products and narrow loads need more registers.
    if dtype.itemsize == 4:
        fitting_span = 2048
    else:
        fitting_span = 16384 if aligned and K % 4 == 0 else 4096
    if span > fitting_span:
        span = min(fitting_span, 8192)
    types = {
        "x": multiple_of_16(pointer_to(dtype), aligned),
        "codes": multiple_of_16(pointer_to(torch.int8)),
        "scales": pointer_to(torch.float32),
        "M": "i32",
    }
    constants = {
        "K": K,
        "WIDTH": width,
        "ROTATE": rotate,
        "ROWS": max(min(4096, fitting_span) // span, 1),
        "SPAN": span,
        "OVERLAP": gpu.overlaps_launches,
    }
    return Program(_quantize_kernel, gpu, types, constants, warps=4)


def quantize_rows(x: torch.Tensor, rotate: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Float [..., K] to int8 codes [..., K] and float32 scales [..., 1]. `rotate` pads K to a multiple of 64."""
    x = x.contiguous()
    *leading, K = x.shape
    address = x.data_ptr()
    program = quantize_program(describe_gpu(x.get_device()), K, x.dtype, rotate, address % 16 == 0)
    codes = x.new_empty((*leading, program.constants["WIDTH"]), dtype=torch.int8)
    scales = x.new_empty((*leading, 1), dtype=torch.float32)
    if M := scales.numel():
        program.launch(-(-M // program.constants["ROWS"]), address, codes.data_ptr(), scales.data_ptr(), M)
    return codes, scales
