"""The kernels on `mma.sync`: the GEMM beside CUTLASS's, and the Llama-3-8B shape with random weights beside bf16.

On a Hopper GPU, run it with HF_W8A8_CAPABILITY=80.
"""

import argparse
import functools
from statistics import geometric_mean

import torch
from common import (
    LLAMA_SHAPES,
    call_of,
    generator,
    graph_timer,
    header,
    in_turns,
    random_llama,
    row,
    start,
    streamed_rate,
    wall_timer,
)
from tiles import codes

import hf_w8a8
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8_kernels.gemm.plan import project

LENGTHS = [128, 256, 512, 1024, 2048, 4096]


def speed_up(M, weights):
    """Ours scales its result and adds a residual. `torch._int_mm` has no epilogue, and writes int32."""
    N, K = weights[0].shape
    x, addend = codes(M, K), torch.randn(M, N, device="cuda", dtype=torch.bfloat16)
    of_rows, of_columns = (torch.rand(length, 1, device="cuda") / 100 for length in (M, N))
    calls = {
        "ours": lambda i: project(x, of_rows, [(weights[i], of_columns, None)], addend.dtype, addend),
        "peer": lambda i: torch._int_mm(x, weights[i].T),
    }
    times = in_turns({name: graph_timer(call, len(weights)) for name, call in calls.items()}, rounds=6)
    return times["peer"] / times["ours"], 2 * M * N * K / times["ours"] / 1e6


def gemm_table():
    header("Our speed over torch._int_mm's, and our TOPS", "K x N", *(f"M = {M}" for M in LENGTHS))
    gains = []
    for K, N in LLAMA_SHAPES:
        weights = [codes(N, K) for _ in range(max(2, 150_000_000 // (K * N)))]  # so that L2 does not help
        figures = [speed_up(M, weights) for M in LENGTHS]
        gains += (gain for gain, _ in figures)
        row(f"{K} x {N}", *(f"{gain:.2f} ({tops:.0f})" for gain, tops in figures))
    print(f"\nGeometric mean {geometric_mean(gains):.2f}, lowest {min(gains):.2f}")


def measure(name, model, tokens):
    rate = functools.partial(streamed_rate, generator(model, 1, 512), tokens)
    rate()
    measures = rate, wall_timer(call_of(model, 1, 4096, 1), "cuda")
    row(name, *(in_turns({0: each}, rounds=5)[0].shown() for each in measures))


def model_table():
    header("The Llama-3-8B shape", "", "tokens/s after a prompt of 512", "first token after 4096 (ms)")
    measure("bf16", model := random_llama(), 8)
    measure("hf_w8a8", hf_w8a8.quantize(model), 128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-model", action="store_true", help="it needs 24 GB")
    arguments = parser.parse_args()
    start("cuda")
    print(backend_for(torch.device("cuda:0")))
    gemm_table()
    if not arguments.without_model:
        model_table()
