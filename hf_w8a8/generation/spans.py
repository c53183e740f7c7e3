"""Whose attention a decoder's captured step runs: our kernel on the cache, or else its own on a padded copy.

Unless all layers are fused, a trial decides. The step must give what the model's plain step does, on a few tokens of
the call's cache of which one is masked.
"""

import copy
import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.cache import CACHE, decoder_config
from hf_w8a8.fallback import Fallback, Uncapturable, describe_error
from hf_w8a8.generation.decoder import own_forward
from hf_w8a8.generation.encoder_decoder import traits_of
from hf_w8a8.generation.trial import TOLERANCE, leaving_no_state
from hf_w8a8.graphs.cache import graph_lock, graphs_of
from hf_w8a8.graphs.handles import serving_handles
from hf_w8a8.graphs.model_state import SPREAD
from hf_w8a8.graphs.passes import FixedPass, Pass
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.kv_cache.layer import GrowingLayer

MIN_SPAN = 128
MAX_TOKENS = 2**14  # in a padded batch. Beyond it, attention sets the pace and its padding would cost time.
_TOKENS, _LOUD = 4, 100
_OF_OUR_KERNEL = {
    "full_attention",
    "sliding_attention",
    "linear_attention",
    "conv",
    "hybrid",
    "hybrid_sliding",
    "moe",
    "mlp",
}


def with_span(model: PreTrainedModel, call: Pass) -> Pass:
    """Of a step, once the model has been looked over. Raises `Uncapturable` if neither way serves."""
    layers, graphs = call.layers, graphs_of(model)
    if (
        model._w8a8_mixes_plainly
        and all(each.has_kernels() for each in set(call.kv_shapes))
        and not model._w8a8_is_latent
    ):
        return call
    call = call._replace(is_relative=bool((traits := traits_of(model)) and traits.is_relative))
    key = (
        "span",
        layers[0].int8,
        frozenset(name for name, value in call.inputs.items() if value is not None),
        graphs.adapters(),
    )
    if key not in graphs.facts:
        if reason := graphs.look_over(model, serves=[SPREAD]):  # a hook would see the trial
            raise Uncapturable(reason)
        with graph_lock, leaving_no_state(model):
            graphs.facts[key] = _choose(model, call)
    if isinstance(is_padded := graphs.facts[key], str):
        raise Uncapturable(is_padded)
    if not is_padded:
        return call
    length, config = layers[0].cumulative_length + 1, decoder_config(model.config)
    span = max(1 << length.bit_length(), MIN_SPAN)  # some padding is left, so code that asks of it gets one answer
    if length <= (most := getattr(config, "max_position_embeddings", None) or span):  # some tables end there
        span = min(span, most)
    if span * call.kv_shapes[0].batch > MAX_TOKENS:
        raise Uncapturable(f"it runs its own attention, on more than {MAX_TOKENS} padded tokens")
    return call._replace(span=span)


def _choose(model: PreTrainedModel, call: Pass) -> bool | str:
    """Whether the step must be padded, or why that fails too."""
    config, forward = decoder_config(model.config), functools.partial(own_forward, model)
    mask = (torch.arange(_TOKENS + 1, device=model.device) > 0).expand(call.kv_shapes[0].batch, -1).contiguous()
    is_plainly_masked = _OF_OUR_KERNEL.issuperset(getattr(config, "layer_types", None) or ())
    is_plainly_masked &= not getattr(config, "attention_chunk_size", None)
    reason, expected = "", None
    for span in (0, 4 * _TOKENS) if is_plainly_masked else (4 * _TOKENS,):
        try:
            if expected is None:
                cache = _shortened(call, -_LOUD)
                expected = _findings(forward(**call.inputs, attention_mask=mask.long(), **{CACHE: cache}), cache)
            trial = call._replace(cache=_shortened(call, _LOUD), mask=mask, span=span)
            with serving_handles(config._attn_implementation):
                found = _findings(FixedPass(trial).run(forward, trial), trial.cache)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # the plain call runs next, and raises whatever is not the trial's fault
            reason = str(error) if isinstance(error, Fallback) else f"its padded step raises {describe_error(error)}"
            continue
        # The first keys hardly depend on any sum's order, so a wrong position shows in them.
        pairs = zip(found, expected, (TOLERANCE, 0.05), strict=True)
        if all((ours - own).square().mean().sqrt() <= share * own.std(-1).mean() for ours, own, share in pairs):
            return bool(span)
        reason = "a step of fixed shape gives other logits than its plain step"
    return reason


def _findings(outputs: Any, cache: GrowingCache) -> tuple[torch.Tensor, torch.Tensor]:
    return outputs.logits.float(), cache.key_layers[0].keys[:, :, -1].float()


def _shortened(call: Pass, first: float) -> GrowingCache:
    """The values of the `first` token show unless the mask hides them. GIT, for one, shifts its mask."""
    cache, states = GrowingCache(), copy.deepcopy(call.cache.state_layers)
    cache.layers = call.cache.layers_made_of((_last_tokens(each, first) for each in call.cache.key_layers), states)
    return cache


def _last_tokens(layer: GrowingLayer, first: float) -> GrowingLayer:
    short = GrowingLayer(layer.int8, layer.sliding_window)
    if layer.cumulative_length:
        keys, values = layer.visible_to(0)
        tokens = (torch.arange(_TOKENS, device=keys.device) + keys.shape[2] - _TOKENS).clamp_min(0)
        keys, values = keys.index_select(2, tokens), values.index_select(2, tokens)
        values[:, :, 0] = first
        short.update(keys, values)
    return short
