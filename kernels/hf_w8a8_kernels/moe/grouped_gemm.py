"""The INT8 GEMM of a mixture of experts: each slot of pairs (see `routing`) meets the weight of its own expert.

Rows are gathered on the way in and scattered on the way out, so nothing is ever copied into the experts' order.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import tile_origin
from hf_w8a8_kernels.launch.program import Gpu, Program, address_of, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.moe.routing import Groups
from hf_w8a8_kernels.operands import Weights
from hf_w8a8_kernels.tiles import GroupedTile, choose_grouped_tile


@triton.jit
def _grouped_gemm_kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    weight: tl.tensor,
    weight_scale: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    table: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    PAIRS_TO_A_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first_row, first_column = tile_origin(tl.program_id(0), slots * BLOCK_M, N, BLOCK_M, BLOCK_N)
    slot, lines = first_row // BLOCK_M, tl.arange(0, BLOCK_M)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    if table is None:
        expert = tl.load(index + slot)
        if (expert < 0) | (expert >= experts):
            return
        pairs, is_pair = slot + lines * 0, lines == 0
    else:
        expert = tl.load(table + 3 * slot).to(tl.int64)
        first, last = tl.load(table + 3 * slot + 1), tl.load(table + 3 * slot + 2)
        if first > last:
            return
        pairs, is_pair = tl.load(table + 3 * slots + tl.minimum(first + lines, last)), first + lines <= last

    rows, columns, depth = pairs // PAIRS_TO_A_ROW, first_column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    channels = expert * N + (columns if N % BLOCK_N == 0 else tl.minimum(columns, N - 1))
    row_scale, column_scale = tl.load(scales + rows), tl.load(weight_scale + channels)
    left = codes + rows.to(tl.int64)[:, None] * K + depth[None, :]
    right = weight + channels[None, :] * K + depth[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for k in range(0, K, BLOCK_K):
        if K % BLOCK_K == 0:
            a = tl.load(left + k, is_pair[:, None], 0)
            b = tl.load(right + k)
        else:
            a = tl.load(left + k, is_pair[:, None] & (depth[None, :] < K - k), 0)
            b = tl.load(right + k, depth[:, None] < K - k, 0)
        total = tl.dot(a, b, total, out_dtype=tl.int32)

    result = total.to(tl.float32) * column_scale[None, :] * row_scale[:, None]
    if bias is not None:
        result += tl.load(bias + channels).to(tl.float32)[None, :]
    inside = is_pair[:, None] & (columns[None, :] < N)
    tl.store(out + pairs.to(tl.int64)[:, None] * N + columns[None, :], result, inside)


@functools.cache
def grouped_program(
    gpu: Gpu,
    tile: GroupedTile,
    N: int,
    K: int,
    pairs_to_a_row: int,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    has_table: bool,
    aligned: bool,
) -> Program:
    types = {
        "codes": multiple_of_16(pointer_to(torch.int8)),
        "scales": pointer_to(torch.float32),
        "weight": multiple_of_16(pointer_to(torch.int8), aligned),
        "weight_scale": pointer_to(torch.float32),
        "bias": pointer_to(bias_dtype) if bias_dtype else None,
        "out": multiple_of_16(pointer_to(dtype)),
        "index": None if has_table else pointer_to(torch.int64),
        "table": pointer_to(torch.int32) if has_table else None,
        "slots": "i32",
        "experts": "i32",
    }
    constants = {"N": N, "K": K, "PAIRS_TO_A_ROW": pairs_to_a_row, "BLOCK_M": tile.m, "BLOCK_N": tile.n}
    constants |= {"BLOCK_K": tile.k, "OVERLAP": gpu.overlaps_launches}
    return Program(_grouped_gemm_kernel, gpu, types, constants, tile.warps, tile.stages)


def project_pairs(
    codes: torch.Tensor, scales: torch.Tensor, groups: Groups, stack: Weights, dtype: torch.dtype
) -> torch.Tensor:
    """Codes [tokens, K] or [tokens, top_k, K] to [tokens, top_k, N]. The rows of pairs without an expert mean nothing.

    The stack is int8 [experts, N, K], float32 [experts, N, 1] and a bias [experts, N]. All tensors are contiguous.
    """
    weight, weight_scale, bias = stack
    (experts, N, K), (tokens, top_k) = weight.shape, groups.experts.shape
    gpu, aligned = describe_gpu(codes.get_device()), weight.data_ptr() % 16 == 0
    tile = choose_grouped_tile(gpu, groups.height, K, aligned)
    kinds = dtype, None if bias is None else bias.dtype, groups.table is not None, aligned
    program = grouped_program(gpu, tile, N, K, top_k if codes.ndim == 2 else 1, *kinds)
    out = codes.new_empty((tokens, top_k, N), dtype=dtype)
    tensors = codes, scales, weight, weight_scale, bias, out, groups.experts, groups.table
    program.launch(groups.slots * -(-N // tile.n), *map(address_of, tensors), groups.slots, experts)
    return out
