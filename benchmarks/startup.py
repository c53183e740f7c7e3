"""What a process's first calls cost beyond later ones. Real shapes, random weights."""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

import torch
from common import generator, header, random_llama, row, start, wall_milliseconds
from vision import TOWERS, inputs_for

import hf_w8a8


def language_model(kv_cache):
    model = hf_w8a8.quantize(random_llama(), hf_w8a8.W8A8Config(kv_cache=kv_cache))
    return functools.partial(generator(model, 1, 512), 16)


def tower(name):
    with torch.device("cuda"):
        model = hf_w8a8.quantize(TOWERS[name][0]().to(torch.bfloat16).eval())
    return functools.partial(model, *inputs_for(model, 1, 448))


CASES = {
    "Llama-3-8B": functools.partial(language_model, None),
    "Llama-3-8B, INT8 cache": functools.partial(language_model, "int8"),
    "InternViT-300M": functools.partial(tower, "internvit-300m"),
    "Qwen2.5-VL-7B's tower": functools.partial(tower, "qwen2.5-vl"),
}


def three_calls(call):
    for _ in range(3):
        print(wall_milliseconds(call, "cuda") / 1000)


def extra_seconds(case, folder):
    """Of a new process's first call and its second, over its third."""
    command = [sys.executable, __file__, "--child", case]
    output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": folder}, text=True)
    first, second, third = map(float, output.split()[-3:])
    return first - third, second - third


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    child = parser.parse_args().child
    start("cuda")
    if child:
        three_calls(CASES[child]())
    else:
        header("Extra seconds", "", "first call, Triton's disk cache empty", "filled", "second call")
        for case in CASES:
            with tempfile.TemporaryDirectory() as folder:
                row(case, extra_seconds(case, folder)[0], *extra_seconds(case, folder))
