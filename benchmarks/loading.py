"""A Llama-3-8B shape with random weights on a GPU: memory while loading, prefill and decoding.

Needs bitsandbytes, 16 GB of temporary disk and 40 GB of GPU memory.
"""

import gc
import tempfile
import time

import torch
from common import header, in_turns, llama_3_8b, loading_bound, row, start, wall_timer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_w8a8 import W8A8Config

GIB = 2**30
NEW_TOKENS = 16


def load(folder, name, config):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved, begin = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="auto")
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved
    row(name, time.perf_counter() - begin, model.get_memory_footprint() / GIB, *(peak / GIB for peak in peaks))
    return model


def compare(title, models, call, rounds, per=1):
    times = in_turns({name: wall_timer(lambda m=model: call(m), "cuda") for name, model in models.items()}, rounds)
    header(title, "", "ms", "ours is faster by")
    for name, total in times.items():
        row(name, f"{total / per:.1f} ± {total.spread / per:.1f}", total / times["hf_w8a8"])


if __name__ == "__main__":
    start("cuda")
    configs = {"hf_w8a8": W8A8Config(), "bf16": None, "bitsandbytes INT8": BitsAndBytesConfig(load_in_8bit=True)}
    with tempfile.TemporaryDirectory() as folder:
        with torch.device("cuda"):
            original = AutoModelForCausalLM.from_config(llama_3_8b(), dtype=torch.bfloat16)
        original.save_pretrained(folder, max_shard_size="5GB")
        del original
        header("Loading; sizes in GiB", "", "seconds", "model", "peak allocated", "peak reserved")
        models = {name: load(folder, name, config) for name, config in configs.items()}

    ours = models["hf_w8a8"]
    bound = loading_bound(ours)
    print(f"\nOur bound (the model + 10% + twice its largest INT8 tensor in float32): {bound / GIB:.2f} GiB")

    prompt = torch.randint(0, 128000, (1, 4096), device="cuda")
    begin = time.perf_counter()
    ours.generate(prompt, max_new_tokens=2, pad_token_id=0)
    print(f"\nOur first `generate`, with whatever Triton has to compile: {time.perf_counter() - begin:.1f} s")
    compare("Prefill of 4096 tokens, eager", models, lambda model: model(prompt, logits_to_keep=1), rounds=9)
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    compare(
        f"A token of `generate`, eager: batch 1, prompt 512, {NEW_TOKENS} new tokens",
        models,
        lambda model: model.generate(prompt[:, :512], **options),
        rounds=3,
        per=NEW_TOKENS,
    )
