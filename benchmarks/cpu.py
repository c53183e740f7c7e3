"""SmolLM2-135M on the CPU against float32. With --random-weights it needs no download."""

import argparse
import copy

import torch
from common import header, in_turns, row, start, wall_timer
from transformers import AutoModelForCausalLM, LlamaConfig

import hf_w8a8
from hf_w8a8.ops import cpu

NEW_TOKENS = 16


def float_model(random_weights):
    if not random_weights:
        return AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    config = LlamaConfig(**sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    return AutoModelForCausalLM.from_config(config).eval()


def add_path_options(parser):
    parser.add_argument("--without-extension", action="store_true", help="as if the C extension were not built")
    parser.add_argument("--instructions", choices=cpu.instruction_sets(), help="in place of the fastest")
    return parser


def choose_path(arguments):
    cpu.EXTENSION_IS_BUILT &= not arguments.without_extension
    if arguments.instructions:
        cpu.instruction_sets = lambda: [arguments.instructions]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--random-weights", action="store_true")
    choose_path(arguments := add_path_options(parser).parse_args())

    start("cpu")
    original = float_model(arguments.random_weights)
    models = {"float32": original, "int8": hf_w8a8.quantize(copy.deepcopy(original))}
    prompt = torch.randint(3, 49152, (1, 256))
    options = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}
    jobs = {
        "prefill of 256 tokens": lambda model: model(prompt, logits_to_keep=1),
        f"generating {NEW_TOKENS} tokens": lambda model: model.generate(prompt[:, :1], **options),
    }
    header(hf_w8a8.summary(models["int8"]).layers[0].path, "ms", "float32", "ours", "time / float32")
    for title, job in jobs.items():
        timers = {name: wall_timer(lambda job=job, model=model: job(model), "cpu") for name, model in models.items()}
        times = in_turns(timers, rounds=10)
        row(title, times["float32"].shown(), times["int8"].shown(), times["int8"] / times["float32"])
