"""Plain `generate` on the Llama-3-8B shape with random weights, beside its peers.

    python benchmarks/generate.py [--sections ...] [--json FILE]

Needs bitsandbytes, torchao, 16 GB of temporary disk and an 80 GB GPU. Compiling the peers takes minutes.
"""

import argparse
import copy
import gc
import json
import tempfile
from pathlib import Path

import torch
from common import header, in_turns, llama_3_8b, row, start, wall_timer
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, StaticCache

import hf_w8a8
from hf_w8a8.versions import CACHE

OURS, EAGER, COMPILED, BNB, FP8 = "hf_w8a8", "bf16", "bf16, compiled", "bitsandbytes INT8", "torchao FP8, compiled"
SECTIONS = ("prefill", "eager", "decode")


def generator(model, batch, length, tokens, **options):
    prompt = torch.randint(1, 128000, (batch, length), device="cuda")

    def call():
        if CACHE in options:
            options[CACHE].reset()
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, **options)

    return call


def rate_timer(model, batch, length, tokens, **options):
    """Tokens a second, from the time that `tokens` more of them add to a call."""
    long, short = (wall_timer(generator(model, batch, length, n, **options), "cuda") for n in (tokens + 4, 4))
    return lambda: 1000 * batch * tokens / (long() - short())


def report(results, title, unit, measures, rounds):
    figures = in_turns(measures, rounds)
    header(f"{title} ({unit})", "", "figure", "ours is faster by")
    for name, figure in figures.items():
        row(name, figure.shown(), figure / figures[OURS] if unit == "ms" else figures[OURS] / figure)
    results[title] = {"unit": unit, "figures": figures}


def quantized(model, **options):
    return hf_w8a8.quantize(copy.deepcopy(model), hf_w8a8.W8A8Config(**options))


def with_compiled_layers(model):
    for layer in model.model.layers:
        layer.compile(fullgraph=True, dynamic=False)
    return model


def prefill(results, ours, bf16, others):
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    fp8 = copy.deepcopy(bf16)
    quantize_(fp8.model, Float8DynamicActivationFloat8WeightConfig(granularity=PerRow()))
    calls = {name: generator(model, 1, 4096, 1) for name, model in ({OURS: ours, EAGER: bf16} | others).items()}
    # Without a cache, all layers share one compiled graph. It also spares these peers the work of filling one.
    for name, model in {COMPILED: copy.deepcopy(bf16), FP8: fp8}.items():
        calls[name] = generator(with_compiled_layers(model), 1, 4096, 1, use_cache=False)
    measures = {name: wall_timer(call, "cuda") for name, call in calls.items()}
    report(results, "First token after a prompt of 4096", "ms", measures, rounds=15)


def eager(results, ours, bf16, others):
    models = {OURS: ours, EAGER: bf16}
    measures = {name: wall_timer(generator(model, 1, 128, 1), "cuda") for name, model in models.items()}
    report(results, "First token after a prompt of 128", "ms", measures, rounds=15)
    for title, options in {"num_beams=3": {"num_beams": 3}, "disable_compile=True": {"disable_compile": True}}.items():
        measures = {name: rate_timer(model, 1, 512, 16, **options) for name, model in models.items()}
        report(results, f"Decoding with {title}, prompt 512", "tokens/s", measures, rounds=3)


def decode(results, ours, bf16, others):
    def peers(batch, length):
        # One static cache for all calls, so that the compiled step's graphs are recorded once.
        static = {CACHE: StaticCache(bf16.config, max_cache_len=length + 68)}
        measures = {COMPILED: rate_timer(bf16, batch, length, 64, **static), EAGER: rate_timer(bf16, batch, length, 32)}
        return measures | {name: rate_timer(model, batch, length, 8) for name, model in others.items()}

    int8_cache = quantized(bf16, kv_cache="int8")
    measures = {
        OURS: rate_timer(ours, 1, 512, 256),
        "hf_w8a8, sampling": rate_timer(ours, 1, 512, 256, do_sample=True),
        "hf_w8a8, INT8 cache": rate_timer(int8_cache, 1, 512, 256),
        "hf_w8a8, INT8 head": rate_timer(quantized(bf16, quantize_lm_head=True), 1, 512, 256),
    }
    report(results, "Decoding, batch 1, prompt 512", "tokens/s", measures | peers(1, 512), rounds=3)
    del measures
    torch.compiler.reset()  # a second shape would otherwise be compiled as a dynamic one
    measures = {OURS: rate_timer(int8_cache, 32, 2048, 128), "hf_w8a8, float cache": rate_timer(ours, 32, 2048, 128)}
    report(results, "Decoding, batch 32, prompt 2048", "tokens/s", measures | peers(32, 2048), rounds=3)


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
    with torch.device("cuda"):
        bf16 = AutoModelForCausalLM.from_config(llama_3_8b(), dtype=torch.bfloat16).eval()
    bf16.generation_config.update(eos_token_id=128001, pad_token_id=0)
    ours, results = quantized(bf16), {}
    others = {} if arguments.without_bitsandbytes else {BNB: with_bitsandbytes(bf16)}
    for section in arguments.sections:
        globals()[section](results, ours, bf16, others)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
