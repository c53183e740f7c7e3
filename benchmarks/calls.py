"""Short prompts, turns, padded batches, beams, speculation, a user's loop, LoRA and sampling, beside eager bf16.

The shapes are Llama-3-8B's, Llama-3.2-1B's for the draft and Qwen3-0.6B's, with random weights. Needs peft.
"""

import argparse
import copy
import functools

import peft
import torch
from common import (
    call_of,
    compare,
    generator,
    llama_3_1b,
    llama_3_8b,
    qwen_3_small,
    random_model,
    start,
    wall_milliseconds,
    wall_timer,
)

import hf_w8a8
from hf_w8a8.compat.cache import CACHE

OURS, EAGER = "hf_w8a8", "bf16"
SECTIONS = ("prompts", "turn", "padded", "beams", "lookup", "draft", "own_loop", "small", "lora")


def counting(config):
    """Random weights accept no guess. With a large embedding, and a head that is the embedding moved by one row, a
    model answers each token with the next in the vocabulary, at the same cost."""
    model = random_model(config)
    model.lm_head.weight.copy_(model.get_input_embeddings().weight.roll(1, 0))
    model.get_input_embeddings().weight.mul_(1000)
    return model


def pair(bf16):
    return {OURS: hf_w8a8.quantize(copy.deepcopy(bf16)), EAGER: bf16}


def warm_timer(call):
    """From the third call on."""
    call()
    return wall_timer(call, "cuda")


def rate_timer(generate, tokens, first=8):
    """Tokens a second, from the time that `tokens` more of them add to a call."""
    long, short = (warm_timer(functools.partial(generate, count)) for count in (first + tokens, first))
    return lambda: 1000 * tokens / (long() - short())


def compare_rates(title, models, generator_of, tokens=96, first=8):
    counts = {OURS: tokens, EAGER: tokens // 4}
    measures = {name: rate_timer(generator_of(model), counts[name], first) for name, model in models.items()}
    return compare(title, "tokens/s", measures, 3, OURS)


def compare_first_tokens(title, models, length):
    measures = {name: warm_timer(call_of(model, 1, length, 1)) for name, model in models.items()}
    compare(f"{title}first token after {length}", "ms", measures, 9, OURS)


def continuing(model, prompt, **options):
    return lambda tokens: model.generate(prompt[None].cuda(), max_new_tokens=tokens, **options)


def prompts(models):
    for length in (128, 512):
        compare_first_tokens("The ", models, length)


def turn(models):
    def timer(model):
        chat = torch.randint(1, 128000, (1, 2088), device="cuda")

        def measure():
            cache = model.generate(chat[:, :2048], max_new_tokens=1, return_dict_in_generate=True)[CACHE]
            return wall_milliseconds(lambda: model.generate(chat, max_new_tokens=1, **{CACHE: cache}), "cuda")

        measure(), measure()
        return measure

    compare("The next turn, 40 tokens onto 2048", "ms", {name: timer(model) for name, model in models.items()}, 7, OURS)


def padded(models):
    mask = (torch.arange(1024) >= torch.linspace(0, 768, 16)[:, None]).long().cuda()
    ids = torch.randint_like(mask, 1, 128000) * mask
    calls = {
        name: functools.partial(model.generate, ids, attention_mask=mask, max_new_tokens=1)
        for name, model in models.items()
    }
    calls["hf_w8a8, as many tokens without padding"] = call_of(models[OURS], 16, 640, 1)
    compare("16 prompts of 256 to 1024 tokens", "ms", {name: warm_timer(call) for name, call in calls.items()}, 5, OURS)


def beams(models):
    compare_rates("4 beams", models, lambda model: functools.partial(generator(model, 1, 512), num_beams=4))


def lookup(models):
    """Each token of the answer is in the prompt, so each round guesses five."""
    ids = torch.arange(1000, 1511)
    for title, order, tokens in (("no guess is right", ids.flip(0), 96), ("the answer copies the prompt", ids, 288)):
        prompt = torch.cat([order, ids[:1]])
        generator_of = functools.partial(continuing, prompt=prompt, prompt_lookup_num_tokens=5)
        assert generator_of(models[OURS])(64)[0, 512:].tolist() == ids[1:65].tolist()
        compare_rates(f"Prompt lookup, where {title}", models, generator_of, tokens, first=12)


def draft(models):
    """Every guess is right, so a round of `guesses` gives one token more."""
    ours, small, prompt = models[OURS], hf_w8a8.quantize(counting(llama_3_1b())), torch.arange(1000, 1512)
    rates = [rate_timer(continuing(model, prompt), 96) for model in (ours, small)]
    for guesses in (5, 20):
        small.generation_config.update(num_assistant_tokens=guesses, num_assistant_tokens_schedule="constant")
        rate = rate_timer(continuing(ours, prompt, assistant_model=small), 12 * (guesses + 1), 2 * (guesses + 1))
        measures = {
            OURS: lambda guesses=guesses, rate=rate: 1000 * (guesses + 1) / rate(),
            "its steps, each timed alone": lambda guesses=guesses: 1000 / rates[0]() + 1000 * guesses / rates[1](),
        }
        compare(f"A round with {guesses} guesses of a 1B draft", "ms", measures, 3, OURS)


def own_loop(models):
    def loop(model, tokens):
        ids, cache = torch.randint(1, 128000, (1, 512), device="cuda"), None
        for _ in range(tokens):
            outputs = model(ids, **{CACHE: cache})
            ids, cache = outputs.logits[:, -1:].argmax(-1), outputs[CACHE]
            ids.item()  # as a check for the end would

    compare_rates("A user's own loop", models, lambda model: functools.partial(loop, model))


def small(_):
    models = pair(random_model(qwen_3_small()))
    compare_first_tokens("Qwen3-0.6B: the ", models, 128)
    greedy = generator(models[OURS], 1, 512)
    sampling = functools.partial(greedy, do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    measures = {
        OURS: rate_timer(sampling, 256),
        "with a repetition penalty": rate_timer(functools.partial(sampling, repetition_penalty=1.1), 256),
        "greedy": rate_timer(greedy, 256),
    }
    compare("Qwen3-0.6B: sampling", "tokens/s", measures, 5, OURS)


def lora(models):
    config = functools.partial(peft.LoraConfig, r=16, target_modules="all-linear", init_lora_weights=False)
    adapted = {name: peft.get_peft_model(model, config(task_type="CAUSAL_LM")).eval() for name, model in models.items()}
    compare_rates("LoRA of rank 16", adapted, lambda model: generator(model, 1, 512))
    compare_first_tokens("LoRA of rank 16: the ", adapted, 2048)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=SECTIONS)
    sections = parser.parse_args().sections
    start("cuda")
    both = pair(counting(llama_3_8b()))
    for section in sorted(sections, key=SECTIONS.index):  # LoRA changes the models
        globals()[section](both)
