"""Times every tile that `choose_tile` can give, beside the one that it does give. For retuning tiles.py."""

import torch
from common import LLAMA_SHAPES, graph_timer, header, in_turns, row, start

from hf_w8a8_kernels.gemm import plan as gemm
from hf_w8a8_kernels.gemm.portable import Operands
from hf_w8a8_kernels.launch.program import describe_gpu
from hf_w8a8_kernels.tiles import DECODE_ROWS, STREAMED_ROWS, choose_tile

LENGTHS = [1, 32, 64, 65, 128, 256, 512, 513, 641, 1024, 1025, 4096]


def codes(*shape):
    return (torch.randn(shape, device="cuda") * 33).clamp(-127, 127).to(torch.int8)


def kernel_for(M):
    return (M > STREAMED_ROWS) + (M > DECODE_ROWS)


def label(tile):
    return f"{tile.m}x{tile.n}x{tile.k}/{tile.stages}{' in pairs' if tile.pair == 2 else ''}"


def timer(tile, x, weights):
    (M, K), N = x.shape, len(weights[0])
    operands = Operands(K, torch.bfloat16, None, parts=1, has_addend=False, aligned=True, even_n=True)
    plan = gemm.plan_with_tile(describe_gpu(x.get_device()), tile, M, (N,), operands)
    scales = torch.ones(max(M, N), 1, device="cuda")
    calls = len(weights) * (4 if M <= DECODE_ROWS else 1)
    out = torch.empty(M, N, device="cuda", dtype=torch.bfloat16)
    addresses = [
        (x.data_ptr(), scales.data_ptr(), 0, 0, out.data_ptr(), w.data_ptr(), scales.data_ptr(), 0) for w in weights
    ]
    measure = graph_timer(lambda i: plan.run(*addresses[i % len(weights)]), calls)
    measure.tensors = scales, out  # a graph holds addresses, not tensors
    return measure


if __name__ == "__main__":
    start("cuda")
    gpu = describe_gpu(torch.cuda.current_device())
    header("Microseconds; tiles as m x n x k / stages, the chosen one first", "M", "K x N", "tiles")
    for K, N in LLAMA_SHAPES:
        weights = [codes(N, K) for _ in range(max(2, 200_000_000 // (K * N)))]
        for M in LENGTHS:
            alike = [other for other in LENGTHS if kernel_for(other) == kernel_for(M)]
            others = [choose_tile(gpu, other, width, K, True) for other in alike for _, width in LLAMA_SHAPES]
            x = codes(M, K)
            tiles = dict.fromkeys([choose_tile(gpu, M, N, K, True), *others])
            times = in_turns({tile: timer(tile, x, weights) for tile in tiles}, rounds=3)
            row(M, f"{K} x {N}", ", ".join(f"{label(tile)}: {time:.1f}" for tile, time in times.items()))
