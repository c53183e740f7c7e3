"""The steps of an encoder-decoder as a decoder's passes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import EncoderDecoderCache, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, ModelOutput

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.kv_cache.cache import GrowingCache, LayerKind, adopt
from hf_w8a8.kv_cache.cross import CROSS, Cross
from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.kv_cache.table import has_its_own_update


class Traits(NamedTuple):
    """One that `masks` hides the encoder's padding from the decoder. One that `is_relative` knows only distances."""

    masks: bool = True
    is_relative: bool = False


# After their first pass, these read nothing of the encoder but the cache. No trial would show that.
_FAMILIES = dict.fromkeys(["bart", "mbart", "marian", "pegasus", "m2m_100"], Traits())
_FAMILIES |= dict.fromkeys(["t5", "mt5"], Traits(is_relative=True)) | {"whisper": Traits(masks=False)}
_OWN_NAMES = {name: f"decoder_{name}" for name in ("input_ids", "attention_mask", "position_ids")}
_ENCODED = ("last_hidden_state", "hidden_states", "attentions")
_OF_THE_ENCODER = ("input_ids", "inputs_embeds", "input_features", "attention_mask", "encoder_outputs")


def traits_of(model: PreTrainedModel) -> Traits | None:
    """None for any other kind of model."""
    is_known = model.config.is_encoder_decoder and original_class(model).__module__.startswith("transformers.models.")
    return _FAMILIES.get(model.config.model_type) if is_known else None


def has_usual_inputs(arguments: dict[str, Any]) -> bool:
    """As `generate` passes them to its loop: both caches, the encoder's outputs, and no embeddings."""
    cache, encoded = arguments.get(CACHE), arguments.get("encoder_outputs")
    has_both = type(cache) is EncoderDecoderCache and isinstance(encoded, ModelOutput)
    return has_both and arguments.get("decoder_inputs_embeds") is None


def is_usual_pass(arguments: dict[str, Any]) -> bool:
    return has_usual_inputs(arguments) and torch.is_tensor(arguments.get("decoder_input_ids"))


def is_step(arguments: dict[str, Any]) -> bool:
    """Of a usual pass."""
    return bool(arguments[CACHE].is_updated.get(0))


def own_cache(cache: Any) -> Any:
    """That of the decoder's own tokens."""
    return cache.self_attention_cache if type(cache) is EncoderDecoderCache else cache


def as_a_decoders(arguments: dict[str, Any], traits: Traits) -> dict[str, Any]:
    cache, mask = arguments[CACHE], arguments.get("attention_mask") if traits.masks else None
    others = {name: value for name, value in arguments.items() if name not in (*_OF_THE_ENCODER, *_OWN_NAMES.values())}
    renamed = {name: arguments.get(own) for name, own in _OWN_NAMES.items()}
    return others | renamed | {CACHE: cache.self_attention_cache, CROSS: Cross(cache.cross_attention_cache, mask)}


def with_the_encoders(outputs: Any, arguments: dict[str, Any]) -> Any:
    encoded = {f"encoder_{name}": arguments["encoder_outputs"].get(name) for name in _ENCODED}
    return type(outputs)(**{**outputs, **encoded, CACHE: arguments[CACHE]})


def checked(cross: Cross, kinds: list[LayerKind], batch: int, device: torch.device) -> Cross:
    """With our cache in place of transformers'. Raises `Uncapturable` unless our kernel can read it."""
    cache, mask = cross
    adopt(cache, kinds)
    if type(cache) is not GrowingCache or has_its_own_update(cache) or set(map(type, cache.layers)) != {GrowingLayer}:
        raise Uncapturable(f"the cache of its cross-attention is a {type(cache).__name__}, or was changed")
    (shape, length), *others = {(layer.kv_shape, layer.cumulative_length) for layer in cache.layers}
    if others or not (shape and shape.has_kernels() and (shape.batch, shape.device) == (batch, device)):
        raise Uncapturable("our attention kernel cannot read the keys of its cross-attention")
    if mask is not None and (type(mask) is not torch.Tensor or (mask.device, mask.shape) != (device, (batch, length))):
        raise Uncapturable("the attention mask does not have one entry for each token of the encoder")
    return Cross(cache, None if mask is None else mask.bool().contiguous())


def run(forward: Callable[..., Any], model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    """The model's own `forward` on a decoder's arguments. Any use of the encoder's states would give NaN."""
    (cross, mask), own, ids = arguments.pop(CROSS), arguments.pop(CACHE), arguments["input_ids"]
    renamed = {_OWN_NAMES.get(name, name): value for name, value in arguments.items() if value is not None}
    unread = torch.full((1,), torch.nan, dtype=model.dtype, device=ids.device)
    encoded = BaseModelOutput(last_hidden_state=unread.expand(len(ids), cross.get_seq_length(), model.config.d_model))
    outputs = forward(
        **renamed, attention_mask=mask, encoder_outputs=encoded, **{CACHE: EncoderDecoderCache(own, cross)}
    )
    return type(outputs)(**{name: value for name, value in outputs.items() if "encoder" not in name} | {CACHE: own})
