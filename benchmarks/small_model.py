"""Decoding at batch 1 on the Qwen2.5-0.5B shape with random weights, where the host is the usual limit."""

import copy
import functools

from common import compare, emptied, generator, qwen_2_5_small, random_model, start, streamed_rate
from transformers import LogitsProcessor, StaticCache

import hf_w8a8


class UsersOwn(LogitsProcessor):
    def __call__(self, tokens, scores):
        return scores


def rate(model, tokens, new_cache=None, **options):
    measure = functools.partial(streamed_rate, generator(model, 1, 512), tokens, new_cache, **options)
    measure()
    return measure


if __name__ == "__main__":
    start("cuda")
    bf16 = random_model(qwen_2_5_small())
    ours = hf_w8a8.quantize(copy.deepcopy(bf16))
    static = functools.partial(emptied, StaticCache(bf16.config, max_cache_len=512 + 136))
    measures = {
        "hf_w8a8": rate(ours, 256),
        "hf_w8a8, with a user's logits processor": rate(ours, 128, logits_processor=[UsersOwn()]),
        "bf16, compiled": rate(bf16, 128, static),
        "bf16": rate(bf16, 16),
    }
    compare("Decoding, batch 1, prompt 512", "tokens/s", measures, 5, "hf_w8a8")
