"""The all-INT8 decoder beside float16, on the OPT-13B shape with random weights. Needs an 80 GB GPU."""

import argparse
import copy
import functools
import time

import torch
from common import compare, emptied, header, row, start, streamed_rate, wall_timer
from transformers import AutoModelForCausalLM, OPTConfig, StaticCache

from hf_w8a8 import W8A8Config, calibrate, quantize

OURS, DEFAULT, EAGER, COMPILED = "all INT8", "W8A8Config()", "fp16", "fp16, compiled"


def random_opt():
    config = OPTConfig(hidden_size=5120, ffn_dim=20480, num_hidden_layers=40, num_attention_heads=40)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float16).eval()


def all_int8(model):
    begin = time.perf_counter()
    calibration = calibrate(model)
    print(f"Calibrating on random tokens took {time.perf_counter() - begin:.0f} s")
    return quantize(copy.deepcopy(model), W8A8Config(activations="static", rotate=False, calibration=calibration))


def forward(model, **options):
    return wall_timer(functools.partial(model, torch.randint(3, 50000, (4, 512), device="cuda"), **options), "cuda")


def prefill(models, compiles):
    padded = (torch.arange(512, device="cuda") >= torch.tensor([[0], [30], [60], [90]], device="cuda")).long()
    for title, options in {"": {}, ", padded on the left": {"attention_mask": padded}}.items():
        measures = {name: forward(model, **options) for name, model in models.items()}
        if compiles and not options:
            # The layers share their weights with the eager model, and without a cache, one compiled graph.
            compiled = copy.deepcopy(models[EAGER], {id(tensor): tensor for tensor in models[EAGER].parameters()})
            for layer in compiled.model.decoder.layers:
                layer.compile(fullgraph=True, dynamic=False)
            measures[COMPILED] = forward(compiled, use_cache=False)
        compare(f"A forward pass over 4 x 512 tokens{title}", "ms", measures, 15, OURS)


def rate(model, tokens, new_cache=None):
    prompt = torch.randint(3, 50000, (1, 512), device="cuda")

    def generate(max_new_tokens, **options):
        model.generate(prompt, min_new_tokens=max_new_tokens, max_new_tokens=max_new_tokens, **options)

    streamed_rate(generate, 1, new_cache)
    return functools.partial(streamed_rate, generate, tokens, new_cache)


def decode(models, compiles):
    measures = {name: rate(model, 64) for name, model in models.items()}
    if compiles:
        cache = StaticCache(models[EAGER].config, max_cache_len=512 + 72)
        measures[COMPILED] = rate(models[EAGER], 64, functools.partial(emptied, cache))
    compare("Decoding, batch 1, prompt 512", "tokens/s", measures, 5, OURS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--without-compiled", action="store_true", help="leave out the peers that take minutes to compile"
    )
    compiles = not parser.parse_args().without_compiled

    start("cuda")
    fp16 = random_opt()
    models = {OURS: all_int8(fp16), DEFAULT: quantize(copy.deepcopy(fp16)), EAGER: fp16}
    header("Weights", "", "GiB", "share")
    for name, model in models.items():
        row(
            name,
            model.get_memory_footprint() / 2**30,
            f"{model.get_memory_footprint() / fp16.get_memory_footprint():.3f}",
        )
    prefill(models, compiles)
    decode(models, compiles)
