"""A graph for the first pass of an encoder-decoder's decoder, which fills both caches.

The encoder's states are padded to a bucket, and masked. The graph has its own caches, and the caller gets copies.
"""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Fallback, Uncapturable, log_once
from hf_w8a8.generation.decoder import Decoder, own_forward
from hf_w8a8.generation.encoder_decoder import Traits, with_the_encoders
from hf_w8a8.generation.forward import OtherCall, check_outputs
from hf_w8a8.graphs import capture
from hf_w8a8.graphs.cache import MAX_BYTES, Key, bucket, graph_lock, graphs_of
from hf_w8a8.graphs.call import CapturedCall
from hf_w8a8.graphs.handles import serving_handles
from hf_w8a8.kv_cache.cache import GrowingCache, adopt, of_kinds
from hf_w8a8.kv_cache.table import has_its_own_update

MAX_TOKENS = 8  # longer prompts seldom have the same length twice
_READ = ("decoder_input_ids", "attention_mask", "encoder_outputs", CACHE, "use_cache", "return_dict")


def served(model: PreTrainedModel, arguments: dict[str, Any], traits: Traits) -> Any:
    """The outputs, or None for a call that is left to the model."""
    outputs, obstacle = None, None
    try:
        outputs = _serve(model, arguments, traits)
    except Fallback as reason:
        obstacle = str(reason)
        if not isinstance(reason, OtherCall):
            log_once(f"the decoder's first pass runs without a graph: {obstacle}")
    graphs_of(model).prompt_obstacle = obstacle
    return outputs


def _serve(model: PreTrainedModel, arguments: dict[str, Any], traits: Traits) -> Any:
    graphs, cache, inputs = graphs_of(model), arguments[CACHE], _inputs_of(model, arguments, traits)
    if reason := graphs.look_over(model):
        raise Uncapturable(reason)
    kinds, states = Decoder.of(model).kinds, inputs[1]
    if (held := 3 * len(kinds) * states.nbytes) > MAX_BYTES // 2:
        raise OtherCall("its caches are too large to be kept twice")
    own, cross = cache.self_attention_cache, cache.cross_attention_cache
    for each in (own, cross):
        adopt(each, kinds)
        if type(each) is not GrowingCache or has_its_own_update(each):
            raise OtherCall(f"the cache is a {type(each).__name__}")

    form = tuple((each.shape, each.dtype) for each in inputs), graphs.adapters()
    key, run = Key("prefill", form, states.device, held), functools.partial(_run, model)
    with graph_lock:
        if graphs.is_due(key):
            kind, logits, filled = graphs.replay(key, functools.partial(CapturedCall, model, run, inputs), *inputs)
            logits, filled = logits.clone(), [list(map(copy.copy, layers)) for layers in filled]
        else:
            kind, logits, filled = run(*inputs)
    own.layers, cross.layers = filled
    for place, layer in enumerate(cross.layers):
        layer.take_back(states.shape[1] - arguments["encoder_outputs"][0].shape[1])
        cache.is_updated[place] = True
    return with_the_encoders(kind(logits=logits, **{CACHE: cache}), arguments)


def _inputs_of(model: PreTrainedModel, arguments: dict[str, Any], traits: Traits) -> list[torch.Tensor]:
    """The decoder's tokens, the encoder's states and, where the model takes it, their mask."""
    check_outputs(model, arguments)
    others = [name for name, value in arguments.items() if not (name in _READ or value is None or value is False)]
    if others or model.config.output_hidden_states or not arguments.get("use_cache"):
        raise OtherCall(f"the call takes {others[0]}" if others else "the call asks for other outputs")
    if graphs_of(model).adapters():
        raise OtherCall("it has PEFT adapters")
    ids, states, mask = arguments["decoder_input_ids"], arguments["encoder_outputs"][0], arguments.get("attention_mask")
    if ids.shape[1] > MAX_TOKENS or states.ndim != 3 or states.device != ids.device:
        raise OtherCall(f"it has more than {MAX_TOKENS} tokens, or unusual states of the encoder")
    if not traits.masks:
        return [ids, states]
    mask = ids.new_ones(states.shape[:2]) if mask is None else mask
    if (mask.shape, mask.device) != (states.shape[:2], states.device):
        raise OtherCall("the attention mask does not have one entry for each token of the encoder")
    padding = max(bucket(states.shape[1]), 32) - states.shape[1]
    return [ids, F.pad(states, (0, 0, 0, padding)), F.pad(mask, (0, padding))]


def _run(model: PreTrainedModel, ids: torch.Tensor, states: torch.Tensor, mask: torch.Tensor | None = None) -> Any:
    caches = [of_kinds(Decoder.of(model).kinds) for _ in range(2)]
    given = {"encoder_outputs": BaseModelOutput(last_hidden_state=states), CACHE: EncoderDecoderCache(*caches)}
    with capture.as_if_capturing(), capture.ScalarsOnDevice(), serving_handles(model.config._attn_implementation):
        outputs = own_forward(model, decoder_input_ids=ids, attention_mask=mask, use_cache=True, **given)
    return type(outputs), outputs.logits, [each.layers for each in caches]
