"""A model's captured steps, and when they can serve."""

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from itertools import chain
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel

from hf_w8a8.decode.attention import Uncapturable, is_standard
from hf_w8a8.decode.cache import GrowingCache, why_unsupported, windows_of
from hf_w8a8.decode.layer import GrowingLayer
from hf_w8a8.decode.rotary import LiftedRotary
from hf_w8a8.decode.step import CapturedStep
from hf_w8a8.interception import has_global_hooks, intercepted
from hf_w8a8.logs import log_once
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.versions import CACHE

MAX_GRAPHS = 8
_PLAIN = (bool, int, float, str, type(None))

# Held while a step is queued or captured, never between steps. One for all models: only one capture can run at a time.
_turn = threading.RLock()


class GraphPool:
    """Up to `MAX_GRAPHS` steps, one for a batch size, kind of cache and set of options. The stalest goes first."""

    def __init__(self) -> None:
        self.steps: OrderedDict[Hashable, CapturedStep] = OrderedDict()
        self.refusals: dict[Hashable, str] = {}
        self.last_obstacle: str | None = None  # why the latest call of `generate` had no graph
        self._state: list[Any] = []

    def drop_if_changed(self, model: PreTrainedModel) -> None:
        """A graph holds addresses and Python's decisions, so it ends when a tensor moves or a setting changes."""
        config = model.config.get_text_config(decoder=True)
        state = [config._attn_implementation, *_settings(config)]
        for module in model.modules():
            state += id(module), type(module).forward
            if not isinstance(module, LiftedRotary):
                tensors = chain(module._parameters.values(), module._buffers.values())
                state += [(tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors if tensor is not None]
                state += _settings(module)
        with _turn:
            if state != self._state:
                self.steps, self.refusals, self._state = OrderedDict(), {}, state

    def report(self, obstacle: str | None) -> None:
        self.last_obstacle = obstacle
        if obstacle:
            log_once(f"decoding runs without a CUDA graph: {obstacle}")

    def captured(self, key: Hashable, model: PreTrainedModel, *arguments: Any) -> CapturedStep:
        if key not in self.steps and key not in self.refusals:
            try:
                self.steps[key] = CapturedStep(model, *arguments)
            except torch.OutOfMemoryError:
                raise
            except Uncapturable as obstacle:
                self.refusals[key] = str(obstacle)
            except Exception as error:  # the plain step runs next, and raises whatever is not the graph's fault
                self.refusals[key] = f"the step cannot be captured ({type(error).__name__}: {str(error)[:120]})"
            if len(self.steps) > MAX_GRAPHS:
                self.steps.popitem(last=False)
        if key in self.refusals:
            raise Uncapturable(self.refusals[key])
        self.steps.move_to_end(key)
        return self.steps[key]


# Kept beside the models, so that copying or saving one takes no graph along, and deleting one frees them.
pools: weakref.WeakKeyDictionary[PreTrainedModel, GraphPool] = weakref.WeakKeyDictionary()


def pool_of(model: PreTrainedModel) -> GraphPool:
    return pools.setdefault(model, GraphPool())


class Stepper:
    """The decoding steps of one call of `generate`: `model(**inputs)`, from a graph where one can serve.

    It looks the model over at the first step, when the GPU is still busy with the prompt.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._gave_up = model, False
        self._keys: set[Hashable] = set()

    def __call__(self, inputs: dict[str, Any]) -> Any:
        tokens = inputs.get("input_ids")
        is_prompt = tokens is None or tokens.shape[1] != 1 or not inputs[CACHE].get_seq_length()
        if not (is_prompt or self._gave_up):
            try:
                return self._replay(dict(inputs))
            except Uncapturable as obstacle:
                pool_of(self._model).report(str(obstacle))
                self._gave_up = True
        return self._model(**inputs)

    def _replay(self, inputs: dict[str, Any]) -> Any:
        model, pool = self._model, pool_of(self._model)
        cache, mask = inputs.pop(CACHE), inputs.pop("attention_mask", None)
        if not self._keys:
            if reason := why_not_now(model):
                raise Uncapturable(reason)
            if windows_of(cache) != windows_of(DynamicCache(config=model.config)):
                raise Uncapturable("the cache was not made from this model's config")
            pool.drop_if_changed(model)
        if (kinds := inputs.get("mm_token_type_ids")) is not None:
            inputs["mm_token_type_ids"] = kinds[:, -1:]  # some models pass those of all tokens
        self._keys.add(key := _key(cache, mask, inputs))
        if len(self._keys) > 2:
            raise Uncapturable("the step's inputs change from token to token")
        mask = None if mask is None else mask.bool().contiguous()
        with _turn:
            return pool.captured(key, model, cache, mask, inputs)(cache, mask, inputs)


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
    if not (model._can_compile_fullgraph and model._supports_attention_backend):
        return f"{type(model).__name__} does not support steps of fixed shape"
    return None


def why_not_now(model: PreTrainedModel) -> str | None:
    """`why_never`, and what rules out graphs until the model is changed."""
    devices = {tensor.device for tensor in model.parameters()}
    if torch.device("meta") in devices:
        return "layers are offloaded"
    if len(devices) > 1:
        return "the model is on several devices"
    if reason := why_never(model):
        return reason
    if has_global_hooks():
        return "there is a hook on all modules"
    for name, module in model.named_modules():
        if module.training:
            return "the model is in training mode"
        if type(module).__module__.startswith("peft."):
            return "the model has PEFT adapters"
        if reason := "is compiled" if module._compiled_call_impl else intercepted(module):
            return f"{name or 'the model'} {reason}"
    return None


def _settings(holder: object) -> list[Any]:
    return [value for name, value in vars(holder).items() if type(value) in _PLAIN and name[0] != "_"]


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
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, list | tuple) and all(isinstance(item, _PLAIN) for item in value):
        return tuple(value)
    raise Uncapturable(f"the step takes {name}, which is no plain value or tensor on {device}")
