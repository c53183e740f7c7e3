"""The INT8 GEMM's entry point: picks a kernel for the shape and launches it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from hf_w8a8_kernels.gemm_portable import portable_program
from hf_w8a8_kernels.program import Gpu, Program, describe_gpu
from hf_w8a8_kernels.tiles import Kind, Tile, choose_tile, count_tiles

# Rows and columns are 32-bit in the kernels (addresses are 64-bit), with room for a last, partial tile.
MAX_ROWS = 2**30


class Plan(NamedTuple):
    """`run` takes the addresses of codes, scales, weight, weight_scale, bias (0 for none) and the output."""

    program: Program
    run: Callable[[int, int, int, int, int, int], None]


def plan_with_tile(
    gpu: Gpu, tile: Tile, M: int, N: int, K: int, dtype: torch.dtype, bias_dtype: torch.dtype | None, aligned: bool
) -> Plan:
    tiles = count_tiles(tile, M, N)
    if tile.kind is Kind.PORTABLE:
        portable = portable_program(gpu, tile, K, dtype, bias_dtype, aligned, N % 16 == 0)
        return Plan(portable, lambda *addresses: portable.launch(tiles, *addresses, M, N))

    # Imported late: it needs a Triton whose Gluon it knows.
    from hf_w8a8_kernels.gemm_hopper import describe_operand, hopper_program

    hopper = hopper_program(gpu, tile, K, dtype, bias_dtype, N % 16 == 0)
    blocks, block_k = min(tiles, gpu.multiprocessors), tile.k

    def run(codes: int, scales: int, weight: int, weight_scale: int, bias: int, out: int) -> None:
        left, right = describe_operand(codes, M, K, block_k), describe_operand(weight, N, K, block_k)
        hopper.launch(blocks, left, scales, right, weight_scale, bias, out, M, N)

    return Plan(hopper, run)


@functools.lru_cache(maxsize=4096)
def plan_gemm(
    gpu: Gpu, M: int, N: int, K: int, dtype: torch.dtype, bias_dtype: torch.dtype | None, aligned: bool
) -> Plan:
    if max(M, N) > MAX_ROWS:
        raise ValueError(f"The INT8 GEMM takes at most {MAX_ROWS} rows and columns, not {M} x {N}.")
    return plan_with_tile(gpu, choose_tile(gpu, M, N, K, aligned), M, N, K, dtype, bias_dtype, aligned)


def matmul(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`(codes @ weight.T) * weight_scale.T * scales + bias`, as `dtype` [..., N].

    int8 codes [..., K] and weight [N, K]; float32 scales [..., 1] and weight_scale [N, 1]; float bias [N].
    The caller sees to it that all of them are contiguous and on one GPU.
    """
    N, K = weight.shape
    M = scales.numel()
    out = codes.new_empty((*codes.shape[:-1], N), dtype=dtype)
    if M and N:
        aligned = (codes.data_ptr() | weight.data_ptr()) % 16 == 0
        bias_dtype = None if bias is None else bias.dtype
        plan = plan_gemm(describe_gpu(codes.get_device()), M, N, K, dtype, bias_dtype, aligned)
        tensors = codes, scales, weight, weight_scale, bias, out
        plan.run(*(0 if tensor is None else tensor.data_ptr() for tensor in tensors))
    return out
