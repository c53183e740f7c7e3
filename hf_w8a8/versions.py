"""What differs between the supported releases of transformers, where the fast paths meet it."""

import inspect
from typing import Any

import torch
from transformers import GenerationMixin

# The keyword under which models take their cache, and the field in which they return it.
CACHE = (
    "cache"
    if "cache" in inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    else "past_key_values"
)
# Under continuous batching, who writes into the paged cache: the attention module, or else the attention function.
MODULES_UPDATE_PAGES = CACHE == "cache"


def update_cache(
    cache: Any, keys: torch.Tensor, values: torch.Tensor, index: int, attention_options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """As an attention module calls it. Newer paged caches read and change the attention's options."""
    if MODULES_UPDATE_PAGES:
        return cache.update(keys, values, index, kwargs=attention_options)
    return cache.update(keys, values, index)
