"""What the first `generate` of a process costs beyond later ones, on the Llama-3-8B shape with random weights."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
from common import header, random_llama, row, start

import hf_w8a8


def two_calls(kv_cache):
    model = hf_w8a8.quantize(random_llama(), hf_w8a8.W8A8Config(kv_cache=kv_cache or None))
    prompt = torch.randint(1, 128000, (1, 512), device="cuda")
    for _ in range(2):
        torch.cuda.synchronize()
        begin = time.perf_counter()
        model.generate(prompt, min_new_tokens=16, max_new_tokens=16).cpu()
        print(time.perf_counter() - begin)


def extra_seconds(kv_cache, folder):
    command = [sys.executable, __file__, "--child", kv_cache]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": folder}, text=True)
    first, second = map(float, output.split()[-2:])
    return first - second


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    if (child := parser.parse_args().child) is not None:
        two_calls(child)
    else:
        start("cuda")
        header("Extra seconds, prompt 512", "KV cache", "Triton's disk cache empty", "filled")
        for kv_cache in ("", "int8"):
            with tempfile.TemporaryDirectory() as folder:
                row(kv_cache or "float", extra_seconds(kv_cache, folder), extra_seconds(kv_cache, folder))
