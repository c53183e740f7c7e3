"""Builds and launches Hopper's two GEMMs, which are in `cuda/`. Their programs serve every M, N and K."""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from triton import cdiv

from hf_w8a8_kernels.gemm.portable import MAX_PARTS, NO_SCALES, Operands
from hf_w8a8_kernels.launch.cuda_program import SHARED_BYTES, CudaProgram
from hf_w8a8_kernels.launch.cuda_source import assemble, product_from_shared, type_name
from hf_w8a8_kernels.launch.driver import tensor_map
from hf_w8a8_kernels.launch.program import Gpu
from hf_w8a8_kernels.tiles import Kind, Tile, count_tiles

_OPERAND_BOX, _OUT_BOX = (64, 128), (16, 64)
_PAST_THE_END = 2**31 - 1
_FIELDS = f"5Q{5 * MAX_PARTS}Q5q"  # `Arguments` in gemm.cuh


def _source(file: str, operands: Operands, constants: dict[str, int], *generated: str) -> str:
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
    return assemble(constants, (*generated, types, gate), "gemm/gemm.cuh", f"gemm/{file}")


@functools.cache
def specialized_program(gpu: Gpu, tile: Tile, operands: Operands, staged: bool) -> CudaProgram:
    """`staged` results leave through shared memory, by TMA."""
    free = SHARED_BYTES - 3072 - tile.stages * (tile.m + tile.n) * tile.k
    constants = {
        "CONSUMERS": tile.m // 64,
        "BLOCK_N": tile.n,
        "DEPTH": tile.k // 128,
        "STAGES": tile.stages,
        "PAIR": tile.pair,
        "SLOTS": min(free // (tile.m * 128), tile.n // 64),
        "SHARED_BYTES": SHARED_BYTES,
        "STAGED": staged,
    }
    cluster = "#define CLUSTER" + (" __cluster_dims__(2, 1, 1)" if tile.pair == 2 else "")
    products = (product_from_shared(width, torch.int8) for width in sorted({tile.n, 128}))
    source = _source("gemm_hopper.cu", operands, constants, cluster, *products)
    return CudaProgram("hopper_gemm", source, gpu, threads=2 * tile.m + 128, maps=MAX_PARTS + 2, fields=_FIELDS)


@functools.cache
def streaming_program(gpu: Gpu, tile: Tile, operands: Operands) -> CudaProgram:
    source = _source("gemm_streaming.cu", operands, {"STAGES": tile.stages})
    return CudaProgram("streaming_gemm", source, gpu, threads=256, maps=0, fields=_FIELDS)


def plan_on_hopper(
    gpu: Gpu, tile: Tile, M: int, widths: tuple[int, ...], operands: Operands
) -> tuple[CudaProgram, Callable[..., None], int]:
    """The fields of a `Plan`. For TMA, each part must begin at a multiple of 64 columns, or be a half under a gate."""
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
        program, tiles = streaming_program(gpu, tile, of_any_shape), cdiv(N, tile.n)
        rounds = cdiv(tiles, 16 * gpu.multiprocessors)  # a block has a thread for each of its columns
        blocks = cdiv(tiles, cdiv(tiles, rounds * gpu.multiprocessors))
        shared = tile.stages * tile.n * tile.k + 2064 + M * (1024 + K + -K % tile.k + 64)

        def stream(*addresses: int, out_scales: Sequence[int] = NO_SCALES) -> None:
            program.launch(blocks, shared, *fields(addresses, out_scales))

        return program, stream, width

    staged, pair, index = itemsize <= 2 and width * itemsize % 16 == 0, tile.pair, gpu.device_index
    program = specialized_program(gpu, tile, of_any_shape, staged)
    blocks = min(count_tiles(tile, M, N), gpu.multiprocessors // pair * pair)

    def run(*addresses: int, out_scales: Sequence[int] = NO_SCALES) -> None:
        matrices = zip((addresses[0], *addresses[5::3]), (M, *widths), strict=True)
        maps = [tensor_map(index, address, (rows, K), (K,), 1, _OPERAND_BOX) for address, rows in matrices]
        out = tensor_map(index, addresses[4], (M, width), (width,), itemsize, _OUT_BOX) if staged else maps[0]
        program.launch(blocks, SHARED_BYTES, *maps, *maps[:1] * absent, out, *fields(addresses, out_scales))

    return program, run, width
