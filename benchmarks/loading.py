"""Time and memory while loading: python benchmarks/loading.py [cuda|cpu].

On a GPU it is a Llama-3-8B shape with random weights, and needs bitsandbytes, 16 GB of temporary disk and 40 GB of GPU
memory. On a CPU it is SmolLM2-360M.
"""

import gc
import sys
import tempfile
import time

import torch
from common import compare, header, loading_bound, random_llama, row, start, wall_timer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from hf_w8a8 import W8A8Config

GIB = 2**30
OURS = {"hf_w8a8": W8A8Config(), "hf_w8a8, smooth=False": W8A8Config(smooth=False)}


def load(folder, name, config):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved, begin = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), time.perf_counter()
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="auto")
    torch.cuda.synchronize()
    peaks = torch.cuda.max_memory_allocated() - allocated, torch.cuda.max_memory_reserved() - reserved
    row(name, time.perf_counter() - begin, model.get_memory_footprint() / GIB, *(peak / GIB for peak in peaks))
    return loading_bound(model) if name in OURS else None


def on_a_gpu():
    with tempfile.TemporaryDirectory() as folder:
        random_llama().save_pretrained(folder, max_shard_size="5GB")
        header("Loading; sizes in GiB", "", "seconds", "model", "peak allocated", "peak reserved")
        bound, *_ = [load(folder, name, config) for name, config in (OURS | {"bf16": None}).items()]
        print(f"Our bound (the model + 10% + twice its largest INT8 tensor in float32): {bound / GIB:.2f} GiB")
        load(folder, "bitsandbytes INT8", BitsAndBytesConfig(load_in_8bit=True))


def on_a_cpu(dtype, name="HuggingFaceTB/SmolLM2-360M-Instruct"):
    def loader(config):
        return lambda: AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, quantization_config=config, use_kernels=False
        )

    original, ids = loader(None)(), torch.randint(40000, (1, 512))
    calls = {title: loader(config) for title, config in OURS.items()}
    calls["one pass of the float model over 512 tokens"] = lambda: original(ids)
    compare(
        f"Loading in {dtype}", "ms", {title: wall_timer(call, "cpu") for title, call in calls.items()}, 2, "hf_w8a8"
    )


if __name__ == "__main__":
    start(device := "".join(sys.argv[1:]) or "cuda")
    if device == "cuda":
        on_a_gpu()
    else:
        on_a_cpu(torch.float32)
        on_a_cpu(torch.bfloat16)
