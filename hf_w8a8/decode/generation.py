"""The methods of `generate` through which our cache, our graphs and our loop come in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, GenerationConfig, PreTrainedModel

from hf_w8a8.decode import graphs, last_token, loop
from hf_w8a8.decode.cache import GrowingCache, Int8Cache, why_unsupported
from hf_w8a8.decode.pool import OwnsGraphs, pool_of, pools, report
from hf_w8a8.decode.rotary import LiftedRotary, chooses_on_host
from hf_w8a8.logs import log_once
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.subclassing import mix_in
from hf_w8a8.versions import CACHE


class FastGeneration(OwnsGraphs):
    """A mixin for models that generate. A float model of such a class behaves as its original class does."""

    _w8a8_kv_cache: str | None

    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        passed = model_kwargs.get(CACHE)
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        if isinstance(passed, GrowingCache) and not passed.layers:
            passed._fit_to(self.config)
        elif passed is None and (ours := _cache_in_place_of(self, model_kwargs.get(CACHE))) is not None:
            model_kwargs[CACHE] = ours
            if generation_config.is_assistant:
                ours.activate_past_recording()

    def prepare_inputs_for_generation(self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)  # type: ignore[misc]
        # Phi-3 drops the cache when its rotary embedding changes, and would go on with a float one of transformers'.
        if isinstance(cache := kwargs.get(CACHE), GrowingCache) and not any(map(_is_cache, inputs.values())):
            cache.reset()
            inputs[CACHE] = cache
        return inputs

    def _sample(
        self: Any,
        input_ids: torch.Tensor,
        logits_processor: list[Any],
        stopping_criteria: list[Any],
        generation_config: GenerationConfig,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        arguments = input_ids, logits_processor, stopping_criteria, generation_config, *args
        sample = functools.partial(super()._sample, *arguments, **kwargs)  # type: ignore[misc]
        if not is_enabled(self) or not _graphs_can_serve(self, kwargs.get(CACHE), generation_config):
            return sample()
        cache = kwargs[CACHE]
        # A deferred check calls these once too often, which a user's own might show.
        callbacks = *logits_processor, *stopping_criteria
        cache.defers_stop_check = all(type(item).__module__.startswith("transformers.") for item in callbacks)
        cache.uses_graphs = True
        try:
            if cache.defers_stop_check and not args and loop.can_serve(self, input_ids, generation_config, kwargs):
                return loop.decode(self, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)
            return sample()
        finally:
            cache.uses_graphs = cache.defers_stop_check = False

    def _prefill(
        self: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        with last_token.alone_is_wanted(self, model_kwargs):
            return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    def _valid_auto_compile_criteria(
        self: Any, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> bool:
        if isinstance(cache := model_kwargs.get(CACHE), GrowingCache):
            return cache.uses_graphs
        return super()._valid_auto_compile_criteria(model_kwargs, generation_config)  # type: ignore[misc]

    def get_compiled_call(self: Any, compile_config: Any) -> Callable[..., Any]:
        compile_call = super().get_compiled_call  # type: ignore[misc]
        stepper = graphs.Stepper(self)

        def step(*args: Any, **inputs: Any) -> Any:
            if getattr(inputs.get(CACHE), "uses_graphs", False) and not args:
                return stepper(inputs)
            return compile_call(compile_config)(*args, **inputs)

        return step


def enable(model: PreTrainedModel, kv_cache: str | None) -> None:
    mix_in(model, FastGeneration)
    model._w8a8_kv_cache = kv_cache
    for module in model.modules():
        if chooses_on_host(module):
            mix_in(module, LiftedRotary)


def disable(model: nn.Module) -> None:
    vars(model).pop("_w8a8_kv_cache", None)
    pools.pop(model, None)


def is_enabled(model: nn.Module) -> bool:
    return "_w8a8_kv_cache" in vars(model)


def why_no_cache(model: PreTrainedModel) -> str | None:
    """Why our caches cannot serve the model."""
    return why_unsupported(model.config) if model._supports_default_dynamic_cache() else "it has a cache of its own"


def _is_cache(value: object) -> bool:
    return isinstance(value, Cache)


def _cache_in_place_of(model: PreTrainedModel, stock: Any) -> GrowingCache | None:
    if not is_enabled(model) or stock is None:
        return None
    is_default = type(stock) is DynamicCache and not stock.offloading
    if model._w8a8_kv_cache == "int8":
        if reason := why_no_cache(model) or (None if is_default else "another kind of cache was asked for"):
            log_once(f"the KV cache of {type(model).__name__} is not INT8: {reason}")
            return None
        return Int8Cache(model.config)
    # The compiler knows transformers' cache, and not ours.
    is_compiled = model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable")
    return GrowingCache(model.config) if is_default and not is_compiled and not graphs.why_never(model) else None


def _graphs_can_serve(model: PreTrainedModel, cache: Any, options: GenerationConfig) -> bool:
    if route_for(model.device).cache is None:
        return False
    if options.disable_compile or not options.use_cache or getattr(cache, "is_compileable", False):
        pool_of(model).last_obstacle = "it set disable_compile, or used a static cache or none"
        return False
    report(model, "decoding", obstacle := _why_not_this_call(model, cache, options))
    return obstacle is None


def _why_not_this_call(model: PreTrainedModel, cache: Any, options: GenerationConfig) -> str | None:
    if options.output_attentions or model.config.output_attentions:
        return "output_attentions is set"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if not isinstance(cache, GrowingCache) or type(cache).update is not Cache.update:
        return graphs.why_never(model) or f"the cache is a {type(cache).__name__}"
    return None
