"""The attention interface, without a model around it."""

from types import SimpleNamespace

import torch

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Cached, Problem


def attend_to_cache(queries, layer, cache_ref, kv_shape, mask, implementation, options):
    """`queries` are one token's [batch, heads, size], or [batch, heads, tokens, size]."""
    module = SimpleNamespace(config=SimpleNamespace(_attn_implementation=implementation))
    return attend(
        Problem(
            module,
            queries if queries.ndim == 4 else queries[:, :, None],
            Cached(layer, cache_ref, kv_shape),
            mask,
            options,
        )
    )


def exact_attention(queries, keys, values, bias, scaling, softcap, sinks=None):
    """Of one token, in float64 on the CPU. A query that sees no key gets zeros."""
    group = queries.shape[1] // keys.shape[1]
    keys, values = (tensor.cpu().double().repeat_interleave(group, 1) for tensor in (keys, values))
    scores = torch.einsum("bhd,bhtd->bht", queries.cpu().double(), keys) * scaling
    scores = (softcap * (scores / softcap).tanh() if softcap else scores) + bias.cpu()[:, None]
    more = scores.new_full((1,), -1e300) if sinks is None else sinks.cpu().double()
    weights = torch.cat([scores, more[:, None].expand(*scores.shape[:2], 1)], 2).softmax(2)[..., :-1]
    return torch.einsum("bht,bhtd->bhd", weights, values).flatten(1)[:, None]
