"""The first token after a long prompt, and after one of a new length. The Llama-3-8B shape, with random weights.

Needs bitsandbytes, torchao, 16 GB of temporary disk and an 80 GB GPU.
"""

import argparse
import copy
import functools
import gc
import json
import tempfile
import time
from pathlib import Path

import torch
from common import call_of, compare, print_profile, random_llama, start, wall_timer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import hf_w8a8

OURS, EAGER, COMPILED, BNB, FP8 = "hf_w8a8", "bf16", "bf16, compiled", "bitsandbytes INT8", "torchao FP8, compiled"
SECTIONS = ("prefill", "lengths")


def report(results, title, unit, measures, rounds):
    results[title] = {"unit": unit, "figures": compare(title, unit, measures, rounds, OURS)}


def with_compiled_layers(model):
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    return model


def prefill(results, ours, bf16, others):
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    fp8 = copy.deepcopy(bf16)
    quantize_(fp8.model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    calls = {name: call_of(model, 1, 4096, 1) for name, model in ({OURS: ours, EAGER: bf16} | others).items()}
    # Without a cache, all layers share one compiled graph. It also spares these peers the work of filling one.
    for name, model in {COMPILED: copy.deepcopy(bf16), FP8: fp8}.items():
        calls[name] = call_of(with_compiled_layers(model), 1, 4096, 1, use_cache=False)
    measures = {name: wall_timer(call, "cuda") for name, call in calls.items()}
    report(results, "First token after a prompt of 4096", "ms", measures, rounds=15)
    rested = {name: functools.partial(after_a_pause, measure) for name, measure in measures.items()}
    report(results, "First token after a prompt of 4096 and a pause", "ms", rested, rounds=9)
    print_profile(calls[OURS])


def after_a_pause(measure):
    """Without one, the contender before has used up the card's power budget."""
    time.sleep(0.1)
    return measure()


def at_new_lengths(model, length):
    """Each call's prompt is one token shorter than the last."""
    calls = iter([call_of(model, 1, length - index, 1) for index in range(1, 20)])
    return wall_timer(lambda: next(calls)(), "cuda")


def lengths(results, ours, bf16, others):
    for length in (4096, 512):
        measures = {OURS: at_new_lengths(ours, length), EAGER: at_new_lengths(bf16, length)}
        report(results, f"First token after a prompt of a new length, just under {length}", "ms", measures, rounds=9)


def with_bitsandbytes(model):
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="5GB")
        config = BitsAndBytesConfig(load_in_8bit=True)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cuda")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--without-bitsandbytes", action="store_true")
    parser.add_argument("--json", type=Path, help="write the figures here, for chart.py")
    arguments = parser.parse_args()

    start("cuda")
    bf16 = random_llama()
    ours, results = hf_w8a8.quantize(copy.deepcopy(bf16)), {}
    others = {} if arguments.without_bitsandbytes else {BNB: with_bitsandbytes(bf16)}
    for section in arguments.sections:
        globals()[section](results, ours, bf16, others)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
