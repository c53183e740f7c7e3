"""`chat` about one 490-pixel image, on the XComposer2-VL-7B shape with random weights. Needs an 80 GB GPU.

The peers are the same class in bf16, since the authors' code does not run on transformers 5.
"""

import argparse
import copy
import functools
import time

import torch
from common import Clock, compare, emptied, header, row, start, streamed_rate, wall_timer
from PIL import Image
from transformers import AutoConfig, AutoModel, AutoTokenizer, StaticCache

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.graphs.cache import caches, graphs_of

OURS, EAGER, COMPILED = "hf_w8a8, INT8 cache", "bf16", "bf16, compiled"
QUERY = "<ImageHere>Please describe this image in detail."


def random_xcomposer2():
    sizes = {"vocab_size": 92544, "intermediate_size": 14336, "num_key_value_heads": 8, "img_size": 490}
    rope = {"max_position_embeddings": 32768, "rope_theta": 1e6, "rope_scaling": {"type": "dynamic", "factor": 1.0}}
    config = AutoConfig.for_model("internlmxcomposer2", **sizes, **rope, bias=False, pad_token_id=2)
    with torch.device("cuda"):
        return AutoModel.from_config(config, dtype=torch.bfloat16).eval()


def chat_of(model, tokenizer):
    image = Image.effect_noise((490, 490), 64).convert("RGB")
    # Stop tokens that cannot be drawn: `min_new_tokens` would add work to each step that a real chat does not have.
    return functools.partial(model.chat, tokenizer, QUERY, image, eos_token_id=[10**6, 10**6 + 1])


def with_compiled_parts(model):
    """For one token. Without a cache all layers share one compiled graph, and the peer is spared filling one."""
    compiled = torch.compile(type(model.model.layers[0]).forward, fullgraph=True, dynamic=False)
    for layer in model.model.layers:
        layer.forward = lambda *args, layer=layer, **kwargs: compiled(layer, *args, **kwargs | {CACHE: None})
    model.vit.compile(dynamic=False, mode="reduce-overhead")
    return model


def streamed_first(chat):
    """Milliseconds until a streamer has the first of several tokens."""
    clock = Clock()
    torch.cuda.synchronize()
    begin = time.perf_counter()
    chat(max_new_tokens=3, streamer=clock)
    return 1000 * (clock[1] - begin)


def as_if_new(model, measure):
    graphs_of(model.model)._calls.clear()
    return measure()


def first_calls(model, chat):
    """What a prompt of a new size costs once the kernels are compiled, and what its graph holds."""
    timer = wall_timer(functools.partial(chat, max_new_tokens=1), "cuda")
    timer()
    del caches[model.model]
    header("Prompts of a new size", "call", "ms")
    for call in (1, 2, 3):
        row(call, timer())
    held = []
    for _ in range(2):
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
        caches.pop(model.model, None)
    print(f"\nThe prompt's graph holds {(held[0] - held[1]) / 2**30:.2f} GiB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="internlm/internlm-xcomposer2-vl-7b")
    parser.add_argument("--without-compiled", action="store_true", help="that peer takes minutes to get ready")
    arguments = parser.parse_args()

    start("cuda")
    tokenizer, bf16 = AutoTokenizer.from_pretrained(arguments.tokenizer), random_xcomposer2()
    models = {
        OURS: hf_w8a8.quantize(copy.deepcopy(bf16), hf_w8a8.W8A8Config(kv_cache="int8")),
        "hf_w8a8": hf_w8a8.quantize(copy.deepcopy(bf16)),
        EAGER: bf16,
    }
    header("Weights", "", "GiB", "of bf16")
    for name in (OURS, EAGER):
        size = models[name].get_memory_footprint()
        row(name, size / 2**30, f"{size / bf16.get_memory_footprint():.3f}")

    chats = {name: chat_of(model, tokenizer) for name, model in models.items()}
    rates = {name: functools.partial(streamed_rate, chat, 32 if name == EAGER else 256) for name, chat in chats.items()}
    rates[f"{OURS}, greedy"] = functools.partial(rates[OURS], do_sample=False)
    if not arguments.without_compiled:
        static = functools.partial(emptied, StaticCache(bf16.config, max_cache_len=1536))
        rates[COMPILED] = functools.partial(streamed_rate, chats[EAGER], 64, static)
        chats[COMPILED] = chat_of(with_compiled_parts(copy.deepcopy(bf16)), tokenizer)
    first_calls(models[OURS], chats[OURS])
    timers = {name: wall_timer(functools.partial(chat, max_new_tokens=1), "cuda") for name, chat in chats.items()}
    timers[f"{OURS}, at a streamer"] = functools.partial(streamed_first, chats[OURS])
    timers[f"{OURS}, no graph for the prompt"] = functools.partial(as_if_new, models[OURS], timers[OURS])
    for measure in (*timers.values(), *timers.values(), *rates.values()):  # some graphs are recorded on a later call
        measure()

    compare("First token, from the PIL image", "ms", timers, 21, OURS)
    compare("Decoding with chat's default sampling", "tokens/s", rates, 3, OURS)
