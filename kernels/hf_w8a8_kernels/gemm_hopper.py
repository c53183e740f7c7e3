"""The warp-specialized INT8 GEMM for Hopper, for more than 64 rows.

One block stays on each multiprocessor and works through its share of the tiles. A producer warp fills
a ring of shared-memory stages by TMA. One or two consumer warp groups multiply 64 rows each and write
them out, while the producer is already fetching their next tile.
"""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from hf_w8a8_kernels.gemm_portable import gemm_types, tile_origin
from hf_w8a8_kernels.program import Gpu, Program
from hf_w8a8_kernels.tiles import Tile

_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6 has the long name
_OPERAND_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)


@gluon.jit
def _first_loaded_row(row, M):
    """TMA is slow past the edge of a tensor, so the last rows are loaded together with some before them."""
    return gl.minimum(row, M - 64)


@gluon.jit
def _produce(ring, codes, weight, M, N, K: gl.constexpr, CONSUMERS: gl.constexpr):
    left, right, filled, drained = ring
    STAGES: gl.constexpr = right.shape[0]
    BLOCK_M: gl.constexpr = 64 * CONSUMERS
    BLOCK_N: gl.constexpr = right.shape[1]
    BLOCK_K: gl.constexpr = right.shape[2]

    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        first_row, first_column = tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        for k in range(0, K, BLOCK_K):
            stage = step % STAGES
            mbarrier.wait(drained.index(stage), (step // STAGES & 1) ^ 1)
            mbarrier.expect(filled.index(stage), (BLOCK_M + BLOCK_N) * BLOCK_K)
            _start_load(weight, [first_column, k], filled.index(stage), right.index(stage))
            for consumer in gl.static_range(CONSUMERS):
                row = _first_loaded_row(first_row + 64 * consumer, M)
                _start_load(codes, [row, k], filled.index(stage), left.index(stage * CONSUMERS + consumer))
            step += 1


@gluon.jit
def _split_into_64_columns(x):
    if x.shape[1] == 64:
        return (x,)
    else:
        low, high = gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        return _split_into_64_columns(low) + _split_into_64_columns(high)


@gluon.jit
def _consume(ring, epilogue, M, N, K: gl.constexpr, HAS_BIAS: gl.constexpr, CONSUMERS: gl.constexpr, ME: gl.constexpr):
    left, right, filled, drained = ring
    scales, weight_scale, bias, out = epilogue
    STAGES: gl.constexpr = right.shape[0]
    BLOCK_M: gl.constexpr = 64 * CONSUMERS
    BLOCK_N: gl.constexpr = right.shape[1]
    BLOCK_K: gl.constexpr = right.shape[2]
    # Triton does not lower INT8 wgmma 256 wide, so the widest tile takes two instructions.
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(BLOCK_N, 128), 32])
    PART: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32])
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    VECTOR: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])

    # Beside the accumulators there are no registers for a whole tile's column scales and biases.
    shared_scale = gl.allocate_shared_memory(gl.float32, [BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    shared_bias = gl.allocate_shared_memory(gl.float32, [BLOCK_N], gl.SwizzledSharedLayout(1, 1, 1, [0]))

    step = 0
    for tile in range(gl.program_id(0), gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N), gl.num_programs(0)):
        first_row, first_column = tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        first_row += 64 * ME
        loaded_row = _first_loaded_row(first_row, M)

        # Asked for now, used after the main loop, which hides their latency.
        row_scale = gl.load(scales + loaded_row + gl.arange(0, 64, gl.SliceLayout(1, PART)))
        tile_columns = first_column + gl.arange(0, BLOCK_N, VECTOR)
        column_scale = gl.load(weight_scale + tile_columns, tile_columns < N)
        if HAS_BIAS:
            column_bias = gl.load(bias + tile_columns, tile_columns < N)

        total = gl.zeros((64, BLOCK_N), gl.int32, TOTAL)
        for k in range(0, K, BLOCK_K):
            stage = step % STAGES
            mbarrier.wait(filled.index(stage), step // STAGES & 1)
            operands = left.index(stage * CONSUMERS + ME), right.index(stage).permute((1, 0))
            total = warpgroup_mma(operands[0], operands[1], total, is_async=True)
            # One product stays in flight; the one before it has finished with its stage.
            total = warpgroup_mma_wait(1, (total,))
            mbarrier.arrive(drained.index((step + STAGES - 1) % STAGES), pred=k > 0)
            step += 1
        shared_scale.store(column_scale)
        if HAS_BIAS:
            shared_bias.store(column_bias.to(gl.float32))
        total = warpgroup_mma_wait(0, (total,))
        mbarrier.arrive(drained.index((step + STAGES - 1) % STAGES))

        parts = _split_into_64_columns(total)
        rows = loaded_row + gl.arange(0, 64, gl.SliceLayout(1, STORED))[:, None]
        for part in gl.static_range(BLOCK_N // 64):
            result = gl.convert_layout(parts[part], PART, assert_trivial=True).to(gl.float32)
            result = result * shared_scale.slice(64 * part, 64).load(gl.SliceLayout(0, PART))[None, :]
            result = result * row_scale[:, None]
            if HAS_BIAS:
                result += shared_bias.slice(64 * part, 64).load(gl.SliceLayout(0, PART))[None, :]
            stored = gl.convert_layout(result.to(out.dtype.element_ty), STORED)
            columns = first_column + 64 * part + gl.arange(0, 64, gl.SliceLayout(0, STORED))[None, :]
            gl.store(out + rows.to(gl.int64) * N + columns, stored, (rows >= first_row) & (columns < N))


@gluon.jit
def _hopper_gemm_kernel(
    codes,
    scales,
    weight,
    weight_scale,
    bias,
    out,
    M,
    N,
    K: gl.constexpr,
    HAS_BIAS: gl.constexpr,
    CONSUMERS: gl.constexpr,
    STAGES: gl.constexpr,
):
    BLOCK_N: gl.constexpr = weight.block_type.shape[0]
    BLOCK_K: gl.constexpr = weight.block_type.shape[1]
    left = gl.allocate_shared_memory(gl.int8, [STAGES * CONSUMERS, 64, BLOCK_K], codes.layout)
    right = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, BLOCK_K], weight.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(drained.index(stage), count=CONSUMERS)
    ring = (left, right, filled, drained)
    epilogue = (scales, weight_scale, bias, out)

    gdc_wait()
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_consume, (ring, epilogue, M, N, K, HAS_BIAS, CONSUMERS, 0)),
                (_produce, (ring, codes, weight, M, N, K, CONSUMERS)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, epilogue, M, N, K, HAS_BIAS, CONSUMERS, 0)),
                (_consume, (ring, epilogue, M, N, K, HAS_BIAS, CONSUMERS, 1)),
                (_produce, (ring, codes, weight, M, N, K, CONSUMERS)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )


@functools.cache
def hopper_program(
    gpu: Gpu, tile: Tile, K: int, dtype: torch.dtype, bias_dtype: torch.dtype | None, even_n: bool
) -> Program:
    """`even_n` says that N is a multiple of 16."""
    types = gemm_types(dtype, bias_dtype, aligned=True, even_n=even_n) | {
        "codes": f"tensordesc<i8[64,{tile.k}],{_OPERAND_LAYOUT!r}>",
        "weight": f"tensordesc<i8[{tile.n},{tile.k}],{_OPERAND_LAYOUT!r}>",
    }
    constants = {"K": K, "HAS_BIAS": bias_dtype is not None, "CONSUMERS": tile.m // 64, "STAGES": tile.stages}
    return Program(_hopper_gemm_kernel, gpu, types, constants, warps=4, source_type=GluonASTSource)


def describe_operand(operand: torch.Tensor, rows: int, block: list[int]) -> TensorDescriptor:
    K = operand.shape[-1]
    return TensorDescriptor(operand, [rows, K], [K, 1], block, _OPERAND_LAYOUT)
