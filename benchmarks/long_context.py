"""The Qwen2.5-32B shape with random weights at 32768 tokens, on one 80 GB GPU: in bf16, and then quantized."""

import functools
import gc
import time

import torch
from common import generator, header, qwen_2_5, random_model, row, start, streamed_rate

import hf_w8a8
from hf_w8a8.compat.cache import CACHE

CONTEXT, NEW = 32768, 32


def measure(name, model, new_cache=None):
    """The first call meets every shape, so the later ones include no compiling or planning."""
    generate = generator(model, 1, CONTEXT - NEW)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    decoding = functools.partial(streamed_rate, generate, NEW - 5, new_cache)
    decoding()
    rate, begin = decoding(), time.perf_counter()
    generate(1, **{CACHE: new_cache()} if new_cache else {}).cpu()
    first_token = time.perf_counter() - begin
    row(name, model.get_memory_footprint() / 2**30, torch.cuda.max_memory_allocated() / 2**30, first_token, rate)


if __name__ == "__main__":
    start("cuda")
    header(f"A prompt of {CONTEXT - NEW}", "", "weights (GiB)", "peak (GiB)", "first token (s)", "tokens/s")
    model = random_model(qwen_2_5(5120, 27648, 64, 40, 8, vocab_size=152064, max_position_embeddings=CONTEXT))
    try:
        measure("bf16", model)
    except torch.OutOfMemoryError:
        row("bf16", model.get_memory_footprint() / 2**30, "out of memory", "", "")
    measure("hf_w8a8", hf_w8a8.quantize(model))
    measure("hf_w8a8, INT8 cache", model, lambda: hf_w8a8.Int8Cache(model.config))
