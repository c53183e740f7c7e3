"""Codes back to the float weight that they stand for, in one pass. A backward product needs it."""

import functools

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.quantize.rows import rotate_blocks

_BLOCKS = 64  # of the rotation, in a tile


@triton.jit
def _dequantize_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    N: tl.tensor,
    K: tl.constexpr,
    ROTATE: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    IN_ROW: tl.constexpr = (K + 63) // 64
    WIDTH: tl.constexpr = 64 * IN_ROW if ROTATE else K
    first = first_row(BLOCKS, OVERLAP)
    block = (first % IN_ROW).to(tl.int32) + tl.arange(0, BLOCKS)[:, None]
    row, column = first // IN_ROW + block // IN_ROW, block % IN_ROW * 64 + tl.arange(0, 64)[None, :]
    values = tl.load(codes + (row * WIDTH + column), (row < N) & (column < WIDTH), 0).to(tl.float16)
    values = (rotate_blocks(values) if ROTATE else values.to(tl.float32)) * tl.load(scales + row, row < N, 0.0)
    if divisor is not None:
        values /= tl.load(divisor + column, column < K, 1.0)
    tl.store(out + (row * K + column), values.to(out.dtype.element_ty), (row < N) & (column < K))


@functools.cache
def dequantize_program(gpu: Gpu, K: int, dtype: torch.dtype, rotate: bool, has_divisor: bool, aligned: bool) -> Program:
    floats = pointer_to(torch.float32)
    types = {"codes": multiple_of_16(pointer_to(torch.int8), aligned), "scales": floats}
    others = {"divisor": multiple_of_16(floats, aligned) if has_divisor else None}
    others |= {"out": multiple_of_16(pointer_to(dtype)), "N": "i32"}
    constants = {"K": K, "ROTATE": rotate, "BLOCKS": _BLOCKS, "OVERLAP": gpu.overlaps_launches}
    return Program(_dequantize_kernel, gpu, types | others, constants, warps=4)


def dequantize_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    rotate: bool,
    dtype: torch.dtype,
    divisor: torch.Tensor | None = None,
) -> torch.Tensor:
    """Contiguous int8 codes and float32 scales [N, 1], to [N, width]. The rotation and the `divisor` are taken in."""
    out = codes.new_empty((len(codes), width), dtype=dtype)
    if out.numel():
        addresses = codes.data_ptr(), scales.data_ptr(), address_of(divisor), out.data_ptr()
        form = width, dtype, rotate, divisor is not None, (addresses[0] | addresses[2]) % 16 == 0
        program = dequantize_program(describe_gpu(codes.get_device()), *form)
        program.launch(triton.cdiv(len(codes) * triton.cdiv(width, 64), _BLOCKS), *addresses, len(codes))
    return out
