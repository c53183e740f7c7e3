"""Small steps that kernels of several kinds share."""

import math

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_weights(OVERLAP: tl.constexpr, are_steady: tl.tensor) -> None:
    """Weights may be read after it. Under `steady_weights` that is at once, and the next kernel may start too."""
    if OVERLAP:
        if are_steady != 0:
            gdc_launch_dependents()
        else:
            gdc_wait()


@triton.jit
def first_row(ROWS: tl.constexpr, OVERLAP: tl.constexpr) -> tl.tensor:
    """Of this block's ROWS rows, once the kernel before this one has written them."""
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    return tl.program_id(0).to(tl.int64) * ROWS


@triton.jit
def prefetch(lines: tl.tensor) -> None:
    """Draws the 128 bytes at each address into L2. That is safe before `gdc_wait`, since L2 also sees later writes."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def tile_origin(tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Tiles run down bands of 2048 rows, so that those in flight share operands in L2."""
    BAND: tl.constexpr = 2048 // BLOCK_M
    per_band = BAND * ((N + BLOCK_N - 1) // BLOCK_N)
    first = tile // per_band * BAND
    height = min((M + BLOCK_M - 1) // BLOCK_M - first, BAND)
    return (first + tile % per_band % height) * BLOCK_M, tile % per_band // height * BLOCK_N


@triton.jit
def float_product(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """On tensor cores, and for float32 still to its full precision."""
    if left.dtype == tl.float32:
        return tl.dot(left, right, total, input_precision="tf32x3")
    else:
        return tl.dot(left, right, total)


def with_aligned_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The tensor or a copy, with its address and all strides but the last."""
    *strides, last = tensor.stride()
    numbers = [
        tensor.data_ptr(),
        *[stride * (length > 1) for stride, length in zip(strides, tensor.shape, strict=False)],
    ]
    if last == 1 and math.gcd(*numbers) % 16 == 0:
        return tensor, numbers
    return with_aligned_rows(tensor.clone(memory_format=torch.contiguous_format))
