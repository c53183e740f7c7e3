"""A patch that only saves time, on the releases that need it."""

from typing import Any

from transformers import PreTrainedConfig

from hf_w8a8.compat.private import default_generation_parameters, get_generation_parameters, why_missing


def shorten_the_check_of_configs() -> None:
    """Older releases build a default config in each `generate`, which is a third of its way to the first layer.

    It only serves to excuse generation options in the model's config, so without any the result is the same.
    """
    in_full, defaults = get_generation_parameters, default_generation_parameters
    if why_missing(in_full, defaults):
        return

    def if_there_are_any(config: PreTrainedConfig) -> dict[str, Any]:
        names = defaults().keys() - {"use_cache"}
        has_any = any(getattr(config, name, None) is not None for name in names)
        return in_full(config) if has_any else {}

    if "has_no_defaults_at_init" in in_full.__code__.co_names:
        PreTrainedConfig._get_generation_parameters = if_there_are_any
