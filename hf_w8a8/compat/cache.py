"""How a release of transformers hands its KV cache around. Each answer comes from the interface that it concerns."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from transformers import GenerationMixin


@functools.cache
def cache_keyword(function: Callable[..., Any]) -> str:
    """The name under which a method takes the cache, or an output class holds it."""
    return "cache" if "cache" in inspect.signature(function).parameters else "past_key_values"


# What `generate` passes to a model.
CACHE = cache_keyword(GenerationMixin.prepare_inputs_for_generation)


def update_cache(
    cache: Any, keys: torch.Tensor, values: torch.Tensor, index: int, attention_options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """As an attention module calls it. Newer paged caches read and change the attention's options."""
    if takes_options(type(cache)):
        return cache.update(keys, values, index, kwargs=attention_options)
    return cache.update(keys, values, index)


@torch.compiler.assume_constant_result
def takes_options(kind: type) -> bool:
    """Whether `update` of this class, or one that it overrides, has a named parameter `kwargs`."""
    return _names_options(kind)


@functools.cache
def _names_options(kind: type) -> bool:
    methods = (vars(base)["update"] for base in kind.__mro__ if "update" in vars(base))
    found = (inspect.signature(method).parameters.get("kwargs") for method in methods)
    return any(parameter and parameter.kind is not parameter.VAR_KEYWORD for parameter in found)


def decoder_config(config: Any) -> Any:
    """For a flat encoder-decoder that is its own, of which transformers would make a deep copy each time."""
    is_flat = config.is_encoder_decoder and not config.sub_configs
    return config if is_flat else config.get_text_config(decoder=True)
