"""What the INT8 KV cache costs in accuracy: real weights, float32, on the CPU."""

import argparse
from pathlib import Path

import quality
import torch
from cache_quality import (
    SLOWEST,
    SPREAD,
    PlainCache,
    biased,
    key_bias,
    kl,
    log_probabilities,
    plant_in_projections,
    turned,
)
from common import header, row, start
from transformers import AutoModelForCausalLM

from hf_w8a8 import Int8Cache


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def short_contexts(name, text):
    exact, ids = load(name), quality.windows(name, text)[:, 0]
    expected, bias = log_probabilities(exact, ids), key_bias(SPREAD).expand(512, 64)
    for prompt in (32, 1):
        caches = Int8Cache(), biased(bias), biased(bias, PlainCache)
        row(name, prompt, *(kl(expected, log_probabilities(exact, ids, cache, prompt)) for cache in caches))


def long_context(text):
    model, ids = load(quality.SMOLLM2), quality.windows(quality.SMOLLM2, text).view(1, 4096)

    def compare(title, *caches):
        expected = log_probabilities(model, ids)
        perplexity = expected[0, :-1].gather(1, ids[0, 1:, None]).mean().neg().exp().item()
        row(title, perplexity, *(kl(expected, log_probabilities(model, ids, cache)) for cache in caches))

    bias = turned(key_bias(SPREAD), model, 4096)
    compare("in the cache alone, fast and slow channels", biased(bias), biased(bias, PlainCache))
    for title, channels in {"the slowest channels": SLOWEST, "fast and slow channels": SPREAD}.items():
        plant_in_projections(model, key_bias(channels))
        compare(f"in k_proj, {title}", Int8Cache(), PlainCache())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test text, or your own")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")
    start("cpu")
    columns = "the cache alone", "with a key bias", "plain cache, with the bias"
    header("KL in 1e-3 nats, 8 windows of 512 tokens", "model", "prompt", *columns)
    for name in (quality.SMOLLM2, quality.GPT2):
        short_contexts(name, text)
    header("SmolLM2 at 4096 tokens, with a bias ahead of RoPE", "bias", "perplexity", "ours", "plain")
    long_context(text)
