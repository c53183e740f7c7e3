"""Memory over 1000 calls of `generate` with mixed batches, lengths and options. The Qwen2.5-0.5B shape."""

import random

import psutil
import torch
from common import header, qwen_2_5_small, random_model, row, start

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.graphs.cache import graphs_of


def call(model, pick):
    """There are more kinds of step than a model keeps graphs for, so graphs are dropped and captured throughout."""
    batch = pick.choice([1, 1, 1, 1, 1, 2, 2, 3, 4, 8, 11, 32])
    length = pick.randint(1, min(2048, 8192 // batch))
    padding = torch.tensor([[0]] + [[pick.randrange(length)] for _ in range(batch - 1)])
    mask = (torch.arange(length) >= padding).long().cuda()
    options = {CACHE: hf_w8a8.Int8Cache(model.config)} if pick.random() < 0.25 else {}
    tokens = torch.randint_like(mask, 1, 128000) * mask
    model.generate(
        tokens, attention_mask=mask, max_new_tokens=pick.randint(1, 32), do_sample=pick.random() < 0.5, **options
    )


if __name__ == "__main__":
    start("cuda")
    model, pick = hf_w8a8.quantize(random_model(qwen_2_5_small())), random.Random(0)
    header("MiB", "calls", "allocated after them", "most reserved", "host's resident memory", "graphs")
    for hundred in range(10):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(100):
            call(model, pick)
        sizes = torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved(), psutil.Process().memory_info().rss
        row(
            f"{100 * hundred + 1} to {100 * hundred + 100}",
            *(size >> 20 for size in sizes),
            len(graphs_of(model).captured),
        )
