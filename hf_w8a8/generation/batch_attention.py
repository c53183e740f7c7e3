"""The attention function that serves transformers' continuous batching from our kernels, with no mask."""

from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Packed, Problem
from hf_w8a8.compat.cache import CACHE, takes_options, update_cache

# The engine builds no masks for a name with "flash" in it. It gets a prefix where the engine's own functions have one.
NAME = "paged|" * ("paged|sdpa" in AttentionInterface()) + "w8a8_paged_flash"
# The engine passes its pages as `cache`. A model that knows that keyword builds no mask for them, so other calls can
# have theirs.
SERVES_DIRECT_CALLS = CACHE == "cache"
_callers: ContextVar[set[int] | None] = ContextVar("callers", default=None)


def register() -> None:
    AttentionInterface.register(NAME, attend_in_batch)
    if SERVES_DIRECT_CALLS:
        AttentionMaskInterface.register(NAME, AttentionMaskInterface()["sdpa"])


def is_reached_by(model: PreTrainedModel) -> bool:
    """Whether every layer calls our function, on one token. transformers takes eager attention for an unknown name."""
    callers: set[int] = set()
    token = _callers.set(callers)
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros((1, 1), dtype=torch.long, device=model.device), use_cache=False)
    finally:
        _callers.reset(token)
    return len(callers) == model.config.get_text_config(decoder=True).num_hidden_layers


def attend_in_batch(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """[1, heads, tokens, size] to [1, tokens, heads, size]."""
    if "read_index" not in options:
        if (callers := _callers.get()) is not None:
            callers.add(module.layer_idx)
            return query.transpose(1, 2), None
        if SERVES_DIRECT_CALLS:
            return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
        raise RuntimeError(
            "This model is set up for continuous batching. Stop its manager before you call it directly."
        )

    if (cache := options.pop("cache", None)) is not None:  # the attention module has not seen it
        update = update_cache if takes_options(type(cache)) else _update_older_cache
        key, value = update(cache, key, value, module.layer_idx, options)
    pages = None if options["block_table"] is None else (options["k_cache"], options["v_cache"])
    out = attend(Problem(module, query, Packed(key, value, pages), None, options))
    return out.unflatten(-1, (query.shape[1], -1)), None


def _update_older_cache(
    cache: Any, keys: torch.Tensor, values: torch.Tensor, layer: int, options: dict[str, Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Leaves in `options` what a newer cache would: the layer's bounds, and its table and pages if there are any."""
    if isinstance(bounds := options["cu_seq_lens_k"], dict):
        options["cu_seq_lens_k"] = bounds["sliding_attention" if options.get("sliding_window") else "full_attention"]
    if options["block_table"] is None:
        keys, values = cache.update(keys, values, layer, options["read_index"], options["write_index"])
        return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    if hasattr(cache, "get_cache_for_block_table"):
        group, *pages = cache.get_cache_for_block_table(layer)
    else:
        group, place = cache.layer_index_to_group_indices[layer]
        pages = [each[place].unflatten(0, (-1, cache.block_size)) for each in (cache.key_cache, cache.value_cache)]
    options.update(k_cache=pages[0], v_cache=pages[1], block_table=options["block_table"][group])
    return keys, values
