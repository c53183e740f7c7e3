"""Memory over 1000 calls of all kinds, with mixed batches, lengths and options. The Qwen2.5-0.5B shape. Needs peft."""

import random

import peft
import psutil
import torch
from common import header, qwen_2_5, qwen_2_5_small, random_model, row, start

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.graphs.cache import graphs_of


def call(model, draft, pick):
    """There are more kinds of pass than a model keeps graphs for."""
    kind = pick.choice(["plain", "plain", "turn", "beams", "lookup", "draft", "own loop"])
    batch = pick.choice([1, 1, 1, 2, 2, 3, 4, 8, 11, 32]) if kind == "plain" else 1
    length = pick.randint(1, min(2048, 8192 // batch))
    padding = torch.tensor([[0]] + [[pick.randrange(length)] for _ in range(batch - 1)])
    mask = (torch.arange(length) >= padding).long().cuda()
    tokens, cache = (
        torch.randint_like(mask, 1, 1000) * mask,
        hf_w8a8.Int8Cache(model.config) if pick.random() < 0.25 else None,
    )
    model.set_adapter(pick.choice(["first", "first", "first", "second"]))
    if kind == "own loop":
        for _ in range(pick.randint(1, 16)):
            outputs = model(tokens, **{CACHE: cache})
            tokens, cache = outputs.logits[:, -1:].argmax(-1), outputs[CACHE]
        return
    options = {
        "beams": {"num_beams": 4},
        "lookup": {"prompt_lookup_num_tokens": 5},
        "draft": {"assistant_model": draft},
    }.get(kind, {})
    options |= {
        "max_new_tokens": pick.randint(1, 16),
        "do_sample": pick.random() < 0.5,
        "return_dict_in_generate": True,
    }
    result = model.generate(tokens, attention_mask=mask, **options, **{CACHE: cache})
    if kind == "turn":
        model.generate(
            torch.cat([result.sequences, tokens[:, : pick.randint(1, 100)]], 1), **options, **{CACHE: result[CACHE]}
        )


def bytes_of_graphs():
    return sum(each["total_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] != (0, 0))


if __name__ == "__main__":
    start("cuda")
    model, pick = hf_w8a8.quantize(random_model(qwen_2_5_small())), random.Random(0)
    draft = hf_w8a8.quantize(random_model(qwen_2_5(896, 4864, 2, 14, 2, vocab_size=151936, tie_word_embeddings=True)))
    for name in ("first", "second"):
        model.add_adapter(peft.LoraConfig(init_lora_weights=False), name)
    model.eval()
    header("MiB", "calls", "allocated after them", "most reserved", "of graphs", "host's resident memory", "graphs")
    for hundred in range(10):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(100):
            call(model, draft, pick)
        on_gpu = torch.cuda.memory_allocated(), torch.cuda.max_memory_reserved(), bytes_of_graphs()
        sizes = (size >> 20 for size in (*on_gpu, psutil.Process().memory_info().rss))
        row(f"{100 * hundred + 1} to {100 * hundred + 100}", *sizes, len(graphs_of(model).captured))
