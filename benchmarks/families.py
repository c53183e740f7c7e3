"""Decoding and the cost of the proof, for families whose fused layer is inferred. 7B to 8B shapes, random weights."""

import argparse
import copy
import functools
import time

import torch
from common import compare, emptied, random_model, start, streamed_rate
from transformers import GraniteConfig, LlamaConfig, Olmo3Config, StaticCache

import hf_w8a8
from hf_w8a8.quantizer.fast_paths import switch_off, switch_on

LLAMA = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8}
FAMILIES = {
    "llama": lambda: LlamaConfig(**LLAMA),
    "granite": lambda: GraniteConfig(**LLAMA, residual_multiplier=0.22, attention_multiplier=1 / 128),
    "olmo3": lambda: Olmo3Config(**LLAMA | {"num_key_value_heads": 32, "intermediate_size": 11008}),
}


def rate(model, tokens, new_cache=None):
    prompt = torch.randint(1, 50000, (1, 128), device="cuda")

    def generate(max_new_tokens, **options):
        model.generate(prompt, min_new_tokens=max_new_tokens, max_new_tokens=max_new_tokens, **options)

    measure = functools.partial(streamed_rate, generate, tokens, new_cache)
    measure()
    return measure


def seconds_to_switch_on(model):
    """Inference and proof, with the rest of what loading does for the fast paths."""
    switch_off(model)
    begin = time.perf_counter()
    switch_on(model, hf_w8a8.W8A8Config())
    return time.perf_counter() - begin


def measure(name, compiles):
    bf16 = random_model(FAMILIES[name]())
    unfused = hf_w8a8.quantize(copy.deepcopy(bf16), hf_w8a8.W8A8Config(fuse=False))
    seconds = seconds_to_switch_on(ours := copy.deepcopy(unfused))
    rates = {"hf_w8a8": rate(ours, 128), "fuse=False": rate(unfused, 64), "bf16": rate(bf16, 16)}
    if compiles:
        rates["bf16, compiled"] = rate(
            bf16, 64, functools.partial(emptied, StaticCache(bf16.config, max_cache_len=200))
        )
    compare(f"{name}: decoding, batch 1, prompt 128", "tokens/s", rates, 5, "hf_w8a8")
    print(f"\nFused: {hf_w8a8.summary(ours).fusion}. Inference and proof took {seconds:.2f} s.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--without-compiled", action="store_true", help="compiling the peer takes minutes")
    arguments = parser.parse_args()
    start("cuda")
    for name in arguments.families:
        measure(name, not arguments.without_compiled)
