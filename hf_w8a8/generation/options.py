"""transformers takes milliseconds to merge a call's options and to upload its special tokens, so results are kept."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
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


def add_special_tokens(options: GenerationConfig, add: Callable[[], None], circumstances: Any) -> None:
    """`add` gives the `options` a tensor for each of their special tokens."""
    own = vars(options)
    ids = {name: value for name, value in own.items() if name.endswith("_token_id")}
    if not _is_plain(list(ids.values())):
        return add()
    if not (kept := _place_for(repr((ids, circumstances)))):
        with torch.inference_mode(False):
            add()
        kept.append({name: value for name, value in own.items() if name.endswith("_token_tensor")})
    own.update(kept[0])
    return None


@functools.lru_cache(maxsize=64)
def _place_for(key: str) -> list[Any]:
    return []


def _is_plain(value: Any) -> bool:
    return type(value) in PLAIN or (type(value) is list and all(map(_is_plain, value)))


def _own(entries: dict[str, Any]) -> dict[str, Any]:
    return {name: value if type(value) in PLAIN else copy.deepcopy(value) for name, value in entries.items()}
