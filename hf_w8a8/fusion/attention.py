"""The attention of a fused decoder layer: our kernels where they serve, and else the model's own function."""

import functools
import sys
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.attention.decode import attend, can_read_mask, is_standard, kernel_layer
from hf_w8a8.attention.prefill import attend_causally, attend_without_planning, can_attend_causally
from hf_w8a8.compat.cache import CACHE, update_cache
from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.fusion.guard import Block
from hf_w8a8.kv_cache.layer import Form, GrowingLayer
from hf_w8a8.ops.blocks import BlockOps, dense, values_of


def attention(
    ops: BlockOps, block: Block, family: DecoderFamily, qkv: torch.Tensor, kwargs: dict[str, Any], last_only: bool
) -> torch.Tensor:
    """[batch, tokens, q + k + v] to [batch, tokens, q], or with `last_only` at least its last token.

    `kwargs` are the layer's.
    """
    module, heads, (batch, count, _) = block.attention, block.query_heads, qkv.shape
    options: dict[str, Any] = kwargs | family.attention_options(module) | {"scaling": module.scaling, "dropout": 0.0}
    cache, mask = options.pop(CACHE, None), options.pop("attention_mask", None)
    cos, sin = map(dense, options.pop("position_embeddings"))
    layout = heads, block.kv_heads, block.head_norms or None
    rotary = functools.partial(ops.rotary, qkv, cos, sin, *layout, interleaved=family.interleaved)
    implementation = module.config._attn_implementation
    form = Form(batch, block.kv_heads, module.head_dim, qkv.dtype, qkv.device)
    layer = kernel_layer(cache, module.layer_idx) if form.has_kernels(heads) else None

    is_step = layer is not None and count == 1 and is_standard(implementation) and can_read_mask(layer, mask, form)
    if layer is not None and is_step and (place := layer.claim(form, 1)):
        return attend(rotary(place, layer.int8)[:, 0, :heads], layer, place, form, mask, implementation, options)

    def heads_of(turned: torch.Tensor) -> tuple[torch.Tensor, ...]:
        values = values_of(qkv, heads, block.kv_heads, family.interleaved)
        return *turned.transpose(1, 2).split_with_sizes([heads, block.kv_heads], 1), values

    if isinstance(layer, GrowingLayer) and (place := layer.claim(form, count)):
        queries, keys, values = heads_of(rotary(place, layer.int8))
        if layer.cumulative_length > count:
            keys, values = layer.visible_to(count)
    else:
        queries, keys, values = heads_of(rotary())
        if cache is not None:
            keys, values = update_cache(cache, keys, values, module.layer_idx, options)
    if implementation == "sdpa" and is_standard(implementation):
        if mask is None and can_attend_causally(module, queries, keys, values, options):
            return attend_causally(queries, keys, values, module.scaling, last_only)
        if (out := attend_without_planning(module, queries, keys, values, mask, options)) is not None:
            return out
    eager = sys.modules[type(module).__module__].eager_attention_forward
    function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager)
    return function(module, queries, keys, values, mask, **options)[0].reshape(batch, count, -1)
