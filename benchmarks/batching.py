"""256 requests of mixed lengths through transformers' continuous batching: the Llama-3-8B shape, random weights.

Each contender's manager serves the same lengths twice, with fresh tokens. The second time counts, so that no graph is
captured and nothing is compiled in it. Needs an 80 GB GPU.
"""

import argparse
import copy
import gc
import time

import torch
from common import header, random_llama, row, start
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.models.llama import modeling_llama

import hf_w8a8
from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.generation import mixin
from hf_w8a8.generation.batching import FastBatching

GREEDY = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0, max_new_tokens=256)
SEEDED = torch.Generator().manual_seed(0)
PROMPTS, ANSWERS = (torch.randint(32, most + 1, (256,), generator=SEEDED).tolist() for most in (1024, 256))

GRAPHS = {"use_cuda_graph": True, "kv_padding_interval_size": 4096}
STOCK_SETTINGS = [
    {"max_batch_tokens": 1024, "max_requests_per_batch": 64, "use_async_batching": True},
    {"max_batch_tokens": 512, "max_requests_per_batch": 32, "use_async_batching": True, **GRAPHS},
]


def serve(manager):
    prompts = [torch.randint(1, 128000, (length,)).tolist() for length in PROMPTS]
    begin = time.perf_counter()
    for prompt, tokens in zip(prompts, ANSWERS, strict=True):
        manager.add_request(prompt, max_new_tokens=tokens)
    results = [manager.get_result(timeout=120) for _ in prompts]
    seconds = time.perf_counter() - begin
    if sum(len(result.generated_tokens) for result in results) != sum(ANSWERS):
        raise RuntimeError(f"Requests failed: {next(result.error for result in results if result.error)}")
    return seconds


def measure(name, model, settings, rounds=2):
    options = ContinuousBatchingConfig(max_memory_percent=0.7, **settings)
    begin = time.perf_counter()
    with model.continuous_batching_context_manager(GREEDY, continuous_batching_config=options) as manager:
        set_up = time.perf_counter() - begin
        times = [serve(manager) for _ in range(rounds)]
    row(name, settings or "default", set_up, times[0], times[-1], round(sum(ANSWERS) / times[-1]))
    del manager
    gc.collect()
    torch.cuda.empty_cache()


def with_our_attention(model):
    """Stands in for flash attention, which gives the engine the same page table and graphs."""
    mixin.enable(model, None)
    mix_in(model, FastBatching)
    return model


def with_compiled_parts(model):
    """All but the attention itself, which the compiler cannot enter."""
    modeling_llama.apply_rotary_pos_emb = torch.compile(modeling_llama.apply_rotary_pos_emb, dynamic=True)
    for layer in model.model.layers:
        for part in (layer.input_layernorm, layer.post_attention_layernorm, layer.mlp):
            part.compile(dynamic=True)
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--stock", type=int, nargs="*", default=range(len(STOCK_SETTINGS)), help="which settings to try"
    )
    arguments = parser.parse_args()

    start("cuda")
    bf16 = random_llama()
    title = f"{sum(PROMPTS)} tokens of prompts, {sum(ANSWERS)} new tokens"
    header(title, "", "settings", "set-up (s)", "first time (s)", "second time (s)", "new tokens/s")
    measure("hf_w8a8", hf_w8a8.quantize(copy.deepcopy(bf16)), {})
    for settings in (STOCK_SETTINGS[index] for index in arguments.stock):
        measure("bf16", bf16, settings, rounds=2 if settings.get("use_cuda_graph") else 1)
    measure("bf16 with our attention", with_our_attention(bf16), {})
    measure("bf16 with our attention, compiled", with_compiled_parts(bf16), {"use_cuda_graph": (False, True)})
