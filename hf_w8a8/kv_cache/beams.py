"""Reorders a cache's sequences in place. It remembers how many tokens any two share, and moves only the others."""

from collections.abc import Sequence
from typing import Any

import torch

from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.kv_cache.table import on_device, table_row
from hf_w8a8.ops.dispatch import kernels_for

MAX_SEQUENCES = 1024


def reordered_in_place(layers: Sequence[Any], sources: torch.Tensor) -> bool:
    """False where the layers must be copied whole."""
    if torch.compiler.is_compiling() or not layers or any(type(layer) is not GrowingLayer for layer in layers):
        return False
    first = layers[0]
    kv_shape, length = first.kv_shape, first.cumulative_length
    if not (kv_shape and kv_shape.has_kernels() and kv_shape.batch <= MAX_SEQUENCES and sources.shape == kv_shape[:1]):
        return False
    for layer in layers:
        if (layer.kv_shape, layer.int8, layer.cumulative_length) != (kv_shape, first.int8, length) or layer.is_seen:
            return False
    if first._buffers[0].requires_grad or sources.dtype not in (torch.int32, torch.int64):
        return False

    sources = sources.to(kv_shape.device, torch.int64).contiguous()
    is_known = first.kinship is not None and all(layer.kinship is first.kinship for layer in layers)
    common = first.kinship.clone() if is_known else sources.new_zeros((len(sources), len(sources)))
    common.fill_diagonal_(length)
    of_sources = common.index_select(0, sources)  # this also refuses an index that is out of range
    shared = of_sources.diagonal().contiguous()
    table = on_device([table_row(layer, None, 0) for layer in layers], kv_shape.device)
    kernels_for(kv_shape.device).reorder(
        table, sources, shared, kv_shape.kv_heads, kv_shape.head_dim, kv_shape.dtype, first.int8
    )
    common = of_sources.index_select(1, sources)
    for layer in layers:
        layer.kinship = common
    return True
