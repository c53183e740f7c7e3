"""The methods of a model and of its `generate` through which our cache, our graphs and our loop come in."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, EncoderDecoderCache, GenerationConfig, PreTrainedModel

from hf_w8a8.compat import private
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import mix_in, original_class
from hf_w8a8.compat.hooks import is_replica
from hf_w8a8.compat.known_code import is_known
from hf_w8a8.compat.releases import is_tested
from hf_w8a8.compat.signatures import by_name
from hf_w8a8.compat.snapshot import Outline, Snapshot
from hf_w8a8.fallback import Fallback, log_once
from hf_w8a8.fusion import last_token
from hf_w8a8.generation import encoder_decoder, first_pass, forward, late_stop, loop, stepper, text_model, trial
from hf_w8a8.generation.decoder import Decoder, is_plain_call, unsupported_model
from hf_w8a8.generation.options import add_special_tokens, merged
from hf_w8a8.graphs.cache import OwnsGraphs, caches, graphs_of, report, undisturbed
from hf_w8a8.graphs.call import is_on_the_kernels
from hf_w8a8.graphs.dynamic_rope import LiftedRope, chooses_on_host
from hf_w8a8.graphs.model_state import SPLIT, division_of
from hf_w8a8.kv_cache.cache import GrowingCache, Int8Cache, adopt, kinds_of, of_kinds, why_unsupported
from hf_w8a8.kv_cache.table import has_its_own_update
from hf_w8a8.ops.dispatch import backend_for

GENERATE = "generate"  # the name of this path's trial
_OF_A_LOOP = ("logits_processor", "stopping_criteria", "generation_config")


@dataclass
class _Call:
    """One call of `generate`. A release may stop calling a method that we override, so it notes those that ran."""

    model: nn.Module
    is_stock: bool
    caller: forward.Caller
    reached: set[str] = field(default_factory=set)
    was_handed_on: bool = False  # to a model inside this one


_call: ContextVar[_Call | None] = ContextVar("call", default=None)


@contextlib.contextmanager
def _calling(model: nn.Module, is_stock: bool, is_undisturbed: bool = False) -> Iterator[_Call]:
    if (outer := _call.get()) and not outer.reached:
        outer.was_handed_on = True
    token = _call.set(call := _Call(model, is_stock, forward.Caller(True, is_undisturbed)))
    caller = forward.running_for.set(call.caller)
    try:
        with undisturbed(is_undisturbed):
            yield call
    finally:
        forward.running_for.reset(caller)
        _call.reset(token)


def _note(model: nn.Module, event: str) -> bool:
    """Whether the running call is left to transformers."""
    if (call := _call.get()) is None or call.model is not model:
        return False
    call.reached.add(event)
    return call.is_stock


def _entry(method: Callable[..., Any]) -> Callable[..., Any]:
    """In a call that is left to transformers the method is passed over, whatever its arguments have become."""

    @functools.wraps(method)
    def enter(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and _note(self, method.__name__):
            return getattr(super(FastGeneration, self), method.__name__)(*args, **kwargs)
        return method(self, *args, **kwargs)

    return enter


class FastGeneration(OwnsGraphs):
    """A mixin for models that generate. A float model of such a class behaves as its original class does."""

    _w8a8_kv_cache: str | None
    _w8a8_mixes_plainly: bool  # all that mixes its tokens is fused, so we know what it does with several
    _w8a8_is_latent: bool
    _w8a8_is_split: bool  # across processes

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = not (torch.compiler.is_compiling() or torch.is_grad_enabled() or is_plain_call.get())
        if is_wanted and is_enabled(self) and (outputs := _from_a_pass(self, args, kwargs)) is not None:
            return outputs
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        generate = super().generate  # type: ignore[misc]
        if not is_enabled(self) or torch.compiler.is_compiling():
            return generate(*args, **kwargs)
        # Without our cache nothing here serves the model, so it is not worth a trial.
        if _note(self, "generate") or (not is_tested() and why_no_cache(self)):
            with _calling(self, is_stock=True):
                return generate(*args, **kwargs)
        refusal = _why_refused(self)
        graphs_of(self).cache_obstacle = None
        with _calling(self, bool(refusal), _runs_no_users_code(args, kwargs)) as call:
            result = generate(*args, **kwargs)
        if not call.was_handed_on:
            _report_what_did_not_run(self, call.reached, refusal)
        return result

    def _prepare_generation_config(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        merge = functools.partial(super()._prepare_generation_config, generation_config, *args)  # type: ignore[misc]
        is_usual = generation_config is None and not args and _may_remember(self, "_prepare_generation_config")
        return merged(self, merge, kwargs) if is_usual else merge(**kwargs)

    def _prepare_special_tokens(self: Any, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        add = functools.partial(super()._prepare_special_tokens, generation_config, *args, **kwargs)  # type: ignore[misc]
        may_warn = args != (True,) and kwargs.get("batch_size") != 1
        if may_warn or kwargs.get("device") is None or not _may_remember(self, "_prepare_special_tokens"):
            return add()
        return add_special_tokens(generation_config, add, (args, kwargs, self.config.is_encoder_decoder))

    @_entry
    def _prepare_cache_for_generation(
        self: Any, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        passed = model_kwargs.get(CACHE)
        if (call := _call.get()) and call.model is self:
            call.caller = call.caller._replace(allows_graphs=not generation_config.disable_compile)
            forward.running_for.set(call.caller)
        super()._prepare_cache_for_generation(generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]
        if isinstance(passed, GrowingCache) and not passed.layers:
            passed._fit_to(self.config)
        elif (
            type(passed) is DynamicCache
            and is_enabled(self)
            and not (_is_compiled(self) or self.config.is_encoder_decoder)
        ):
            with contextlib.suppress(Fallback):
                adopt(passed, Decoder.of(self).kinds)
        elif passed is None and (ours := _cache_in_place_of(self, model_kwargs.get(CACHE))) is not None:
            model_kwargs[CACHE] = ours
            if generation_config.is_assistant:
                ours.activate_past_recording()

    @_entry
    def prepare_inputs_for_generation(self: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)  # type: ignore[misc]
        # Phi-3 drops the cache when its RoPE changes, and would go on with a float one of transformers'.
        if isinstance(cache := kwargs.get(CACHE), GrowingCache) and not any(map(_is_cache, inputs.values())):
            cache.reset()
            inputs[CACHE] = cache
        return inputs

    @_entry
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
        cache, streamer = encoder_decoder.own_cache(kwargs[CACHE]), args[1] if len(args) > 1 else kwargs.get("streamer")
        # A deferred check calls these once too often, which a user's own might show.
        is_plain = all(map(_is_transformers_own, (*logits_processor, *stopping_criteria)))
        is_ours = is_plain and not args and loop.can_serve(self, input_ids, generation_config, kwargs)
        if self.config.is_encoder_decoder and not (is_ours and encoder_decoder.has_usual_inputs(kwargs)):
            return sample()  # its steps then get their graphs in `forward`
        with _stepping(cache, is_plain, streamer):
            if is_ours:
                return loop.decode(self, input_ids, logits_processor, stopping_criteria, generation_config, **kwargs)
            must_not_overrun = generation_config.is_assistant or cache.state_layers or self._w8a8_is_split
            cache.defers_stop_check = is_plain and input_ids.is_cuda and not must_not_overrun
            with late_stop.undoing(cache, input_ids, generation_config.do_sample) as finish:
                finish(result := sample())
        return result

    @_entry
    def _assisted_decoding(self: Any, input_ids: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        rest = dict(kwargs)
        processors, criteria, options = (rest.pop(name, ()) for name in _OF_A_LOOP)
        if (
            is_tested()
            and is_enabled(self)
            and not (args or self.config.is_encoder_decoder)
            and all(map(_is_transformers_own, (*processors, *criteria)))
            and _graphs_can_serve(self, rest.get(CACHE), options)
            and loop.can_serve(self, input_ids, options, rest)
            and (guesser := loop.guesser_for(self, input_ids, criteria, options, rest))
        ):
            with _stepping(rest[CACHE], True, rest.get("streamer")):
                return loop.decode(self, input_ids, processors, criteria, options, guesser=guesser, **rest)
        return super()._assisted_decoding(input_ids, *args, **kwargs)  # type: ignore[misc]

    @_entry
    def _prefill(
        self: Any, input_ids: Any, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        with last_token.last_token_only(self, model_kwargs):
            return super()._prefill(input_ids, generation_config, model_kwargs, *args, **kwargs)  # type: ignore[misc]

    @_entry
    def _valid_auto_compile_criteria(
        self: Any, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> bool:
        if isinstance(cache := model_kwargs.get(CACHE), GrowingCache):
            return cache.uses_graphs
        return super()._valid_auto_compile_criteria(model_kwargs, generation_config)  # type: ignore[misc]

    @_entry
    def get_compiled_call(self: Any, compile_config: Any) -> Callable[..., Any]:
        compile_call = super().get_compiled_call  # type: ignore[misc]
        stepper_for = functools.cache(functools.partial(stepper.Stepper, self))

        def step(*args: Any, **inputs: Any) -> Any:
            if isinstance(cache := inputs.get(CACHE), GrowingCache) and cache.uses_graphs and not args:
                late_stop.note_step(cache)
                return stepper_for(cache.watch)(inputs)
            return compile_call(compile_config)(*args, **inputs)

        return step


@contextlib.contextmanager
def _stepping(cache: GrowingCache, is_plain: bool, streamer: Any) -> Iterator[None]:
    """A streamer is there to look on, and a small model has no time for a whole snapshot."""
    is_unseen = streamer is None or _is_transformers_own(streamer)
    cache.uses_graphs, cache.watch = True, Snapshot if not is_plain else None if is_unseen else Outline
    try:
        yield
    finally:
        cache.uses_graphs, cache.defers_stop_check, cache.watch = False, False, None


def _may_remember(model: PreTrainedModel, method: str) -> bool:
    """We know all that this method of transformers reads."""
    return not torch.compiler.is_compiling() and is_enabled(model) and is_tested() and loop.is_stock(model, method)


def _from_a_pass(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (arguments := by_name(original_class(model), args, kwargs)) is None:
        return None
    if CACHE not in arguments and "past_key_values" in arguments:  # its older name
        arguments[CACHE] = arguments.pop("past_key_values")
    if not (traits := encoder_decoder.traits_of(model)):
        return _served(model, arguments)
    if not encoder_decoder.is_usual_pass(arguments):
        return None
    if encoder_decoder.is_step(arguments):
        outputs = _served(model, encoder_decoder.as_a_decoders(arguments, traits))
        return outputs and encoder_decoder.with_the_encoders(outputs, arguments)
    caller = _caller_of(model, arguments["decoder_input_ids"], 2)
    is_first = caller and caller.allows_graphs and not arguments[CACHE].get_seq_length()
    return first_pass.served(model, arguments, traits) if is_first else None


def _served(model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    tokens: Any = embeds if ids is None else ids
    caller = (ids is None) != (embeds is None) and _caller_of(model, tokens, 2 + (ids is None))
    return forward.served(model, arguments, tokens, caller) if caller else None


def _caller_of(model: PreTrainedModel, tokens: torch.Tensor, axes: int) -> forward.Caller | None:
    """None for a call that no pass may serve."""
    if not is_on_the_kernels(tokens) or tokens.ndim != axes or not tokens.numel():
        return None
    if torch.is_autocast_enabled(tokens.device.type):
        return None
    if (call := _call.get()) and call.model is model:
        return None if _note(model, "forward") else call.caller
    if is_replica(model) or (not is_tested() and (why_no_cache(model) or _why_refused(model))):
        return None
    return forward.Caller()


def _why_refused(model: PreTrainedModel) -> str | None:
    both_ways = functools.partial(trial.generate_both_ways, without_ours=lambda twin: _calling(twin, True))
    return trial.why_refused(model, GENERATE, both_ways)


def _runs_no_users_code(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    callbacks = *(kwargs.get("logits_processor") or ()), *(kwargs.get("stopping_criteria") or ())
    others = (kwargs.get(name) for name in ("streamer", "prefix_allowed_tokens_fn", "custom_generate"))
    return len(args) <= 2 and all(each is None for each in others) and all(map(_is_transformers_own, callbacks))


def _is_compiled(model: PreTrainedModel) -> bool:
    """The compiler knows transformers' cache, and not ours."""
    return model._compiled_call_impl is not None or hasattr(model.forward, "_torchdynamo_orig_callable")


def enable(model: PreTrainedModel, kv_cache: str | None, mixes_plainly: bool, is_latent: bool) -> None:
    mix_in(model, FastGeneration)
    model._w8a8_kv_cache, model._w8a8_mixes_plainly, model._w8a8_is_latent = kv_cache, mixes_plainly, is_latent
    model._w8a8_is_split = division_of(model) == SPLIT
    for module in model.modules():
        if chooses_on_host(module):
            mix_in(module, LiftedRope)
    if mixes_plainly:
        text_model.enable(model)


def disable(model: nn.Module) -> None:
    for name in ("_w8a8_kv_cache", "_w8a8_mixes_plainly", "_w8a8_is_latent", "_w8a8_is_split"):
        vars(model).pop(name, None)
    caches.pop(model, None)


def is_enabled(model: nn.Module) -> bool:
    return "_w8a8_kv_cache" in vars(model)


def why_no_cache(model: PreTrainedModel) -> str | None:
    """Why our caches cannot serve the model."""
    if reason := private.why_missing(private.supports_dynamic_cache, private.DynamicSlidingWindowLayer):
        return reason
    return why_unsupported(model.config) if model._supports_default_dynamic_cache() else "it has a cache of its own"


def _report_what_did_not_run(model: PreTrainedModel, reached: set[str], refusal: str | None) -> None:
    if model._w8a8_kv_cache == "int8" and (refusal or "_prepare_cache_for_generation" not in reached):
        _report_float_cache(model, refusal or "the call did not ask for our cache")
    if backend_for(model.device).kernels and (refusal or reached.isdisjoint({"_sample", "forward"})):
        report(model, "decoding", refusal or "the call did not reach our step")


def _report_float_cache(model: PreTrainedModel, reason: str) -> None:
    graphs_of(model).cache_obstacle = reason
    log_once(f"the KV cache of {type(model).__name__} is not INT8: {reason}")


def _is_transformers_own(callback: object) -> bool:
    """`prefix_allowed_tokens_fn` comes inside one of its classes. Our own streamers only pass tokens on."""
    is_own = type(callback).__module__.startswith(("transformers.", "hf_w8a8."))
    return is_own and all(is_known(value) for value in vars(callback).values() if callable(value))


def _is_cache(value: object) -> bool:
    return isinstance(value, Cache)


def _cache_in_place_of(model: PreTrainedModel, stock: Any) -> GrowingCache | None:
    if not is_enabled(model) or stock is None:
        return None
    is_default = type(stock) is DynamicCache and not stock.offloading
    if model._w8a8_kv_cache == "int8":
        if reason := why_no_cache(model) or (None if is_default else "another kind of cache was asked for"):
            _report_float_cache(model, reason)
            return None
        return of_kinds(kinds_of(stock), Int8Cache)
    can_serve = (
        is_default
        and not (_is_compiled(model) or model.config.is_encoder_decoder)
        and not unsupported_model(model, stock)
    )
    return of_kinds(kinds_of(stock)) if can_serve else None


def _graphs_can_serve(model: PreTrainedModel, cache: Any, options: GenerationConfig) -> bool:
    if backend_for(model.device).kernels is None:
        return False
    if options.disable_compile or not options.use_cache or getattr(cache, "is_compileable", False):
        graphs_of(model).last_obstacle = "it set disable_compile, or used a static cache or none"
        return False
    if encoder_decoder.traits_of(model) and type(cache) is EncoderDecoderCache and not _is_compiled(model):
        with contextlib.suppress(Fallback):
            adopt(cache := cache.self_attention_cache, Decoder.of(model).kinds)
    if obstacle := _unsupported_call(model, cache, options):  # only a replay takes it back: a call may have no step
        report(model, "decoding", obstacle)
    return obstacle is None


def _unsupported_call(model: PreTrainedModel, cache: Any, options: GenerationConfig) -> str | None:
    if options.output_attentions or model.config.output_attentions:
        return "output_attentions is set"
    if torch.is_autocast_enabled(model.device.type):
        return "autocast is on"
    if not isinstance(cache, GrowingCache) or has_its_own_update(cache):
        return unsupported_model(model) or f"the cache is a {type(cache).__name__}"
    return None
