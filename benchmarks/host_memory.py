"""Peak host memory while quantizing on load, on Linux: 8 layers of the Llama-3-8B shape, with random weights."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from common import header, llama_3_8b, loading_bound, row, start
from transformers import LlamaForCausalLM, logging

from hf_w8a8 import W8A8Config


def write(folder):
    logging.disable_progress_bar()
    config = llama_3_8b()
    config.num_hidden_layers, config.vocab_size = 8, 32000
    LlamaForCausalLM._from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def resident(kind):
    return int(re.search(rf"{kind}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


if __name__ == "__main__":
    start("cpu")
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        writer = multiprocessing.get_context("spawn").Process(target=write, args=(folder,))
        writer.start()
        writer.join()
        before = {kind: resident(kind) for kind in ("RssAnon", "RssFile")}
        peaks = dict(before)
        loading = pool.submit(LlamaForCausalLM.from_pretrained, folder, quantization_config=W8A8Config())
        while not loading.done():
            peaks = {kind: max(peak, resident(kind)) for kind, peak in peaks.items()}
            time.sleep(0.001)
        model = loading.result()

    header("GiB", "quantized model", "bound", "peak allocated", "peak of the file's mapped pages", "resident after")
    growth = [peaks[kind] - before[kind] for kind in before]
    after = sum(resident(kind) - before[kind] for kind in before)
    row(*(count / 2**30 for count in (model.get_memory_footprint(), loading_bound(model), *growth, after)))
