"""Decoding and the first token for other families than Llama's. Published shapes, random weights."""

import argparse
import functools
import gc
import time

import torch
import transformers as t
from common import (
    call_of,
    emptied,
    header,
    in_turns,
    llama_3_8b,
    print_profile,
    random_model,
    row,
    start,
    streamed_rate,
    wall_timer,
)

import hf_w8a8
from hf_w8a8.quantizer.fast_paths import switch_off, switch_on

LLAMA = {
    name: getattr(llama_3_8b(), name)
    for name in (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "vocab_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
}
NEMOTRON_H_8B = "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
LFM2_1B = {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
FAMILIES = {
    "granite": lambda: t.GraniteConfig(**LLAMA, residual_multiplier=0.22, attention_multiplier=1 / 128),
    "olmo3": lambda: t.Olmo3Config(**LLAMA | {"num_key_value_heads": 32, "intermediate_size": 11008}),
    "qwen3_5_text": t.Qwen3_5TextConfig,
    "qwen3_5_moe_text": lambda: t.Qwen3_5MoeTextConfig(num_hidden_layers=20),
    "gemma4_text": t.Gemma4TextConfig,
    "gpt_oss": lambda: t.GptOssConfig(num_hidden_layers=24, num_local_experts=32),
    "glm4_moe_lite": lambda: t.Glm4MoeLiteConfig(num_hidden_layers=24),
    "nemotron_h": lambda: t.NemotronHConfig(hybrid_override_pattern=NEMOTRON_H_8B),
    "lfm2": lambda: t.Lfm2Config(**LFM2_1B),
    "qwen3_vl": lambda: t.Qwen3VLConfig(
        text_config={"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
        vision_config={"out_hidden_size": 4096},
    ),
}


def build(config):
    if not hasattr(config, "vision_config"):
        return random_model(config)
    return random_model(config, t.AutoModelForImageTextToText)


def rate(model, tokens, new_cache=None):
    prompt = torch.randint(1, 50000, (1, 128), device="cuda")

    def generate(max_new_tokens, **options):
        model.generate(prompt, min_new_tokens=max_new_tokens, max_new_tokens=max_new_tokens, **options)

    measure = functools.partial(streamed_rate, generate, tokens, new_cache)
    measure()
    return measure


def compiled_rate(model):
    return rate(model, 64, functools.partial(emptied, t.StaticCache(model.config, max_cache_len=200)))


def first_token(model):
    """After 2048 tokens, or after one image of 64 x 64 patches and 30 tokens."""
    if not hasattr(config := model.config, "vision_config"):
        return call_of(model, 1, 2048, 1, vocabulary=50000)
    image = [config.vision_start_token_id, *[config.image_token_id] * 1024, config.vision_end_token_id]
    ids, patch = torch.tensor([[*range(1, 15), *image, *range(1, 15)]], device="cuda"), config.vision_config.patch_size
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "mm_token_type_ids": (ids == image[1]).int()}
    inputs |= {
        "pixel_values": torch.randn(4096, 6 * patch**2, device="cuda"),
        "image_grid_thw": ids.new_tensor([[1, 64, 64]]),
    }
    return functools.partial(model.generate, **inputs, max_new_tokens=1)


def figures(model, tokens, rounds):
    """Tokens a second, and milliseconds to the first token."""
    timer = wall_timer(first_token(model), "cuda")
    timer()  # a prompt's graph is captured on its second use
    return [in_turns({0: measure}, rounds)[0].shown() for measure in (rate(model, tokens), timer)]


def seconds_to_switch_on(model):
    """Inference and proof, with the rest of what loading does for the fast paths."""
    switch_off(model)
    begin = time.perf_counter()
    switch_on(model, hf_w8a8.W8A8Config())
    return time.perf_counter() - begin


def measure(name, model, compiled, profiles=False):
    """The float `model` is quantized in place, since a GPU could not hold both."""
    decoding, first = figures(model, 16, 3)
    compiled = in_turns({0: compiled}, 3)[0].shown() if compiled else ""
    vars(model).pop("_compiled_call", None)
    seconds = seconds_to_switch_on(hf_w8a8.quantize(model))
    ours = figures(model, 128, 5)
    row(name, ours[0], compiled, decoding, ours[1], first, seconds, hf_w8a8.summary(model).fusion)
    for call in (call_of(model, 1, 128, 101, vocabulary=50000), first_token(model)) if profiles else ():
        print_profile(call, 16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--without-compiled", action="store_true", help="compiling the peer takes minutes")
    parser.add_argument("--profile", action="store_true", help="of 100 steps, and of the first token")
    arguments = parser.parse_args()
    start("cuda")
    columns = "tokens/s", "bf16, compiled", "bf16", "first token (ms)", "bf16", "proof (s)", "fused"
    header("Batch 1. Decoding follows a prompt of 128.", "", *columns)
    for name in arguments.families:
        bf16 = build(FAMILIES[name]())
        measure(name, bf16, None if arguments.without_compiled else compiled_rate(bf16), arguments.profile)
        del bf16
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
