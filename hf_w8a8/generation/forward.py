"""A decoder's `forward`, from a graph where one can serve: prompts, turns, beams, guesses and the user's own loop."""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import Cache, PreTrainedModel

from hf_w8a8.compat.cache import CACHE, decoder_config
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.signatures import parameters_of
from hf_w8a8.fallback import Fallback, Uncapturable, describe_error, log_once
from hf_w8a8.generation import long_prompts, positions, spans
from hf_w8a8.generation.decoder import Decoder, own_forward, with_one_token
from hf_w8a8.graphs.cache import Key, bucket, graph_lock, graphs_of
from hf_w8a8.graphs.model_state import DIVISIONS
from hf_w8a8.graphs.passes import DEEPSTACK, KEPT, CapturedPass, FixedPass, Pass, token_axis
from hf_w8a8.kv_cache.cache import GrowingCache, adopt, of_kinds
from hf_w8a8.kv_cache.table import has_its_own_update

MAX_ROWS = 2048  # beyond it the GPU sets the pace
_BY_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "mm_token_type_ids", DEEPSTACK)
_FLAGS = ("use_cache", "return_dict", KEPT)


class OtherCall(Uncapturable):
    """No pass is made for such a call, so nothing is logged."""


class Caller(NamedTuple):
    """`generate` shows nobody what becomes of the padding, and in a call that it `repeats` a step will come again."""

    is_generate: bool = False
    repeats: bool = False
    allows_graphs: bool = True


running_for: ContextVar[Caller | None] = ContextVar("running_for", default=None)


def served(model: PreTrainedModel, arguments: dict[str, Any], tokens: torch.Tensor, caller: Caller) -> Any:
    """The outputs, or None for a call that is left to the model. `tokens` are its ids or embeddings."""
    graphs, obstacle, outputs = graphs_of(model), None, None
    is_step = tokens.shape[1] == 1 and arguments.get(CACHE) is not None
    try:
        outputs, obstacle = _serve(model, arguments, tokens, caller)
    except Fallback as reason:
        obstacle = str(reason)
        if not isinstance(reason, OtherCall):
            log_once(f"{'decoding' if is_step else 'a prompt'} runs without a graph: {obstacle}")
    if not is_step:
        graphs.prompt_obstacle = obstacle
    elif caller.allows_graphs:
        graphs.last_obstacle = obstacle
    return outputs


def _serve(
    model: PreTrainedModel, arguments: dict[str, Any], tokens: torch.Tensor, caller: Caller
) -> tuple[Any, str | None]:
    """With the reason if the pass has run from Python."""
    graphs, (batch, count) = graphs_of(model), tokens.shape[:2]
    inputs = _inputs_of(model, arguments, count, caller)
    is_long = count > 1 and batch * bucket(count) > MAX_ROWS
    if is_long and not (caller.is_generate and long_prompts.takes(inputs)):
        raise OtherCall(f"it has more than {MAX_ROWS} tokens")
    held, facts, serves = None if is_long else graphs.held, graphs.facts, DIVISIONS if count == 1 else ()
    try:
        Decoder.of(model)  # a model of another kind is not worth a look
    except Uncapturable as unsupported:
        raise (unsupported if count == 1 else OtherCall(unsupported)) from None
    if held is None:
        if reason := graphs.look_over(model, serves=serves):
            raise Uncapturable(reason)
        facts = graphs.facts
    decoder = Decoder.of(model)
    call = _pass_of(model, decoder, arguments, inputs, batch, count)
    if is_long:
        return long_prompts.read(model, call), f"it has more than {MAX_ROWS} tokens"
    if count == 1:
        call = spans.with_span(model, call)
    if call.mask is not None and call.padded > count:
        call = call._replace(mask=F.pad(call.mask, (0, call.padded - count), value=True))
    key = decoder.key_of(call, graphs.adapters(), caller.repeats)

    outputs = None
    if held is not None:  # the model is looked over while the GPU works
        with graph_lock:
            if caller.allows_graphs and (graph := graphs.captured.get(key)):
                outputs = graph(call)
                graphs.captured.move_to_end(key)
        if (reason := graphs.look_over(model, serves=serves)) or graphs.facts is not facts:
            if outputs is not None:
                call.take_back()
            if reason:
                raise Uncapturable(reason)
            return _serve(model, arguments, tokens, caller)
    outputs, obstacle = (outputs, None) if outputs is not None else _run(model, call, key, caller)
    if outputs is not None and arguments.get(CACHE) is None and not _uses_cache(model, arguments):
        outputs = type(outputs)(**{name: value for name, value in outputs.items() if value is not call.cache})
    return outputs, obstacle


def _uses_cache(model: PreTrainedModel, arguments: dict[str, Any]) -> bool:
    asked = arguments.get("use_cache")
    return getattr(decoder_config(model.config), "use_cache", True) if asked is None else asked


def check_outputs(model: PreTrainedModel, arguments: dict[str, Any]) -> None:
    for name in ("output_attentions", "output_router_logits"):
        if arguments.get(name) or getattr(model.config, name, False):
            raise OtherCall(f"{name} is set")
    if arguments.get("labels") is not None:
        raise OtherCall("the call takes labels")
    if arguments.get("return_dict") is False or not model.config.return_dict:
        raise OtherCall("return_dict is off")


def _inputs_of(model: PreTrainedModel, arguments: dict[str, Any], count: int, caller: Caller) -> dict[str, Any]:
    """All but the cache and the mask. Raises for what the arguments alone rule out."""
    inputs = {name: value for name, value in arguments.items() if name not in (CACHE, "attention_mask")}
    cache = arguments.get(CACHE)
    check_outputs(model, arguments)
    if getattr(cache, "is_compileable", False) or not isinstance(cache, Cache | None):
        raise OtherCall("the cache is static")
    if count == 1 and not (caller.allows_graphs and cache is not None and cache.get_seq_length()):
        raise OtherCall("it is a prompt of one token, or graphs are off")
    if cache is not None and not _uses_cache(model, arguments):
        raise OtherCall("use_cache is off")
    if count == 1:
        return with_one_token(inputs)
    if not model._w8a8_mixes_plainly:
        raise OtherCall("its attention is not fused in every layer")
    for name, value in inputs.items():
        is_by_token = name in _BY_TOKEN and torch.is_tensor(value) and value.ndim > 1
        is_flag = (name in _FLAGS or name.startswith("output_")) and type(value) in (bool, int) and value >= 0
        if not (value is None or is_flag or (is_by_token and value.shape[token_axis(name)] == count)):
            raise OtherCall(f"the call takes {name}")
    return inputs | {"use_cache": True}


def _pass_of(
    model: PreTrainedModel, decoder: Decoder, arguments: dict[str, Any], inputs: dict[str, Any], batch: int, count: int
) -> Pass:
    cache, mask = arguments.get(CACHE), arguments.get("attention_mask")
    past = 0 if cache is None else int(cache.get_seq_length())
    if decoder.is_composite and not past:
        raise OtherCall("the model builds a prompt's mask itself")
    takes_positions = count > 1 or any(each.name == "position_ids" for each in parameters_of(original_class(model)))
    if inputs.get("position_ids") is None and takes_positions:
        inputs = inputs | {"position_ids": positions.by_default(model, decoder, mask is not None, past, count)}
    if cache is None:
        cache = of_kinds(decoder.kinds)
    adopt(cache, decoder.kinds)
    if not isinstance(cache, GrowingCache) or has_its_own_update(cache):
        raise Uncapturable(f"the cache is a {type(cache).__name__}")
    if (mask := (call := decoder.pass_on(cache, batch, mask, inputs, count)).mask) is not None:
        mask = None if (not past or batch * count > MAX_ROWS) and mask.all() else mask.contiguous()
    return call._replace(mask=mask)


def _run(model: PreTrainedModel, call: Pass, key: Key, caller: Caller) -> tuple[Any, str | None]:
    """Several tokens get the same padding and kernels without a graph, so that no result depends on earlier calls."""
    graphs, forward = graphs_of(model), functools.partial(own_forward, model)
    if reason := graphs.facts.get(key):
        raise Uncapturable(reason)
    obstacle = None if caller.allows_graphs else "it set disable_compile"
    try:
        if caller.allows_graphs and graphs.is_due(key):
            return graphs.replay(key, functools.partial(CapturedPass, model, forward, call), call), None
    except Fallback as reason:
        if call.count == 1:
            raise
        log_once(f"a prompt runs without a graph: {(obstacle := str(reason))}")
    if call.count == 1:
        return None, None
    try:
        return FixedPass(call).run(forward, call), obstacle
    except torch.OutOfMemoryError:
        raise
    except Fallback as reason:
        graphs.facts[key] = str(reason)
        raise
    except Exception as error:  # the plain call runs next, and raises whatever is not the pass's fault
        raise Uncapturable(f"its padded pass raises {describe_error(error)}") from None
