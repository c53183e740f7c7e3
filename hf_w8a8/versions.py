"""What differs between the supported releases of transformers, where the fast paths meet it."""

import inspect
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig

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


def shorten_the_check_of_configs() -> None:
    """Older releases build a default config in each `generate`, which is a third of its way to the first layer.

    It only serves to excuse generation options in the model's config, so without any the result is the same.
    """
    in_full = PreTrainedConfig._get_generation_parameters

    def if_there_are_any(config: PreTrainedConfig) -> dict[str, Any]:
        names = GenerationConfig._get_default_generation_params().keys() - {"use_cache"}
        return in_full(config) if any(getattr(config, name, None) is not None for name in names) else {}

    if "has_no_defaults_at_init" in in_full.__code__.co_names:
        PreTrainedConfig._get_generation_parameters = if_there_are_any
