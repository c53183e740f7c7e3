"""Tokens a second through plain `generate`, on the Llama-3-8B shape with random weights, beside the peers.

Needs bitsandbytes, 16 GB of temporary disk and an 80 GB GPU. Compiling the peer takes minutes for each batch size, so
three processes get ready side by side. They are then measured one after another, while the others wait.
"""

import argparse
import functools
import gc
import json
import multiprocessing
import tempfile
from pathlib import Path

import torch
from common import emptied, generator, header, in_turns, random_llama, row, start, streamed_rate
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, StaticCache

from hf_w8a8 import Int8Cache, W8A8Config

ONE, MANY = (1, 512), (32, 2048)  # batch and prompt


def rate(model, shape, tokens, new_cache=None, **options):
    return shape[0] * streamed_rate(generator(model, *shape), tokens, new_cache, **options)


def bf16(shape):
    model = random_llama()
    # One static cache for all calls, so that the compiled step's graphs are recorded once.
    static = functools.partial(emptied, StaticCache(model.config, max_cache_len=shape[1] + 72))
    rate(model, (shape[0], 8), 1, static)
    compiled, eager = functools.partial(rate, model, shape, 64, static), functools.partial(rate, model, shape, 32)
    return {shape: {"bf16, compiled": compiled, "bf16": eager}}


def int8(with_bitsandbytes):
    with tempfile.TemporaryDirectory() as folder:
        random_llama().save_pretrained(folder, max_shard_size="5GB")
        gc.collect()
        torch.cuda.empty_cache()
        load = functools.partial(AutoModelForCausalLM.from_pretrained, folder, device_map="cuda")
        ours, with_head = (load(quantization_config=W8A8Config(quantize_lm_head=head)) for head in (False, True))
        others = {}
        if with_bitsandbytes:
            others["bitsandbytes INT8"] = load(quantization_config=BitsAndBytesConfig(load_in_8bit=True)), 8, {}
    int8_cache = {"new_cache": lambda: Int8Cache(ours.config)}
    cases = {
        ONE: {
            "hf_w8a8": (ours, 256, {}),
            "hf_w8a8, sampling": (ours, 256, {"do_sample": True}),
            "hf_w8a8, INT8 cache": (ours, 256, int8_cache),
            "hf_w8a8, INT8 head": (with_head, 256, {}),
            **others,
        },
        MANY: {
            "hf_w8a8": (ours, 128, {}),
            "hf_w8a8, INT8 cache": (ours, 128, int8_cache),
            **others,
        },
    }
    measures = {shape: {} for shape in cases}
    for shape, contenders in cases.items():
        for name, (model, tokens, options) in contenders.items():
            rate(model, (shape[0], 8), 1, **options)
            measures[shape][name] = functools.partial(rate, model, shape, tokens, **options)
    return measures


def work(prepare, parent):
    start("cuda")
    measures = prepare()
    torch.cuda.empty_cache()
    parent.send("ready")
    parent.recv()
    for shape, contenders in measures.items():
        parent.send([(shape, name, float(rate), rate.shown()) for name, rate in in_turns(contenders, rounds=3).items()])
    parent.send(None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the figures here, for chart.py")
    parser.add_argument("--without-bitsandbytes", action="store_true")
    arguments = parser.parse_args()
    file, ours = arguments.json, functools.partial(int8, not arguments.without_bitsandbytes)

    context, workers, results = multiprocessing.get_context("spawn"), [], {}
    for prepare in (functools.partial(bf16, ONE), functools.partial(bf16, MANY), ours):
        pipe, other_end = context.Pipe()
        workers.append((context.Process(target=work, args=(prepare, other_end)), pipe))
        workers[-1][0].start()
        other_end.close()
    for _, pipe in workers:
        pipe.recv()

    header("Tokens a second", "batch, prompt", "", "figure")
    for process, pipe in workers:
        pipe.send("go")
        while figures := pipe.recv():
            for shape, name, figure, shown in figures:
                row(shape, name, shown)
                title = "Decoding, batch {}, prompt {}".format(*shape)
                results.setdefault(title, {"unit": "tokens/s", "figures": {}})["figures"][name] = figure
        process.join()  # its memory is needed next
    if file:
        file.write_text(json.dumps(results, indent=1))
