"""While a step is captured, attention modules that we do not fuse get handles in place of keys and values."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import BIAS, Cached, Dense, Problem
from hf_w8a8.attention.stock import sdpa_without_cudnn
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.cross import CrossHandle
from hf_w8a8.kv_cache.layer import MAX_GROUP
from hf_w8a8.kv_cache.table import Handle


@contextlib.contextmanager
def serving_handles(implementation: str) -> Iterator[None]:
    """Lets attention modules that we do not fuse reach our kernel. Calls with real keys stay with torch."""
    if implementation not in ALL_ATTENTION_FUNCTIONS:  # eager attention belongs to each model
        yield
        return
    stock, was_local = ALL_ATTENTION_FUNCTIONS[implementation], implementation in ALL_ATTENTION_FUNCTIONS._local_mapping

    def attention(module: nn.Module, query: torch.Tensor, key: Any, value: Any, *rest: Any, **options: Any) -> Any:
        if not isinstance(key, Handle):
            if len(rest) == 1 and options.get(BIAS) is not None and not options.get("dropout"):
                problem = Problem(module, query, Dense(key, value), rest[0], options, implementation=implementation)
                if (out := sdpa_without_cudnn(problem)) is not None:
                    return out.unflatten(-1, (query.shape[1], -1)), None
            return stock(module, query, key, value, *rest, **options)
        layer, (mask,) = key.layer, rest or (options.pop("attention_mask"),)
        known = {"position_ids", "token_type_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw"}
        if isinstance(key, CrossHandle) and torch.is_tensor(options.get(BIAS)) and options[BIAS].shape[-1] == 1:
            del options[BIAS]  # the same for all keys, so the softmax undoes it
        further = [name for name, option in options.items() if torch.is_tensor(option) and name not in known]
        if not layer.is_blank(mask) or value.layer is not layer or further or options.get("dropout"):
            raise Uncapturable(f"its attention takes {further[0] if further else 'a mask or values of its own'}")
        kv_shape = key.kv_shape
        if not kv_shape.has_kernels_for(query):
            raise Uncapturable(f"its queries differ from its keys, or more than {MAX_GROUP} heads share those")
        out = attend(Problem(module, query, Cached(layer, key.cache_ref, kv_shape), None, options))
        return out.unflatten(-1, (query.shape[1], -1)), None

    ALL_ATTENTION_FUNCTIONS[implementation] = attention
    try:
        yield
    finally:
        if was_local:
            ALL_ATTENTION_FUNCTIONS[implementation] = stock
        else:
            del ALL_ATTENTION_FUNCTIONS[implementation]
