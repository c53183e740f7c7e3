"""CUDA graphs for a prompt with images. With a low-rank branch on each projection, a slow host holds up the GPU.

The prompt is padded on the right, where causal attention never looks. The graph leaves keys and values in a buffer of
its own, from which the real tokens' go into the caller's cache.
"""

import functools
from typing import Any

import torch
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPast

from hf_w8a8.compat.cache import CACHE, cache_keyword
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import cache as graph_cache
from hf_w8a8.graphs.cache import Key, OwnsGraphs, bucket, bytes_of_pass, graphs_of
from hf_w8a8.graphs.call import CapturedCall, attempt, check_mode, is_on_the_kernels
from hf_w8a8.kv_cache.table import kernel_layer
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS, ImageTokens

MAX_TOKENS = 2048  # beyond it the GPU sets the pace
_KNOWN = {"inputs_embeds", "position_ids", "attention_mask", "use_cache", "return_dict", CACHE, IMAGE_TOKENS}


class GraphedPrompt(OwnsGraphs):
    """A mixin for a decoder that is `rotary_emb`, `layers` and `norm`."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(IMAGE_TOKENS) is not None and not args and _is_one_short_prompt(kwargs):
            with attempt(self, "a prompt with images"):
                _check_call(self, kwargs)
                if (outputs := _replay(self, kwargs)) is not None:
                    return outputs
        return super().forward(*args, **kwargs)  # type: ignore[misc]


def _is_one_short_prompt(kwargs: dict[str, Any]) -> bool:
    """As `generate` passes it."""
    embeds, positions, cache = (kwargs.get(name) for name in ("inputs_embeds", "position_ids", CACHE))
    if embeds is None or positions is None or not is_on_the_kernels(embeds) or not isinstance(cache, Cache):
        return False
    is_short = embeds.ndim == 3 and len(embeds) == 1 and embeds.shape[1] <= MAX_TOKENS
    is_empty = kernel_layer(cache, 0) is not None and not cache.get_seq_length()
    return is_short and is_empty and positions.shape == embeds.shape[:2]


def _check_call(decoder: Any, kwargs: dict[str, Any]) -> None:
    embeds, mask, config = kwargs["inputs_embeds"], kwargs.get("attention_mask"), decoder.config
    check_mode(embeds.device)
    further = [name for name in kwargs.keys() - _KNOWN if kwargs[name] is not None and kwargs[name] is not False]
    if further or config.output_hidden_states or config.output_attentions or kwargs.get("return_dict") is False:
        raise Uncapturable(f"the call asks for {min(further) if further else 'other outputs'}")
    if config._attn_implementation != "sdpa" or not getattr(config, "is_causal", True):
        raise Uncapturable("its attention is not causal sdpa")
    if mask is not None and (mask.shape != embeds.shape[:2] or not mask.all()):
        raise Uncapturable("the prompt is padded")


def _replay(decoder: Any, kwargs: dict[str, Any]) -> BaseModelOutputWithPast | None:
    """None for the first prompt of its size. In a growing conversation, that is also the last."""
    embeds, cache, graphs, config = kwargs["inputs_embeds"], kwargs[CACHE], graphs_of(decoder), decoder.config
    count, device, padded = embeds.shape[1], embeds.device, bucket(max(embeds.shape[1], graph_cache.BUCKET))
    cached = 2 * len(decoder.layers) * config.num_key_value_heads / config.num_attention_heads
    held = bytes_of_pass(padded * embeds.shape[2] * embeds.itemsize, cached)
    if not graphs.is_due(key := Key("prefill", (padded, embeds.shape[2], embeds.dtype), device, held)):
        return None
    # The padding repeats the last token: any other could overflow, and attention multiplies what it masks by zero.
    rows = torch.arange(padded, device=device).clamp_(max=count - 1)
    is_text = kwargs[IMAGE_TOKENS].text_rows(padded, device)
    inputs = embeds.index_select(1, rows), kwargs["position_ids"].to(device).index_select(1, rows), is_text
    capture = functools.partial(CapturedCall, decoder, functools.partial(_run, decoder), inputs)
    with graphs.replay_at_once(decoder, key, capture, *inputs) as (hidden, states):
        for index, (keys, values) in enumerate(states[..., :count, :]):
            cache.update(keys, values, index)
        of_cache = {cache_keyword(BaseModelOutputWithPast): cache}
        return BaseModelOutputWithPast(last_hidden_state=hidden[:, :count].clone(), **of_cache)


def _run(
    decoder: Any, x: torch.Tensor, positions: torch.Tensor, is_text: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    recorder, images = _Recorder(len(decoder.layers)), ImageTokens(slice(0, len(is_text)), is_text)
    options = {"position_embeddings": decoder.rotary_emb(x, positions), CACHE: recorder, IMAGE_TOKENS: images}
    for layer in decoder.layers:
        x = layer(x, **options)
    return decoder.norm(x), recorder.states


class _Recorder(Cache):
    """Its `states` are [layers, keys and values, batch, heads, tokens, size]."""

    def __init__(self, layers: int) -> None:
        super().__init__(layers=[])
        self._count = layers

    def update(self, keys: torch.Tensor, values: torch.Tensor, index: int, *args: Any, **kwargs: Any) -> Any:
        if index == 0:
            self.states = keys.new_empty((self._count, 2, *keys.shape))
        self.states[index, 0], self.states[index, 1] = keys, values
        return keys, values
