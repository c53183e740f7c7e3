"""Accuracy measures for the INT8 KV cache, for benchmarks/accuracy_cache.py and tests/test_accuracy.py."""

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from hf_w8a8 import Int8Cache
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.ops.reference import quantize_rows

# Channels of a head of 64. Rotary embeddings turn the pair (0, 32) fastest and (31, 63) slowest.
SPREAD, SLOWEST = (3, 17, 40, 62), (28, 30, 61, 63)


def key_bias(channels):
    return torch.zeros(64).index_put_((torch.tensor(channels),), torch.tensor([100.0, -50.0, 75.0, -100.0]))


def turned(bias, model, tokens):
    """What the model's rotary embedding makes of `bias` at each position."""
    cos, sin = model.model.rotary_emb(bias, torch.arange(tokens)[None])
    return (bias * cos + torch.cat([-bias[32:], bias[:32]]) * sin)[0]


def plant_in_projections(model, bias):
    """As in Qwen2. This makes another model, so compare it with itself."""
    for layer in model.model.layers:
        projection = layer.self_attn.k_proj
        projection.bias = torch.nn.Parameter(bias.repeat(projection.out_features // 64))


class PlainCache(DynamicCache):
    """The peer: a scale for each token and head, and nothing else."""

    def update(self, keys, values, index, *args, **kwargs):
        rounded = (torch.mul(*quantize_rows(states, rotate=False)) for states in (keys, values))
        return super().update(*rounded, index)


def biased(bias, kind=Int8Cache):
    """Holds the keys plus `bias` [tokens, 64] and takes it off again, so that only the rounding changes the model."""

    class Biased(kind):
        def update(self, keys, values, index, *args, **kwargs):
            held = self.get_seq_length(index)
            keys, values = super().update(keys + bias[held : held + keys.shape[2]], values, index)
            return keys - bias[: keys.shape[2]], values

    return Biased()


@torch.no_grad()
def log_probabilities(model, ids, cache=None, prompt=32):
    """All tokens after the prompt read the cache, their own entries included, as they do when decoded one by one."""
    parts = [ids] if cache is None else ids.split([prompt, ids.shape[1] - prompt], 1)
    return torch.cat([model(part, **{CACHE: cache}).logits.float().log_softmax(-1) for part in parts], 1)


def kl(expected, actual):
    """For a token, in 1e-3 nats."""
    return 1000 * F.kl_div(actual, expected, log_target=True, reduction="none").sum(-1).mean().item()
