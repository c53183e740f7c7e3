"""Searches for the GEMM tiles of this GPU, and prints them as rows for `architectures.py`. It takes a few minutes.

Every tile that fits is checked and timed on each shape. Rows are then added one by one, each time the one with which
the product's own rule of choice comes closest to the fastest tiles.
"""

import argparse
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import torch
from common import LLAMA_SHAPES, graph_timer, header, in_turns, row, start

from hf_w8a8_kernels.architectures import Kind, architecture_of, mma
from hf_w8a8_kernels.gemm.plan import plan_with_tile
from hf_w8a8_kernels.gemm.portable import Operands
from hf_w8a8_kernels.launch.program import describe_gpu
from hf_w8a8_kernels.tiles import DECODE_ROWS, cheapest

SHAPES = [*LLAMA_SHAPES, (1024, 3072), (3072, 1024)]
LENGTHS = [16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096]
MOST_ROWS = 10  # each is a program that a user may have to wait for


def candidates(gpu):
    """Those for which the threads and the registers work out."""
    sizes = (16, 32, 64, 128, 256), (32, 64, 128, 256), (64, 128, 256, 512), (3, 4, 6), (1, 2, 4), (32, 64)
    for tile in dict.fromkeys(itertools.starmap(mma, itertools.product(*sizes))):
        warps = tile.m // tile.warp_m * -(-tile.n // 64) * tile.slices
        at_once, steps, stage = 512 * warps // tile.k, tile.k // 32 // tile.slices, (tile.m + tile.n) * tile.k
        is_whole = tile.m % at_once == tile.n % at_once == 0 and steps in (2, 4) and (tile.m + tile.n) // at_once <= 16
        is_sensible = warps in (4, 8) and 8192 <= stage <= 49152 and tile.m <= 2 * tile.n <= 16 * tile.m
        if is_whole and is_sensible and tile.shared_bytes <= gpu.shared_bytes:
            yield tile


def plan_for(gpu, tile, M, K, N):
    return plan_with_tile(gpu, tile, M, (N,), Operands(K, torch.bfloat16, None, 1, False, True, True))


def codes(*shape):
    return (torch.randn(shape, device="cuda") * 33).clamp(-127, 127).to(torch.int8)


def times_of(gpu, tiles, M, weights):
    """Over enough copies of the weight that L2 does not help."""
    N, K = weights[0].shape
    x, ones = codes(max(M, 32), K), torch.ones(max(M, N), device="cuda")
    out, expected = torch.empty(M, N, device="cuda", dtype=torch.bfloat16), torch._int_mm(x, weights[0].T)[:M].float()
    given = [(x.data_ptr(), ones.data_ptr(), 0, 0, out.data_ptr(), w.data_ptr(), ones.data_ptr(), 0) for w in weights]
    times = {}
    for tile in tiles:
        run = plan_for(gpu, tile, M, K, N).run
        out.zero_(), run(*given[0])
        if not torch.equal(out, expected.bfloat16()):
            raise SystemExit(f"{tile} is wrong for {M} x {K} x {N}. Please report that.")
        times[tile] = graph_timer(lambda i, run=run: run(*given[i]), len(given) if M <= 1024 else 2)
    return in_turns(times, rounds=2)


def slowdown(gpu, rows, measured):
    """Against the fastest tiles. One that was too unlikely to be timed counts as far slower."""
    chosen = ((times.get(cheapest(gpu, rows, M, N)), min(times.values())) for (M, _, N), times in measured.items())
    return geometric_mean(time / best if time else 10 for time, best in chosen)


def search(gpu, tiles, measured):
    rows = []
    for _ in range(MOST_ROWS):
        rows.append(min(tiles, key=lambda tile: slowdown(gpu, [*rows, tile], measured)))
    return sorted(set(rows), key=lambda tile: tile[1:])


def as_row(tile):
    return f"mma({tile.m}, {tile.n}, {tile.k}, {tile.stages}, slices={tile.slices}, warp_m={tile.warp_m})"


def main(json_file):
    start("cuda")
    gpu = describe_gpu(torch.cuda.current_device())
    present = [tile for tile in architecture_of(gpu.capability).tiles if tile.kind is Kind.MMA]
    lengths = [M for M in LENGTHS if M <= DECODE_ROWS or gpu.capability not in (90, 100)]
    tiles = [tile for tile in dict.fromkeys([*present, *candidates(gpu)]) if tile.m <= max(lengths)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda tile: plan_for(gpu, tile, 1, 16, 16).program.binary(), tiles))
    measured = {}
    for K, N in SHAPES:
        weights = [codes(N, K) for _ in range(max(2, 150_000_000 // (K * N)))]
        for M in lengths:
            likely = [
                tile for tile in tiles if min(M // 8, 128) <= tile.m <= 2 * M or tile == cheapest(gpu, present, M, N)
            ]
            measured[M, K, N] = times_of(gpu, likely, M, weights)
    if json_file:
        figures = [(*shape, *tile[1:], time) for shape, times in measured.items() for tile, time in times.items()]
        json_file.write_text(json.dumps(figures))

    header("Microseconds", "M", "K x N", "today", "the fastest", "its tile")
    for (M, K, N), times in measured.items():
        best = min(times, key=times.get)
        row(M, f"{K} x {N}", times[cheapest(gpu, present, M, N)], times[best], as_row(best))
    rows = search(gpu, tiles, measured)
    print(
        f"\nsm_{gpu.capability}, {gpu.multiprocessors} multiprocessors. Over the fastest tiles' time, today's rows take"
    )
    print(f"{slowdown(gpu, present, measured):.3f}, and these {slowdown(gpu, rows, measured):.3f}:\n")
    print(*(f"    {as_row(tile)}," for tile in rows), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write every time here")
    main(parser.parse_args().json)
