"""The GEMM and the whole layer against cuBLAS on a GPU, and the host's time for a call."""

import copy
import time
from statistics import geometric_mean

import torch
from common import LLAMA_SHAPES, graph_timer, header, in_turns, row, start
from torch import nn

import hf_w8a8
from hf_w8a8_kernels.gemm.plan import matmul
from hf_w8a8_kernels.launch.program import describe_gpu
from hf_w8a8_kernels.quantize.rows import quantize_rows
from hf_w8a8_kernels.tiles import choose_tile

LONGEST = 16384


class Layers:
    """Enough copies of one layer, in bf16 and in INT8, that none is still in L2 when its turn comes again."""

    def __init__(self, K, N):
        self.K, self.N, self.count = K, N, max(2, -(-200_000_000 // (K * N)))
        self.bf16 = [nn.Linear(K, N, bias=False, device="cuda", dtype=torch.bfloat16) for _ in range(self.count)]
        for layer in self.bf16:
            layer.weight.normal_(std=0.02)
        self.int8 = [hf_w8a8.quantize(copy.deepcopy(layer)) for layer in self.bf16]

    def timers(self, M, names):
        x = torch.randn(M, self.K, device="cuda", dtype=torch.bfloat16)
        rows, n = quantize_rows(x, True), self.count
        calls = {
            "bf16": lambda i: self.bf16[i % n](x),
            "gemm": lambda i: matmul(*rows, self.int8[i % n].weight, self.int8[i % n].weight_scale, None, x.dtype),
            "layer": lambda i: self.int8[i % n](x),
        }
        self.inputs = calls  # a graph holds addresses, not tensors
        return {name: graph_timer(calls[name], n * (4 if M <= 64 else 1)) for name in names}


def gemm_table(layers, M):
    names = ["bf16", "gemm", "layer"]
    header(f"M = {M}: microseconds, then the speed-up over bf16", "K x N", *names, *names[1:])
    gains = []
    for shape in layers:
        times = in_turns(shape.timers(M, names), rounds=24)
        gains.append([times["bf16"] / times[name] for name in names[1:]])
        row(f"{shape.K} x {shape.N}", *(times[name].shown() for name in names), *gains[-1])
    row("geometric mean", *[""] * len(names), *map(geometric_mean, zip(*gains, strict=True)))


def sweep_table(layers):
    """Every power of two, and both sides of every M at which the tile changes or, up to 2304, gains a row of tiles."""
    header(
        "Whole layer, speed-up over bf16", "K x N", "values of M", "lowest", "at M", "median", "largest step", "at M"
    )
    gpu = describe_gpu(torch.cuda.current_device())
    for shape in layers:
        tiles = [choose_tile(gpu, M, shape.N, shape.K, True) for M in range(1, LONGEST + 1)]
        changes = [M for M in range(1, LONGEST) if tiles[M - 1] != tiles[M] or (M % 64 == 0 and M <= 2304)]
        lengths = sorted({*changes, *(M + 1 for M in changes), *(2**power for power in range(15))})
        times = {M: in_turns(shape.timers(M, ["bf16", "layer"]), rounds=3) for M in lengths}
        gains = sorted((time["bf16"] / time["layer"], M) for M, time in times.items())
        step, before = max((times[M + 1]["layer"] / times[M]["layer"], M) for M in changes)
        bf16_step = times[before + 1]["bf16"] / times[before]["bf16"]
        steps = f"{step:.2f} (bf16 {bf16_step:.2f})", before + 1
        row(f"{shape.K} x {shape.N}", len(lengths), *gains[0], gains[len(gains) // 2][0], *steps)


def host_table():
    header("Host microseconds for a call, 4096 x 4096 with bias, no graph", "M", "nn.Linear", "ours", "ratio")
    bf16 = nn.Linear(4096, 4096, device="cuda", dtype=torch.bfloat16)
    int8 = hf_w8a8.quantize(copy.deepcopy(bf16))

    def timer(layer, x):
        def measure():
            torch.cuda.synchronize()
            begin = time.perf_counter()
            for _ in range(100):  # few enough that the launch queue never fills
                layer(x)
            return (time.perf_counter() - begin) * 1e4

        measure()
        return measure

    for M in (1, 32, 256, 4096):
        x = torch.randn(1, M, 4096, device="cuda", dtype=torch.bfloat16)
        times = in_turns({"bf16": timer(bf16, x), "int8": timer(int8, x)}, rounds=16)
        row(M, times["bf16"].shown(), times["int8"].shown(), times["int8"] / times["bf16"])


if __name__ == "__main__":
    start("cuda")
    host_table()
    layers = [Layers(K, N) for K, N in LLAMA_SHAPES]
    for M in (1, 32, 4096):
        gemm_table(layers, M)
    sweep_table(layers)
