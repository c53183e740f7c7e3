"""Whether this install runs at full speed: a few figures that a release of Triton, NVRTC or transformers could spoil.

The Llama-3-8B shape with random weights. Run it in each environment, and compare.
"""

import functools
import time

import torch
from common import generator, graph_timer, header, in_turns, random_llama, row, start, streamed_rate, wall_timer

import hf_w8a8
from hf_w8a8_kernels.gemm.plan import project
from hf_w8a8_kernels.quantize.rows import quantize_rows


def gate_and_up(model, rows):
    """Over the layers' own weights, so that L2 does not help. The peer has as many in bf16."""
    x = torch.randn(rows, 4096, device="cuda", dtype=torch.bfloat16)
    mlps, codes = [layer.mlp for layer in model.model.layers[:4]], quantize_rows(x, True)
    parts = [[(half.weight, half.weight_scale, None) for half in (mlp.gate_proj, mlp.up_proj)] for mlp in mlps]
    floats = [x.new_empty(28672, 4096).normal_(std=0.02) for _ in mlps]
    calls = {"ours": lambda i: project(*codes, parts[i], x.dtype), "bf16 cuBLAS": lambda i: x @ floats[i].T}
    held.append(calls)
    return {f"Gate and up, {rows} rows, {name} (µs)": graph_timer(call, 4) for name, call in calls.items()}


def after_a_pause(measure):
    time.sleep(0.1)
    return measure()


def prepare():
    model = hf_w8a8.quantize(random_llama())
    measures = gate_and_up(model, 16) | gate_and_up(model, 4096)
    for batch in (1, 16):
        rate = functools.partial(streamed_rate, generator(model, batch, 512), 64)
        rate()
        measures[f"Decoding, batch {batch}, prompt 512 (steps/s)"] = rate
    for length in (128, 4096):
        first_token = wall_timer(functools.partial(generator(model, 1, length), 1), "cuda")
        measures[f"First token after {length} and a pause (ms)"] = functools.partial(after_a_pause, first_token)
    return model, measures


def report(model, measures):
    header(hf_w8a8.summary(model).layers[0].path, "", "figure")
    for name, figure in in_turns(measures, rounds=9).items():
        row(name, figure.shown())


held = []  # a graph holds addresses, not tensors
if __name__ == "__main__":
    start("cuda")
    report(*prepare())
