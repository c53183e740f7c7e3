"""Attention of one new token with Llama-3-8B's heads: our kernel on both caches, against each backend of bf16 SDPA."""

import contextlib
import warnings
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from common import graph_timer, header, in_turns, row, start
from torch.nn.attention import SDPBackend, sdpa_kernel

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Cached, Problem
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape

MODULE = SimpleNamespace(config=SimpleNamespace(_attn_implementation="sdpa"))
CASES = [(32, 4096), (1, 32768), (32, 2048), (1, 512)]
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}


def filled(keys, values, int8):
    layer = GrowingLayer(int8)
    layer.update(keys, values)
    layer.crop(-1)  # the last token stays in its slot
    return layer, layer.claim(KVShape.of(keys), 1), KVShape.of(keys)


def timers(batch, tokens):
    """Over enough copies of the cache that L2 does not help."""
    copies = min(max(2**29 // (batch * tokens * 2048), 2), 64)
    states = [torch.randn(2, batch, 8, tokens, 128, device="cuda", dtype=torch.bfloat16) for _ in range(copies)]
    queries = torch.randn(batch, 32, 128, device="cuda", dtype=torch.bfloat16)
    padding = torch.ones(batch, tokens, device="cuda", dtype=torch.bool)
    floats, codes = ([filled(*pair, int8) for pair in states] for int8 in (False, True))

    def ours(layers, mask):
        return graph_timer(
            lambda i: attend(Problem(MODULE, queries[:, :, None], Cached(*layers[i % copies]), mask, {})), 4 * copies
        )

    def sdpa(index):
        F.scaled_dot_product_attention(queries[:, :, None], *states[index % copies], enable_gqa=True)

    result = {"INT8": ours(codes, None), "INT8, with a mask": ours(codes, padding), "bf16": ours(floats, None)}
    for name, backend in BACKENDS.items():
        with sdpa_kernel(backend), contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            result[f"SDPA, {name}"] = graph_timer(sdpa, 4 * copies)
    return result, (states, queries, padding, floats, codes)  # a graph holds addresses, not tensors


def copy_bandwidth():
    source, target = torch.randn(2, 2**28, device="cuda")
    # In a graph, `copy_` goes to the copy engines, which are slower than a kernel.
    copies = {"engine": lambda i: target.copy_(source), "kernel": lambda i: torch.neg(source, out=target)}
    return 2 * source.nbytes / min(in_turns({name: graph_timer(copy, 4) for name, copy in copies.items()}, 5).values())


if __name__ == "__main__":
    start("cuda")
    bandwidth = copy_bandwidth()
    print(f"A copy moves {bandwidth / 1e6:.2f} TB/s, read and written.")
    header("Microseconds", "batch x tokens", "times", "INT8 speed-up over the faster SDPA", "share of copy bandwidth")
    for batch, tokens in CASES:
        measures, tensors = timers(batch, tokens)
        times = in_turns(measures, rounds=7)
        peer = min(time for name, time in times.items() if name.startswith("SDPA"))
        read = batch * tokens * 8 * 2 * (128 + 4)
        listed = "; ".join(f"{name} {time.shown()}" for name, time in times.items())
        row(f"{batch} x {tokens}", listed, peer / times["INT8"], f"{read / times['INT8'] / bandwidth:.0%}")
