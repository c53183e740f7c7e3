"""The attention function that serves transformers' continuous batching from our kernels, with no mask."""

from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.ops.dispatch import cache_kernels
from hf_w8a8.versions import MODULES_UPDATE_PAGES

# The engine builds no masks for a name with "flash" in it. The older one also wants its prefix.
NAME = "w8a8_paged_flash" if MODULES_UPDATE_PAGES else "paged|w8a8_paged_flash"


def register() -> None:
    AttentionInterface.register(NAME, attend_in_batch)
    if MODULES_UPDATE_PAGES:  # there, calls from outside the engine stay possible
        AttentionMaskInterface.register(NAME, ALL_MASK_ATTENTION_FUNCTIONS["sdpa"])


def attend_in_batch(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """[1, heads, tokens, size] to [1, tokens, heads, size]."""
    if "read_index" not in options:
        if MODULES_UPDATE_PAGES:
            return ALL_ATTENTION_FUNCTIONS["sdpa"](module, query, key, value, attention_mask, **options)
        raise RuntimeError(
            "This model is set up for continuous batching. Stop its manager before you call it directly."
        )

    kernels = cache_kernels(query.device)
    scaling, softcap = options.get("scaling") or query.shape[3] ** -0.5, options.get("softcap")
    window, key_bounds = options.get("sliding_window"), options["cu_seq_lens_k"]
    if isinstance(key_bounds, dict):
        key_bounds = key_bounds["sliding_attention" if window else "full_attention"]
    queries, keys, values = (tensor[0].transpose(0, 1) for tensor in (query, key, value))

    if options["block_table"] is not None:
        pages, table = _pages_of(module.layer_idx, options)
        _check_dtypes(queries, keys, values, *pages)
        return kernels.attend_paged(queries, keys, values, pages, table, key_bounds, scaling, softcap)[None], None
    if not MODULES_UPDATE_PAGES:
        keys, values = options["cache"].update(
            key, value, module.layer_idx, options["read_index"], options["write_index"]
        )
    _check_dtypes(queries, keys, values)
    bounds = options["cu_seq_lens_q"], key_bounds
    return kernels.attend_packed(queries, keys, values, bounds, scaling, softcap, window or None)[None], None


def _pages_of(layer: int, options: dict[str, Any]) -> tuple[tuple[torch.Tensor, torch.Tensor], torch.Tensor]:
    """The layer's keys and values [pages, tokens, heads, size], and the table of each sequence's pages."""
    if MODULES_UPDATE_PAGES:
        return (options["k_cache"], options["v_cache"]), options["block_table"]
    cache = options["cache"]
    group, place = cache.layer_index_to_group_indices[layer]
    keys, values = (each[place].unflatten(0, (-1, cache.block_size)) for each in (cache.key_cache, cache.value_cache))
    return (keys, values), options["block_table"][group]


def _check_dtypes(*tensors: torch.Tensor) -> None:
    """The kernels take bare addresses."""
    if len(kinds := {(tensor.dtype, tensor.device) for tensor in tensors}) > 1:
        raise TypeError(f"Queries, keys, values and their cache need one dtype and one device, but have {kinds}.")
