"""A Llama-3-8B shape with random weights on a GPU: time and memory while loading.

Needs bitsandbytes, 16 GB of temporary disk and 40 GB of GPU memory.
"""

import gc
import tempfile
import time

import torch
from common import header, loading_bound, random_llama, row, start
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_w8a8 import W8A8Config

GIB = 2**30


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


if __name__ == "__main__":
    start("cuda")
    configs = {"hf_w8a8": W8A8Config(), "bf16": None, "bitsandbytes INT8": BitsAndBytesConfig(load_in_8bit=True)}
    with tempfile.TemporaryDirectory() as folder:
        random_llama().save_pretrained(folder, max_shard_size="5GB")
        header("Loading; sizes in GiB", "", "seconds", "model", "peak allocated", "peak reserved")
        models = {name: load(folder, name, config) for name, config in configs.items()}

    ours = models["hf_w8a8"]
    bound = loading_bound(ours)
    print(f"\nOur bound (the model + 10% + twice its largest INT8 tensor in float32): {bound / GIB:.2f} GiB")
