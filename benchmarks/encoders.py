"""Text encoders and encoder-decoders on a GPU, beside eager and compiled bf16. Published shapes, random weights."""

import argparse
import copy
import functools

import torch
import transformers as t
from common import header, in_turns, print_profile, qwen_3_small, row, start, wall_timer

import hf_w8a8

NEW_TOKENS, ONE_QUERY = 32, "32 tokens"


def bert(width, layers, heads):
    return t.BertConfig(
        hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers, num_attention_heads=heads
    )


def whisper_large():
    sizes = {"layers": 32, "attention_heads": 20, "ffn_dim": 5120}
    both = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in sizes.items()}
    return t.WhisperConfig(**both, d_model=1280, num_mel_bins=128)


def flan_t5_xl():
    sizes = {"d_model": 2048, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
    return t.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)


MODELS = {
    "MiniLM": (t.AutoModel, lambda: bert(384, 6, 12)),
    "BERT-large": (t.AutoModel, lambda: bert(1024, 24, 16)),
    "ModernBERT": (t.AutoModel, t.ModernBertConfig),
    "Qwen3-Embedding": (t.AutoModel, qwen_3_small),
    "Whisper-large": (t.AutoModelForSpeechSeq2Seq, whisper_large),
    "Flan-T5-XL": (t.AutoModelForSeq2SeqLM, flan_t5_xl),
}


def tokens(rows, shortest, longest, device):
    lengths = torch.linspace(longest, shortest, rows, device=device)[:, None]
    mask = (torch.arange(longest, device=device) < lengths).long()
    return {"input_ids": torch.randint(1000, 20000, mask.shape, device=device), "attention_mask": mask}


def encoding(model):
    """For each kind of call, those of eager and of compiled bf16, and ours."""
    model.config.use_cache = False
    contenders = model, torch.compile(model, mode="reduce-overhead", dynamic=False), quantized(model)
    for title, sizes in {ONE_QUERY: (1, 32, 32), "64 rows of 128 to 512": (64, 128, 512)}.items():
        inputs = tokens(*sizes, model.device)
        yield title, [functools.partial(each, **inputs) for each in contenders], contenders[-1]


def generating(model):
    """A static cache makes `generate` compile the steps."""
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    if model.config.model_type == "whisper":
        title, shape = "30 seconds", (1, model.config.num_mel_bins, 3000)
        options["input_features"] = torch.randn(shape, device=model.device, dtype=model.dtype)
    else:
        title, options = "512 tokens", options | tokens(1, 512, 512, model.device)
    ours, compiled = quantized(model), functools.partial(model.generate, cache_implementation="static")
    calls = [functools.partial(each, **options) for each in (model.generate, compiled, ours.generate)]
    yield f"{title} in, {NEW_TOKENS} tokens out", calls, ours


def quantized(model):
    return hf_w8a8.quantize(copy.deepcopy(model))


def last_of_a_series(timer):
    """The host's caches then hold this contender's code and modules, as in a busy server."""
    return [timer() for _ in range(10)][-1]


def figures_of(timers):
    times = in_turns(timers, rounds=9)
    return [f"{times[key]:.2f} ± {times[key].spread:.2f}" if key in times else "" for key in COLUMNS]


def measure(name, model, with_compiled, profiles):
    for title, (eager, compiled, ours), int8 in (generating if model.can_generate() else encoding)(model):
        calls = {"eager": eager, "ours": ours} | ({"compiled": compiled} if with_compiled else {})
        for call in [*calls.values()] * 2:  # graphs are captured on a later call than the first
            call()
        timers = {key: wall_timer(call, model.device.type) for key, call in calls.items()}
        summary = hf_w8a8.summary(int8)
        state = summary.fusion, summary.graphs if model.can_generate() else summary.text_graphs
        row(name, title, *figures_of(timers), *state)
        if title == ONE_QUERY:
            series = {key: functools.partial(last_of_a_series, timer) for key, timer in timers.items()}
            row(name, f"{title}, the tenth call in a row", *figures_of(series), *state)
        if profiles:
            print_profile(ours, 16)


COLUMNS = {"ours": "ours", "compiled": "bf16, compiled", "eager": "bf16"}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--without-compiled", action="store_true", help="compiling the peer takes minutes")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    start("cuda")
    header("ms", "model", "call", *COLUMNS.values(), "fused", "graphs")
    for name in arguments.models:
        auto, config = MODELS[name]
        with torch.device("cuda"):
            bf16 = auto.from_config(config(), dtype=torch.bfloat16).eval()
        measure(name, bf16, not arguments.without_compiled, arguments.profile)
        torch.compiler.reset()
