"""An attention module whose queries, keys and values are INT8 at static scales. Whatever its cache, it holds codes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import Cache, DynamicCache, DynamicLayer

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Codes, Problem
from hf_w8a8.compat.cache import CACHE, update_cache
from hf_w8a8.compat.hooks import may_record
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.table import Handle
from hf_w8a8.layers.linear import KeepsScales
from hf_w8a8.ops import int8_attention
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8.ops.reference import to_codes

# Float32 buffers [1], for the outputs of the projections.
SCALES = ("q_scale", "k_scale", "v_scale")


class Int8Attention(KeepsScales):
    """Goes ahead of a model's attention class. This `forward` serves the calls that the fused layer turns down."""

    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    out_proj: nn.Module
    config: Any
    layer_idx: int
    head_dim: int
    scaling: float

    def forward(
        self, hidden_states: torch.Tensor, *, attention_mask: torch.Tensor | None = None, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        scales = [getattr(self, name) for name in SCALES]
        floats = [self._heads(layer(hidden_states)) for layer in (self.q_proj, self.k_proj, self.v_proj)]
        queries, *new = (to_codes(part.detach(), scale) for part, scale in zip(floats, scales, strict=True))
        context, mask = self._context(new, attention_mask, kwargs.get(CACHE, kwargs.get("past_key_values")))
        weights = None
        with torch.autocast(queries.device.type, enabled=False):
            out = self._attend(queries, context, mask, scales, floats[0].dtype)
            if any(part.requires_grad for part in floats):
                out = out + self._zero_with_gradient(floats, context, mask, scales)
            if not torch.compiler.is_compiling() and may_record("attentions"):
                weights = int8_attention.weights_of(queries, context[0], mask, scales[0] * scales[1] * self.scaling)
                weights = (weights / weights.sum(-1, keepdim=True).clamp_min(1)).to(out.dtype)
        return self.out_proj(out), weights

    def attend_merged(
        self, qkv: torch.Tensor, mask: Any, cache: Cache | None, scales: Sequence[torch.Tensor], out_scale: torch.Tensor
    ) -> torch.Tensor:
        """Codes [batch, tokens, q + k + v] to codes [batch, tokens, q]."""
        queries, *new = self._heads(qkv).chunk(3, 1)
        return self._attend(queries, *self._context(new, mask, cache), scales, out_scale)

    def _heads(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.view(*rows.shape[:2], -1, self.head_dim).transpose(1, 2)

    def _context(self, new: list[torch.Tensor], mask: Any, cache: Cache | None) -> tuple[Any, torch.Tensor | None]:
        """Adds the new keys and values to the cache. Gives all of them and the mask, as the operation takes them."""
        if self.config._attn_implementation not in ("sdpa", "eager"):
            raise ValueError(
                f"An all-INT8 model brings its own attention, and cannot read the masks of "
                f"{self.config._attn_implementation}. Call model.set_attn_implementation('sdpa')."
            )
        (keys, values), (batch, _, count, _) = new, new[0].shape
        if cache is not None:
            keys, values = _with_cached(cache, keys, values, self.layer_idx)
            if isinstance(keys, Handle):
                if not keys.layer.is_blank(mask):
                    raise Uncapturable("its attention takes a mask of its own")
                return keys.cache_ref.table, None
            if keys.dtype is not torch.int8 or values.shape != keys.shape:
                raise ValueError(f"An all-INT8 model keeps codes, but this {type(cache).__name__} holds {keys.dtype}.")
            if mask is None and cache.is_compileable:  # a static cache also returns its empty slots
                held = int(cache.get_seq_length(self.layer_idx))
                keys, values = keys[:, :, :held], values[:, :, :held]
        if (length := keys.shape[2]) > int8_attention.MAX_KEYS:
            raise ValueError(f"INT8 attention takes at most {int8_attention.MAX_KEYS} tokens, not {length}.")
        if mask is not None:
            is_plain = mask.dtype is torch.bool or mask.dtype in FLOAT_TYPES
            if not is_plain or mask.ndim != 4 or mask.shape[1] != 1 or mask.device != keys.device:
                raise ValueError(
                    f"INT8 attention takes a bool or float mask [batch, 1, tokens, keys] on {keys.device}, "
                    f"not {mask.dtype} {list(mask.shape)} on {mask.device}."
                )
            mask = mask.expand(batch, 1, count, length)
        return (keys, values), mask

    def _attend(self, queries: torch.Tensor, context: Any, mask: Any, scales: Sequence[torch.Tensor], out: Any) -> Any:
        return attend(Problem(self, queries, Codes(context, scales, out), mask, {"scaling": self.scaling}))

    def _zero_with_gradient(
        self, floats: list[torch.Tensor], context: Any, mask: torch.Tensor | None, scales: Sequence[torch.Tensor]
    ) -> torch.Tensor:
        """Straight through the rounding: it has the gradient of float attention."""
        queries, (count, length) = floats[0], (floats[0].shape[2], context[0].shape[2])
        keys, values = (
            torch.cat([(codes[:, :, : length - count] * scale).to(new.dtype), new], 2)
            for codes, scale, new in zip(context, scales[1:], floats[1:], strict=True)
        )
        if mask is None and count < length:
            mask = queries.new_ones((count, length), dtype=torch.bool).tril(length - count)
        elif mask is not None and mask.is_floating_point():
            mask = mask.to(queries.dtype)
        out = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=mask is None, scale=self.scaling)
        return (out - out.detach()).transpose(1, 2).flatten(2)


def _with_cached(cache: Cache, keys: torch.Tensor, values: torch.Tensor, index: int) -> tuple[Any, Any]:
    """An empty stock layer is given the tensors themselves: it would copy them byte by byte, a tenth of a prefill."""
    is_stock = type(cache) is DynamicCache and not cache.offloading and index < len(cache.layers)
    if not is_stock or type(layer := cache.layers[index]) is not DynamicLayer or layer.is_initialized:
        return update_cache(cache, keys, values, index, {})
    layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    return keys, values
