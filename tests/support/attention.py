"""The attention interface, without a model around it."""

from types import SimpleNamespace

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
