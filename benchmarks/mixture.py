"""The Qwen3-30B-A3B shape with random weights: size, first token and decoding, beside bf16. Needs an 80 GB GPU.

Both models do not fit at once, so one is measured after the other.
"""

import argparse
import functools
import gc

import torch
from common import Timing, emptied, generator, header, random_model, row, start, streamed_rate, wall_timer
from transformers import Qwen3MoeConfig, StaticCache

import hf_w8a8


def random_qwen3_30b_a3b(layers=48):
    config = Qwen3MoeConfig(
        **{"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": layers, "vocab_size": 151936},
        **{"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128},
        **{"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True},
    )
    return random_model(config)


def repeated(measure, rounds):
    return Timing([measure() for _ in range(rounds)]).shown()


def first_token(model, **options):
    return repeated(wall_timer(functools.partial(generator(model, 1, 4096), 1, **options), "cuda"), 7)


def rate(model, batch, tokens, new_cache=None):
    generate = generator(model, batch, 512)
    streamed_rate(generate, 1, new_cache)
    return repeated(lambda: batch * streamed_rate(generate, tokens, new_cache), 3)


def measure(name, model, tokens):
    row(name, model.get_memory_footprint() / 2**30, first_token(model), rate(model, 1, tokens), rate(model, 32, tokens))


def measure_compiled(model):
    # Without a cache, all layers share one compiled graph. It also spares this peer the work of filling one.
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    row("bf16, each layer compiled", "", first_token(model, use_cache=False), "", "")
    for layer in model.model.layers:
        layer._compiled_call_impl = None

    decoding = rate(model, 1, 64, functools.partial(emptied, StaticCache(model.config, max_cache_len=512 + 72)))
    if not hasattr(model, "_compiled_call"):
        raise RuntimeError("generate did not compile the model.")
    row("bf16, static cache, compiled", "", "", decoding, "")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--without-compiled", action="store_true", help="compiling the peer takes minutes")
    arguments = parser.parse_args()

    start("cuda")
    columns = "weights (GiB)", "first token after 4096 (ms)", "tokens/s, batch 1", "tokens/s, batch 32"
    header("Decoding follows a prompt of 512", "", *columns)
    measure("hf_w8a8", hf_w8a8.quantize(random_qwen3_30b_a3b()), 128)
    gc.collect()
    torch.cuda.empty_cache()
    measure("bf16", model := random_qwen3_30b_a3b(), 8)
    if not arguments.without_compiled:
        measure_compiled(model)
