"""When a captured step can serve a call of `generate`."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache, PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.decode.attention import Uncapturable, is_standard
from hf_w8a8.decode.cache import GrowingCache, why_unsupported, windows_of
from hf_w8a8.decode.layer import GrowingLayer
from hf_w8a8.decode.pool import OFFLOADED, PLAIN, SPREAD, pool_of, report, turn
from hf_w8a8.decode.step import CapturedStep
from hf_w8a8.fallback import Fallback
from hf_w8a8.ops.dispatch import route_for

_AHEAD = 256  # the most follow-ups on one step


class Stepper:
    """The decoding steps of one call of `generate`: `model(**inputs)`, from a graph where one can serve.

    It looks the model over at the first step, when the GPU is still busy with the prompt. With `follows_up`, a step's
    mask is made long enough for those that follow.
    """

    def __init__(self, model: PreTrainedModel, follows_up: bool = False) -> None:
        self._model, self._gave_up, self._ahead = model, False, _AHEAD if follows_up else 0
        self._keys: set[Hashable] = set()
        self._room = 0

    def __call__(self, inputs: dict[str, Any]) -> Any:
        tokens, self._room = inputs.get("input_ids"), 0
        is_prompt = tokens is None or tokens.shape[1] != 1 or not inputs[CACHE].get_seq_length()
        if not (is_prompt or self._gave_up):
            try:
                return self._replay(dict(inputs))
            except Fallback as obstacle:
                report(self._model, "decoding", str(obstacle))
                self._gave_up = True
        return self._model(**inputs)

    def follow_up(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float32 logits of the step after the last one. None where that takes a call with all inputs."""
        if not self._room:
            return None
        self._room -= 1
        with turn:
            return self._next(tokens)

    def _replay(self, inputs: dict[str, Any]) -> Any:
        model = self._model
        cache, mask = inputs.pop(CACHE), inputs.pop("attention_mask", None)
        if not self._keys:
            if reason := why_not_now(model):
                raise Uncapturable(reason)
            if windows_of(cache) != windows_of(DynamicCache(config=model.config)):
                raise Uncapturable("the cache was not made from this model's config")
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = kinds[:, -1:]  # some models pass those of all tokens
        self._keys.add(key := _key(cache, mask, inputs))
        if len(self._keys) > 2:
            raise Uncapturable("the step's inputs change from token to token")
        if mask is not None:
            # The graph goes on reading it, also past the end of this view.
            mask = self._mask = F.pad(mask.bool(), (0, self._ahead), value=True).contiguous()[:, : mask.shape[1]]
        capture = functools.partial(CapturedStep, model, cache, mask, inputs)
        with turn:
            outputs = pool_of(model).replay(key, capture, cache, mask, inputs)
            step: Any = pool_of(model).steps[key]
            self._next = functools.partial(step.follow_up, step.lend(), cache)
        if self._ahead:
            self._room = min(self._ahead, *(layer.room for layer in cache.layers))
        return outputs


def why_never(model: PreTrainedModel) -> str | None:
    """What rules out graphs for this kind of model on its device."""
    if route_for(model.device).cache is None:
        return f"the kernels do not run on {model.device}"
    if reason := why_unsupported(model.config):
        return reason
    config = model.config.get_text_config(decoder=True)
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(kinds)} layers"
    if getattr(config, "attention_chunk_size", None) or not getattr(config, "is_causal", True):
        return "its attention is not plainly causal"
    if not is_standard(config._attn_implementation):
        return f"its attention is {config._attn_implementation}"
    # transformers' word that a step takes a ready mask and a length on the device, and calls the registered attention.
    if not (getattr(model, "_can_compile_fullgraph", False) and getattr(model, "_supports_attention_backend", False)):
        return f"{type(model).__name__} does not support steps of fixed shape"
    return None


def why_not_now(model: PreTrainedModel) -> str | None:
    """`why_never`, and what rules out graphs until the model is changed."""
    for_now = pool_of(model).look_over(model)
    # Of a model that is spread or offloaded, `why_never` knows only the first device.
    return for_now if for_now in (OFFLOADED, SPREAD) else why_never(model) or for_now


def _key(cache: GrowingCache, mask: Any, inputs: dict[str, Any]) -> Hashable:
    if any(type(layer) is not GrowingLayer for layer in cache.layers):
        raise Uncapturable("the cache's tensors were replaced")
    layers = tuple((layer.form, layer.int8, layer.sliding_window) for layer in cache.layers)
    forms = {form for form, _, _ in layers}
    if not all(form and form.has_kernels() for form in forms):
        raise Uncapturable("the attention kernel needs keys and values of one size, a multiple of 16 up to 256")
    batch, device = layers[0][0].batch, layers[0][0].device
    if mask is not None:
        lengths = {(batch, layer.cumulative_length + 1) for layer in cache.layers}
        if not torch.is_tensor(mask) or mask.device != device or lengths != {mask.shape}:
            raise Uncapturable("the attention mask does not have one entry for each token")
    return layers, tuple((name, _describe(name, value, device)) for name, value in inputs.items())


def _describe(name: str, value: Any, device: torch.device) -> Hashable:
    if type(value) is torch.Tensor and value.device == device:
        return value.shape, value.dtype
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, PLAIN) for item in value):
        return tuple(value)
    raise Uncapturable(f"the step takes {name}, which is no plain value or tensor on {device}")
