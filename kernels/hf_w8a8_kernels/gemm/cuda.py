"""Builds and launches the GEMMs that are written in CUDA C++. Their programs serve every M, N and K."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from triton import cdiv

from hf_w8a8_kernels.architectures import Kind, Tile
from hf_w8a8_kernels.gemm.portable import MAX_PARTS, NO_SCALES, Operands
from hf_w8a8_kernels.launch.cuda_program import CudaProgram
from hf_w8a8_kernels.launch.cuda_source import assemble, product_from_shared, type_name
from hf_w8a8_kernels.launch.driver import tensor_map
from hf_w8a8_kernels.launch.program import Gpu
from hf_w8a8_kernels.quantize.in_cuda import ROUNDING_FIELDS, RowForm
from hf_w8a8_kernels.tiles import count_tiles, streaming_bytes

_OPERAND_BOX, _OUT_BOX = (64, 128), (16, 64)
_PAST_THE_END = 2**31 - 1
_FIELDS = f"5Q{5 * MAX_PARTS}Q5q"  # `Arguments` in gemm.cuh
_NO_ROUNDING, _NO_PAIRS = (0,) * 6, (0,) * 3


def _source(operands: Operands, constants: dict[str, int], generated: Sequence[str], *files: str) -> str:
    constants = constants | {
        "HAS_BIAS": operands.bias_dtype is not None,
        "HAS_FACTOR": operands.factor_dtype is not None,
        "HAS_ADDEND": operands.has_addend,
        "RELU": operands.relu,
        "ROUGH": operands.dtype is torch.bfloat16,
    }
    dtypes = {"Out": operands.dtype, "Bias": operands.bias_dtype, "Factor": operands.factor_dtype}
    types = "".join(f"typedef {type_name(dtype or torch.float32)} {name};" for name, dtype in dtypes.items())
    gate = f"constexpr Gate GATE = Gate::{operands.gate or 'none'};"
    return assemble(constants, (*generated, types, gate), "gemm/gemm.cuh", *files)


@functools.cache
def specialized_program(gpu: Gpu, tile: Tile, operands: Operands, staged: bool) -> CudaProgram:
    """`staged` results leave through shared memory, by TMA."""
    constants = {
        "CONSUMERS": tile.m // 64,
        "BLOCK_N": tile.n,
        "DEPTH": tile.k // 128,
        "STAGES": tile.stages,
        "PAIR": tile.pair,
        "SLOTS": min(1 + (gpu.shared_bytes - tile.shared_bytes) // (tile.m * 128), tile.n // 64),
        "SHARED_BYTES": gpu.shared_bytes,
        "STAGED": staged,
    }
    cluster = "#define CLUSTER" + (" __cluster_dims__(2, 1, 1)" if tile.pair == 2 else "")
    products = (product_from_shared(width, torch.int8) for width in sorted({tile.n, 128}))
    source = _source(operands, constants, (cluster, *products), "launch/hopper.cuh", "gemm/gemm_hopper.cu")
    return CudaProgram(
        "hopper_gemm", source, gpu, threads=2 * tile.m + 128, maps=MAX_PARTS + 2, fields=_FIELDS, cluster=tile.pair
    )


@functools.cache
def mma_program(gpu: Gpu, tile: Tile, operands: Operands, has_whole_runs: bool) -> CudaProgram:
    constants = {"BLOCK_M": tile.m, "BLOCK_N": tile.n, "BLOCK_K": tile.k, "STAGES": tile.stages}
    constants |= {"WARP_M": tile.warp_m, "SLICES": tile.slices}
    constants |= {"SHARED_BYTES": tile.shared_bytes, "WHOLE_RUNS": has_whole_runs}
    warps = tile.m // tile.warp_m * cdiv(tile.n, 64) * tile.slices
    source = _source(operands, constants, (), "gemm/gemm_mma.cu")
    return CudaProgram("mma_gemm", source, gpu, threads=32 * warps, maps=0, fields=_FIELDS)


@functools.cache
def streaming_program(gpu: Gpu, tile: Tile, operands: Operands, has_experts: bool) -> CudaProgram:
    constants, generated = (operands.row or RowForm(0, torch.bfloat16)).definitions()
    constants |= {"STAGES": tile.stages, "IN_FLIGHT": tile.in_flight, "EXPERTS": has_experts}
    source = _source(operands, constants, generated, "quantize/row.cuh", "gemm/gemm_streaming.cu")
    return CudaProgram("streaming_gemm", source, gpu, threads=256, maps=0, fields=f"{_FIELDS} {ROUNDING_FIELDS} Q3q")


def plan_in_cuda(
    gpu: Gpu, tile: Tile, M: int, widths: tuple[int, ...], operands: Operands, pairs: int = 0
) -> tuple[CudaProgram, Callable[..., None], int]:
    """The fields of a `Plan`. For TMA, each part must begin at a multiple of 64 columns, or be a half under a gate.

    The streaming kernel can serve several `pairs` of one row and one expert.
    """
    *starts, N = 0, *accumulate(widths)
    K, width, itemsize, absent = operands.K, N, operands.dtype.itemsize, MAX_PARTS - len(widths)
    if operands.gate:
        N = 2 * (width := operands.half + -operands.half % 64)
    rest = *(0, 0, 0, 0, _PAST_THE_END) * absent, int(not operands.one_scale), M, N, K, operands.half
    of_any_shape = operands._replace(K=0, parts=0, even_n=False, half=0, one_scale=False)

    def fields(addresses: tuple[int, ...], out_scales: Sequence[int]) -> list[int]:
        result = list(addresses[:5])
        for part, start in enumerate(starts):
            result += *addresses[5 + 3 * part : 8 + 3 * part], out_scales[part], start
        return [*result, *rest]

    if tile.kind is Kind.STREAMING:
        program, tiles = streaming_program(gpu, tile, of_any_shape, pairs > 0), cdiv(N, tile.n)
        at_once = max(gpu.multiprocessors // (pairs or 1), 1)
        rounds = cdiv(tiles, 16 * at_once)  # a block has a thread for each of its columns
        blocks = cdiv(tiles, cdiv(tiles, rounds * at_once))
        shared = streaming_bytes(min(tile.stages, cdiv(tiles, blocks) * cdiv(K, tile.k)), M, K)

        def stream(
            *addresses: int,
            out_scales: Sequence[int] = NO_SCALES,
            rounding: Sequence[float] = _NO_ROUNDING,
            experts: Sequence[int] = _NO_PAIRS,
        ) -> None:
            """`rounding` and `experts` are the fields of the kernel's `Rounding` and `Pairs`."""
            program.launch(blocks * (pairs or 1), shared, *fields(addresses, out_scales), *rounding, *experts, blocks)

        return program, stream, width

    if tile.kind is Kind.MMA:
        program = mma_program(gpu, tile, of_any_shape, width % 8 == 0)
        blocks, shared = count_tiles(tile, M, N), tile.shared_bytes

        def multiply(*addresses: int, out_scales: Sequence[int] = NO_SCALES) -> None:
            program.launch(blocks, shared, *fields(addresses, out_scales))

        return program, multiply, width

    staged, pair, index = itemsize <= 2 and width * itemsize % 16 == 0, tile.pair, gpu.device_index
    program, shared = specialized_program(gpu, tile, of_any_shape, staged), gpu.shared_bytes
    blocks = min(count_tiles(tile, M, N), gpu.multiprocessors // pair * pair)

    def run(*addresses: int, out_scales: Sequence[int] = NO_SCALES) -> None:
        matrices = zip((addresses[0], *addresses[5::3]), (M, *widths), strict=True)
        maps = [tensor_map(index, address, (rows, K), (K,), 1, _OPERAND_BOX) for address, rows in matrices]
        out = tensor_map(index, addresses[4], (M, width), (width,), itemsize, _OUT_BOX) if staged else maps[0]
        program.launch(blocks, shared, *maps, *maps[:1] * absent, out, *fields(addresses, out_scales))

    return program, run, width
