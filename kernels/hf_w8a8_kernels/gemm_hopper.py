"""The warp-specialized INT8 GEMM for Hopper, for more than 64 rows.

One block stays on each multiprocessor and works through its share of the tiles. A producer warp fills
a ring of shared-memory stages by TMA. One to three consumer warp groups multiply 64 rows each and write
them out, while the producer is already fetching their next tile.

With a gate, the columns of the gate and of the half that it multiplies take turns in runs of 64, so
that a tile holds both and writes only their product. Each HALF is padded with zeros to whole runs.
The ACTIVATION is the gate's, or a ReLU before an INT8 output.
"""

import functools
from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.language.extra.cuda import gdc_wait

from hf_w8a8_kernels.activation import activate
from hf_w8a8_kernels.gemm_portable import (
    Operands,
    gemm_types,
    inverse_out_scales,
    of_columns,
    output_codes,
    tile_origin,
)
from hf_w8a8_kernels.program import Gpu, Program
from hf_w8a8_kernels.tiles import Tile

_start_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # Triton 3.6 has the long name
_OPERAND_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2)
_PRODUCER = gl.constexpr(-1)  # consumers are numbered from 0


@gluon.jit
def _first_loaded_row(row: gl.tensor, M: gl.tensor) -> gl.tensor:
    """TMA is slow past the edge of a tensor, so the last rows are loaded together with some before them."""
    return gl.minimum(row, M - 64)


@gluon.jit
def _source_of(column: gl.tensor, N: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """Which of the weights' rows a tile's column stands for, and whether it is more than padding."""
    if HALF > 0:
        inside_half = (column >> 7 << 6) + (column & 63)
        return inside_half + (column >> 6 & 1) * HALF, inside_half < HALF
    else:
        return column, column < N


@gluon.jit
def _work_through(
    ring: gl.tuple,
    operands: gl.tuple,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALF: gl.constexpr,
    ME: gl.constexpr,
) -> None:
    """The order of this block's work, which the producer and the consumers all follow."""
    left, right, _, _ = ring
    BLOCK_M: gl.constexpr = 64 * left.shape[0] // right.shape[0]
    BLOCK_N: gl.constexpr = right.shape[1]
    block, blocks = gl.program_id(0), gl.num_programs(0)
    tiles = gl.cdiv(M, BLOCK_M) * gl.cdiv(N, BLOCK_N)
    whole = tiles
    if BLOCK_N == 256:
        # A last round that would leave half the multiprocessors idle is cut into narrower strips.
        whole -= tiles % blocks * (tiles % blocks * 2 <= blocks).to(gl.int32)

    step = gl.to_tensor(0)
    for tile in range(block, whole, blocks):
        row, column = tile_origin(tile, M, N, BLOCK_M, BLOCK_N)
        step = _do_tile(ring, operands, step, row, column, M, N, K, ACTIVATION, HALF, BLOCK_N, ME)
    if BLOCK_N == 256:
        STRIPS: gl.constexpr = 2 if HALF > 0 else 4
        for strip in range(block, STRIPS * (tiles - whole), blocks):
            row, column = tile_origin(whole + strip // STRIPS, M, N, BLOCK_M, BLOCK_N)
            column += strip % STRIPS * (256 // STRIPS)
            step = _do_tile(ring, operands, step, row, column, M, N, K, ACTIVATION, HALF, 256 // STRIPS, ME)


@gluon.jit
def _do_tile(
    ring: gl.tuple,
    operands: gl.tuple,
    step: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALF: gl.constexpr,
    WIDTH: gl.constexpr,
    ME: gl.constexpr,
) -> gl.tensor:
    """`step` counts the stages that have gone round the ring."""
    if ME == _PRODUCER:
        return _load_tile(ring, operands, step, row, column, M, N, K, HALF, WIDTH)
    else:
        return _multiply_tile(ring, operands, step, row, column, M, N, K, ACTIVATION, HALF, WIDTH, ME)


@gluon.jit
def _load_weights(
    weights: gl.tuple, starts: gl.tuple, column: gl.tensor, k: gl.tensor, arrived: gl.tensor, target: gl.tensor
) -> None:
    """64 rows of the part that holds the output's `column`."""
    if len(starts) == 0:
        _start_load(weights[0], [column, k], arrived, target)
    elif column >= starts[len(starts) - 1]:
        _start_load(weights[len(starts)], [column - starts[len(starts) - 1], k], arrived, target)
    else:
        _load_weights(weights, starts[: len(starts) - 1], column, k, arrived, target)


@gluon.jit
def _load_tile(
    ring: gl.tuple,
    operands: gl.tuple,
    step: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    HALF: gl.constexpr,
    WIDTH: gl.constexpr,
) -> gl.tensor:
    left, right, filled, drained = ring
    codes, weights, starts = operands
    STAGES: gl.constexpr = right.shape[0]
    CONSUMERS: gl.constexpr = left.shape[0] // STAGES
    BLOCK_K: gl.constexpr = right.shape[2]
    for k in range(0, K, BLOCK_K):
        stage = step % STAGES
        arrived = filled.index(stage)
        mbarrier.wait(drained.index(stage), (step // STAGES & 1) ^ 1)
        mbarrier.expect(arrived, (64 * CONSUMERS + WIDTH) * BLOCK_K)
        for box in gl.static_range(WIDTH // 64):
            column = _source_of(first_column + 64 * box, N, HALF)[0]
            _load_weights(weights, starts, column, k, arrived, right.index(stage).slice(64 * box, 64))
        for consumer in gl.static_range(CONSUMERS):
            row = _first_loaded_row(first_row + 64 * consumer, M)
            _start_load(codes, [row, k], arrived, left.index(stage * CONSUMERS + consumer))
        step += 1
    return step


@gluon.jit
def _halves(x: gl.tensor) -> gl.tuple:
    return gl.split(gl.permute(gl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))


@gluon.jit
def _split_into_64_columns(x: gl.tensor) -> gl.tuple:
    if x.shape[1] == 64:
        return (x,)
    elif x.shape[1] == 128:
        return _halves(x)
    else:
        low, high = _halves(x)
        return _halves(low) + _halves(high)


@gluon.jit
def _multiply_tile(
    ring: gl.tuple,
    operands: gl.tuple,
    step: gl.tensor,
    first_row: gl.tensor,
    first_column: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALF: gl.constexpr,
    WIDTH: gl.constexpr,
    ME: gl.constexpr,
) -> gl.tensor:
    """Consumer number ME's 64 rows of a tile. `biases`, `gains`, `addends` and `out_scales` may be empty."""
    left, right, filled, drained = ring
    out, scales, scale_stride, weight_scales, biases, gains, addends, out_scales, starts = operands
    WRITES_CODES: gl.constexpr = len(out_scales) > 0
    HAS_BIAS: gl.constexpr = len(biases) > 0
    STAGES: gl.constexpr = right.shape[0]
    CONSUMERS: gl.constexpr = left.shape[0] // STAGES
    BLOCK_K: gl.constexpr = right.shape[2]
    # Triton does not lower INT8 wgmma 256 wide, so the widest tile takes two instructions.
    TOTAL: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(WIDTH, 128), 32])
    PART: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32])
    RUN: gl.constexpr = 16 if WRITES_CODES else 8
    STORED: gl.constexpr = gl.BlockedLayout([1, RUN], [RUN // 2, 64 // RUN], [4, 1], [1, 0])
    VECTOR: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    UNSWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])

    first_row += 64 * ME
    loaded_row = _first_loaded_row(first_row, M)
    # Asked for now and used after the main loop, which hides their latency.
    row_scale = gl.load(scales + (loaded_row + gl.arange(0, 64, gl.SliceLayout(1, PART))) * scale_stride)
    sources, is_column = _source_of(first_column + gl.arange(0, WIDTH, VECTOR), N, HALF)
    column_scale = gl.load(of_columns(weight_scales, starts, sources, 1), is_column, 0.0)
    if HAS_BIAS:
        column_bias = gl.load(of_columns(biases, starts, sources, 1), is_column, 0.0)
    if len(gains) > 0:
        gain = gl.load(gains[0] + sources, is_column)
    if WRITES_CODES:
        gain = inverse_out_scales(out_scales, starts, sources)
    rows = loaded_row + gl.arange(0, 64, gl.SliceLayout(1, STORED))[:, None]
    PAIRED: gl.constexpr = 2 if HALF > 0 else 1
    out_width = gl.multiple_of(N // 2, 64) if HALF > 0 else N
    columns = gl.multiple_of(first_column // PAIRED, 64) + gl.arange(0, 64, gl.SliceLayout(0, STORED))[None, :]
    added: gl.tuple = ()
    for part in gl.static_range(WIDTH // 64 * len(addends)):
        added += (gl.load(addends[0] + rows.to(gl.int64) * N + (columns + 64 * part), columns + 64 * part < N),)

    total = gl.zeros((64, WIDTH), gl.int32, TOTAL)
    for k in range(0, K, BLOCK_K):
        stage = step % STAGES
        mbarrier.wait(filled.index(stage), step // STAGES & 1)
        weights = right.index(stage).slice(0, WIDTH).permute((1, 0))
        total = warpgroup_mma(left.index(stage * CONSUMERS + ME), weights, total, is_async=True)
        # One product stays in flight; the one before it has finished with its stage.
        total = warpgroup_mma_wait(1, (total,))
        mbarrier.arrive(drained.index((step + STAGES - 1) % STAGES), pred=k > 0)
        step += 1
    if len(gains) > 0 or WRITES_CODES:
        column_scale *= gain.to(gl.float32)
        if HAS_BIAS:
            column_bias = column_bias.to(gl.float32) * gain.to(gl.float32)
    # Beside the sums there are no registers for a whole tile's column scales and biases.
    shared_scale = gl.allocate_shared_memory(gl.float32, [WIDTH], UNSWIZZLED, column_scale)
    if HAS_BIAS:
        shared_bias = gl.allocate_shared_memory(gl.float32, [WIDTH], UNSWIZZLED, column_bias.to(gl.float32))
    total = warpgroup_mma_wait(0, (total,))
    mbarrier.arrive(drained.index((step + STAGES - 1) % STAGES))

    parts = _split_into_64_columns(total)
    for part in gl.static_range(WIDTH // 64):
        result = gl.convert_layout(parts[part], PART, assert_trivial=True).to(gl.float32)
        result = result * shared_scale.slice(64 * part, 64).load(gl.SliceLayout(0, PART))[None, :]
        result = result * row_scale[:, None]
        if HAS_BIAS:
            result += shared_bias.slice(64 * part, 64).load(gl.SliceLayout(0, PART))[None, :]
        if PAIRED == 2 and part % 2 == 0:
            gate = activate(result, ACTIVATION, ROUGH=out.dtype.element_ty == gl.bfloat16)
        else:
            if PAIRED == 2:
                result *= gate
            if WRITES_CODES:
                result = output_codes(result, ACTIVATION == "relu")
            stored = gl.convert_layout(result.to(out.dtype.element_ty), STORED)
            if len(addends) > 0:
                stored = (stored.to(gl.float32) + added[part].to(gl.float32)).to(stored.dtype)
            at = columns + part // PAIRED * 64
            gl.store(out + rows.to(gl.int64) * out_width + at, stored, (rows >= first_row) & (at < out_width))
    return step


@gluon.jit
def _hopper_gemm_kernel(
    codes: tma.tensor_descriptor,
    scales: gl.tensor,
    gain: gl.tensor,
    addend: gl.tensor,
    out: gl.tensor,
    weight_0: tma.tensor_descriptor,
    weight_scale_0: gl.tensor,
    bias_0: gl.tensor,
    weight_1: tma.tensor_descriptor,
    weight_scale_1: gl.tensor,
    bias_1: gl.tensor,
    weight_2: tma.tensor_descriptor,
    weight_scale_2: gl.tensor,
    bias_2: gl.tensor,
    start_1: gl.tensor,
    start_2: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    out_scale_0: gl.tensor,
    out_scale_1: gl.tensor,
    out_scale_2: gl.tensor,
    K: gl.constexpr,
    PARTS: gl.constexpr,
    ONE_SCALE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    HALF: gl.constexpr,
    CONSUMERS: gl.constexpr,
    BLOCK_N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    BLOCK_K: gl.constexpr = codes.block_type.shape[1]
    left = gl.allocate_shared_memory(gl.int8, [STAGES * CONSUMERS, 64, BLOCK_K], codes.layout)
    right = gl.allocate_shared_memory(gl.int8, [STAGES, BLOCK_N, BLOCK_K], codes.layout)
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(drained.index(stage), count=CONSUMERS)
    ring = (left, right, filled, drained)
    starts = (start_1, start_2)[: PARTS - 1]
    matrices = (codes, (weight_0, weight_1, weight_2)[:PARTS], starts)
    weight_scales = (weight_scale_0, weight_scale_1, weight_scale_2)[:PARTS]
    biases = () if bias_0 is None else (bias_0, bias_1, bias_2)[:PARTS]
    gains = () if gain is None else (gain,)
    addends = () if addend is None else (addend,)
    out_scales = () if out_scale_0 is None else (out_scale_0, out_scale_1, out_scale_2)[:PARTS]
    scale_stride = gl.to_tensor(0 if ONE_SCALE else 1)
    epilogue = (out, scales, scale_stride, weight_scales, biases, gains, addends, out_scales, starts)

    gdc_wait()
    if CONSUMERS == 1:
        gl.warp_specialize(
            [
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 0)),
                (_work_through, (ring, matrices, M, N, K, ACTIVATION, HALF, _PRODUCER)),
            ],
            worker_num_warps=[1],
            worker_num_regs=[40],
        )
    elif CONSUMERS == 2:
        gl.warp_specialize(
            [
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 0)),
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 1)),
                (_work_through, (ring, matrices, M, N, K, ACTIVATION, HALF, _PRODUCER)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 0)),
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 1)),
                (_work_through, (ring, epilogue, M, N, K, ACTIVATION, HALF, 2)),
                (_work_through, (ring, matrices, M, N, K, ACTIVATION, HALF, _PRODUCER)),
            ],
            worker_num_warps=[4, 4, 1],
            worker_num_regs=[152, 152, 40],
        )


@functools.cache
def hopper_program(gpu: Gpu, tile: Tile, operands: Operands) -> Program:
    """Each part must begin at a multiple of 64 columns, or be a half under a gate."""
    types = gemm_types(operands, f"tensordesc<i8[64,{tile.k}],{_OPERAND_LAYOUT!r}>")
    constants = {
        "K": operands.K,
        "PARTS": operands.parts,
        "ONE_SCALE": operands.one_scale,
        "ACTIVATION": "relu" if operands.relu else operands.gate or "",
        "HALF": operands.half,
        "CONSUMERS": tile.m // 64,
        "BLOCK_N": tile.n,
        "STAGES": tile.stages,
    }
    return Program(_hopper_gemm_kernel, gpu, types, constants, warps=4, source_type=GluonASTSource)


class _Codes(NamedTuple):
    """Stands for a tensor in a descriptor that outlives it."""

    address: int
    dtype: torch.dtype = torch.int8

    def data_ptr(self) -> int:
        return self.address


@functools.lru_cache(maxsize=8192)
def describe_operand(address: int, rows: int, K: int, block_k: int) -> TensorDescriptor:
    return TensorDescriptor(_Codes(address), [rows, K], [K, 1], [64, block_k], _OPERAND_LAYOUT)
