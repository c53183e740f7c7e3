"""A LoRA training step on the Llama-3-8B shape with random weights, beside the same step on bf16."""

import argparse
import copy

import peft
import torch
from common import header, in_turns, print_profile, random_llama, row, start, wall_timer

import hf_w8a8

BATCH, TOKENS = 4, 1024


def step_of(model):
    """Rank 16 on all linear layers, with gradient checkpointing, autocast and AdamW."""
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).train()
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4, fused=True)
    ids = torch.randint(1, 128000, (BATCH, TOKENS), device="cuda")

    @torch.enable_grad()
    def step():
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def peak_of(step, model):
    """The model's own bytes, and the most that a step adds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (model.get_memory_footprint() + torch.cuda.max_memory_allocated() - before) / 2**30


def measure(bf16, profiles):
    models = {"hf_w8a8": hf_w8a8.quantize(copy.deepcopy(bf16)), "bf16": bf16}
    steps = {name: step_of(model) for name, model in models.items()}
    times = in_turns({name: wall_timer(step, "cuda") for name, step in steps.items()}, rounds=5)
    header(f"A step on {BATCH} x {TOKENS} tokens", "", "ms", "peak (GiB)")
    for name, step in steps.items():
        row(name, times[name].shown(), peak_of(step, models[name]))
        if profiles:
            print_profile(step, 16)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true")
    profiles = parser.parse_args().profile
    start("cuda")
    measure(random_llama(), profiles)
