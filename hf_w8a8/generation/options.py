"""transformers takes milliseconds to merge a call's options with the model's, so recent results are kept."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from hf_w8a8.graphs.model_state import PLAIN

Merged = tuple[GenerationConfig, dict[str, Any]]


def merged(model: PreTrainedModel, merge: Callable[..., Merged], kwargs: dict[str, Any]) -> Merged:
    """`merge(**kwargs)`: the call's options, and the arguments that are left for the model."""
    defaults = vars(model.generation_config)
    if type(model.generation_config) is not GenerationConfig or not _is_plain(list(defaults.values())):
        return merge(**kwargs)
    others = {name: value for name, value in kwargs.items() if not _is_plain(value)}
    misplaced = {name: value for name, value in vars(model.config).items() if name in defaults}  # they are refused
    kept = _place_for(repr((type(model.config), defaults, misplaced, kwargs | dict.fromkeys(others, ...))))
    if not kept:
        options, rest = merge(**kwargs)
        if any(rest.get(name) is not value for name, value in others.items()):
            return options, rest
        kept.append(copy.deepcopy((options, rest | dict.fromkeys(others))))
    options, rest = copy.copy(kept[0][0]), _own(kept[0][1])
    vars(options).update(_own(vars(options)))
    return options, rest | others


@functools.lru_cache(maxsize=64)
def _place_for(key: str) -> list[Merged]:
    return []


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN or (type(value) is list and all(map(_is_plain, value)))


def _own(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in PLAIN else copy.deepcopy(value) for name, value in entries.items()}
