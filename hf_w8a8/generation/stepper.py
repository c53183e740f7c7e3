"""When a captured step can serve a call of `generate`."""

import functools
import time
from collections.abc import Hashable
from itertools import groupby
from typing import Any

import torch
import torch.nn.functional as F
from transformers import DynamicCache, PreTrainedModel

from hf_w8a8.attention.problem import is_standard
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.known_code import why_unknown_attention
from hf_w8a8.compat.snapshot import Outline
from hf_w8a8.fallback import Fallback, Uncapturable
from hf_w8a8.graphs.cache import Key, graph_lock, graphs_of, report
from hf_w8a8.graphs.decode_step import CapturedStep
from hf_w8a8.graphs.model_state import OFFLOADED, PLAIN, SPREAD
from hf_w8a8.kv_cache.cache import GrowingCache, why_unsupported, windows_of
from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.ops.dispatch import backend_for

_AHEAD = 256  # the most follow-ups on one step
_SECONDS_BETWEEN_LOOKS = 0.5  # a look takes a millisecond or two
_MAX_CHANGES = 2  # each costs a capture


class Stepper:
    """The decoding steps of one call of `generate`: `model(**inputs)`, from a graph where one can serve.

    The model is looked over while the GPU works: on the prompt, and then on a step, which is taken back if the model
    has changed. A call that runs a user's code between its steps names a `watch`, which is asked at every step. Else
    only another thread could change the model.
    With `follows_up`, a step's mask is made long enough for those that follow.
    """

    def __init__(self, model: PreTrainedModel, watch: type[Outline] | None, follows_up: bool = False) -> None:
        self._model, self._gave_up, self._ahead = model, False, _AHEAD if follows_up else 0
        self._watch, self._next_look = watch, 0.0
        self._snapshot: Outline | None = None
        self._keys: set[Key] = set()
        self._held: list[torch.Tensor] = []  # a step may run before it is known that its weights were replaced
        self._room = self._changes = 0

    def __call__(self, inputs: dict[str, Any]) -> Any:
        while (outputs := self.replay(inputs)) is not None:
            if self.keeps_step():
                return outputs
        return self._model(**inputs)

    def replay(self, inputs: dict[str, Any]) -> Any:
        """None where no graph serves. The outputs count only if `keeps_step` says so."""
        tokens, self._room = inputs.get("input_ids"), 0
        is_prompt = tokens is None or tokens.shape[1] != 1 or not inputs[CACHE].get_seq_length()
        if not (is_prompt or self._gave_up):
            try:
                return self._replay(dict(inputs))
            except Fallback as obstacle:
                report(self._model, "decoding", str(obstacle))
                self._gave_up, self._held = True, []
        return None

    def follow_up(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float32 logits of the step after the last one. None where that takes a `replay` with all inputs."""
        if not self._room:
            return None
        self._room -= 1
        with graph_lock:
            return self._next(tokens)

    def keeps_step(self) -> bool:
        """Whether the model is still the one that the last step was captured from. If not, that is taken back."""
        graphs, is_due = graphs_of(self._model), time.monotonic() >= self._next_look
        if not is_due and self._watch is None:
            return True
        if is_due or self._snapshot is None or not self._snapshot.holds():
            self._next_look, obstacle = time.monotonic() + _SECONDS_BETWEEN_LOOKS, graphs.look_over(self._model)
            if self._watch and not (is_due and self._snapshot and self._snapshot.holds()):
                config = self._model.config.get_text_config(decoder=True)
                self._snapshot = self._watch(self._model.modules(), vars(config))
        else:
            obstacle = graphs.unsupported_code() if graphs.captured is self._graphs else None
        if not obstacle and graphs.captured is self._graphs:
            return True
        self.take_back()
        self._keys, self._changes = set(), self._changes + 1
        return False

    def take_back(self) -> None:
        """The last step left nothing but a token in the cache."""
        self._room = 0
        for layer in self._cache.layers:
            layer.cumulative_length -= 1

    def _replay(self, inputs: dict[str, Any]) -> Any:
        model = self._model
        cache, mask = inputs.pop(CACHE), inputs.pop("attention_mask", None)
        if not self._keys:
            if self._changes > _MAX_CHANGES:
                raise Uncapturable("the model keeps changing during the call")
            self._held, self._next_look = [], time.monotonic() + _SECONDS_BETWEEN_LOOKS
            if reason := unsupported_state(model, self._held):
                raise Uncapturable(reason)
            self._graphs = graphs_of(model).captured  # a change of the model replaces them all
            if windows_of(cache) != windows_of(DynamicCache(config=model.config)):
                raise Uncapturable("the cache was not made from this model's config")
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = kinds[:, -1:]  # some models pass those of all tokens
        key = _key(cache, mask, inputs)
        # Other code may have run since the last look, and a capture would record it.
        if self._keys and key not in graphs_of(model).captured and (reason := unsupported_state(model, self._held)):
            raise Uncapturable(reason)
        self._keys.add(key)
        if len(self._keys) > 2:
            raise Uncapturable("the step's inputs change from token to token")
        if mask is not None:
            # The graph goes on reading it, also past the end of this view.
            mask = self._mask = F.pad(mask.bool(), (0, self._ahead), value=True).contiguous()[:, : mask.shape[1]]
        capture = functools.partial(CapturedStep, model, cache, mask, inputs)
        with graph_lock:
            outputs = graphs_of(model).replay(key, capture, cache, mask, inputs)
            report(model, "decoding", None)
            step: Any = graphs_of(model).captured[key]
            self._next = functools.partial(step.follow_up, step.lend(), cache)
            self._cache = cache
        if self._ahead:
            self._room = min(self._ahead, *(layer.room for layer in cache.layers))
        return outputs


def unsupported_model(model: PreTrainedModel) -> str | None:
    """What rules out graphs for this kind of model on its device."""
    if backend_for(model.device).kernels is None:
        return f"the kernels do not run on {model.device}"
    if reason := why_unsupported(model.config):
        return reason
    config = model.config.get_text_config(decoder=True)
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(kinds)} layers"
    if getattr(config, "attention_chunk_size", None) or not getattr(config, "is_causal", True):
        return "its attention is not plainly causal"
    if not is_standard(config._attn_implementation):
        return why_unknown_attention(config._attn_implementation) or f"its attention is {config._attn_implementation}"
    # transformers' word that a step takes a ready mask and a length on the device, and calls the registered attention.
    if not (getattr(model, "_can_compile_fullgraph", False) and getattr(model, "_supports_attention_backend", False)):
        return f"{type(model).__name__} does not support steps of fixed shape"
    return None


def unsupported_state(model: PreTrainedModel, tensors: list[torch.Tensor] | None = None) -> str | None:
    """`unsupported_model`, and what rules out graphs until the model is changed."""
    for_now = graphs_of(model).look_over(model, tensors)
    # Of a model that is spread or offloaded, `unsupported_model` knows only the first device.
    return for_now if for_now in (OFFLOADED, SPREAD) else unsupported_model(model) or for_now


def _key(cache: GrowingCache, mask: Any, inputs: dict[str, Any]) -> Key:
    if any(type(layer) is not GrowingLayer for layer in cache.layers):
        raise Uncapturable("the cache's tensors were replaced")
    layers = tuple((layer.kv_shape, layer.int8, layer.sliding_window) for layer in cache.layers)
    runs = tuple((kind, len(list(run))) for kind, run in groupby(layers))  # each step hashes the key several times
    kv_shapes = [kv_shape for (kv_shape, _, _), _ in runs]
    if not all(kv_shape and kv_shape.has_kernels() for kv_shape in kv_shapes):
        raise Uncapturable("the attention kernel needs keys and values of one size, a multiple of 16 up to 256")
    batch, device = layers[0][0].batch, layers[0][0].device
    if mask is not None:
        lengths = {(batch, layer.cumulative_length + 1) for layer in cache.layers}
        if not torch.is_tensor(mask) or mask.device != device or lengths != {mask.shape}:
            raise Uncapturable("the attention mask does not have one entry for each token")
    described = tuple((name, _describe(name, value, device)) for name, value in inputs.items())
    return Key("decode", (runs, described), device, repeats=True)  # it holds only one token's activations


def _describe(name: str, value: Any, device: torch.device) -> Hashable:
    if type(value) is torch.Tensor and value.device == device:
        return value.shape, value.dtype
    if isinstance(value, PLAIN):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, PLAIN) for item in value):
        return tuple(value)
    raise Uncapturable(f"the step takes {name}, which is no plain value or tensor on {device}")
