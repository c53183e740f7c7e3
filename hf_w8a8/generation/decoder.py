"""What a model must be for passes of fixed shape, and which graph a pass gets."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from itertools import chain, groupby
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from hf_w8a8.attention.problem import is_standard
from hf_w8a8.compat.cache import decoder_config
from hf_w8a8.compat.known_code import why_unknown_attention
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.fusion.last_token import last_token_only
from hf_w8a8.fusion.switch import Fusion, fusion_of
from hf_w8a8.generation import encoder_decoder
from hf_w8a8.graphs.cache import Key, bucket, graphs_of
from hf_w8a8.graphs.model_state import DIVISIONS, OFFLOADED, PLAIN, SPREAD
from hf_w8a8.graphs.passes import KEPT, Pass
from hf_w8a8.kv_cache.cache import GrowingCache, LayerKind, kinds_of, why_unsupported
from hf_w8a8.kv_cache.cross import CROSS
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.kv_cache.state import Forms
from hf_w8a8.ops.dispatch import backend_for

_STATES_HELD = 10  # the memory that a prompt's graph reserves, in hidden states
_COPIES_HELD = 4  # the same for a padded step, in hidden states for each token of its span
is_plain_call: ContextVar[bool] = ContextVar("is_plain_call", default=False)


@contextlib.contextmanager
def plainly() -> Iterator[None]:
    """Within it, `forward` is the model's own."""
    token = is_plain_call.set(True)
    try:
        yield
    finally:
        is_plain_call.reset(token)


def own_forward(model: PreTrainedModel, **arguments: Any) -> Any:
    """For rows whose last need not be a sequence's last token."""
    with plainly(), last_token_only(model, {}):
        return (
            encoder_decoder.run(model.forward, model, arguments) if CROSS in arguments else model.forward(**arguments)
        )


class Decoder(NamedTuple):
    """What is known of a model that passes can serve. Early exit makes it fewer `layers` for a while.

    `cached` has, by its place in the cache, the shapes of a sequence's two tensors in each layer that is fused.
    """

    layers: int
    kinds: list[LayerKind]
    cached: dict[int, tuple[torch.Size, torch.Size]]
    width: int
    vocabulary: int
    dtype: torch.dtype
    device: torch.device
    is_composite: bool
    devices: frozenset[torch.device]

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Decoder":
        """Raises `Uncapturable`. It counts only once the model has been looked over."""
        own, facts = decoder_config(model.config), graphs_of(model).facts
        if (key := ("decoder", getattr(own, "num_hidden_layers", None))) not in facts:
            if reason := unsupported_model(model):
                raise Uncapturable(reason)
            config, kinds = model.config.get_text_config(decoder=True), kinds_of(DynamicCache(config=model.config))
            layers = sum(kind.has_keys + kind.is_indexed for kind in kinds[: config.num_hidden_layers])
            cached = {
                place: (first, second)
                for fusion, layer in fusions_of(model)
                for place, first, second in fusion.cached(layer)
            }
            sizes = getattr(config, "hidden_size", 0), getattr(config, "vocab_size", 0) if model.can_generate() else 0
            devices = frozenset(parameter.device for parameter in model.parameters())
            facts[key] = cls(layers, kinds, cached, *sizes, model.dtype, model.device, own is not model.config, devices)
        return facts[key]

    def pass_on(self, cache: GrowingCache, batch: int, mask: Any, inputs: dict[str, Any], count: int = 1) -> Pass:
        """Raises `Uncapturable` unless the cache and the mask are as a pass needs them."""
        if not {GrowingLayer}.issuperset(map(type, layers := cache.key_layers)):
            raise Uncapturable("the cache's tensors were replaced")
        if kinds_of(cache) != self.kinds:
            raise Uncapturable("the cache was not made from this model's config")
        layers, states = layers[: self.layers], cache.state_layers
        if len({layer.cumulative_length for layer in layers}) != 1:
            raise Uncapturable("the cache's layers differ in length")
        if any(layer.record_past for layer in states.values()):
            raise Uncapturable("the cache records past states")
        past, first_states = layers[0].cumulative_length, {}
        if past:
            kv_shapes: Any = [layer.kv_shape for layer in layers]
        else:
            places = [place for place, kind in enumerate(self.kinds) if kind.has_keys][: self.layers]
            if not self.cached.keys() >= {*places, *states}:
                raise Uncapturable("its attention is not fused in every layer")
            kv_shapes = [self._kv_shape(batch, *self.cached[place]) for place in places]
            first_states = {place: self._forms(batch, *self.cached[place]) for place in states}
        if not all(each and each.batch == batch and each.device in self.devices for each in set(kv_shapes)):
            raise Uncapturable("the cache holds other sequences, or keys that are unlike its values")
        if mask is not None and (
            type(mask) is not torch.Tensor or (mask.device, mask.shape) != (self.device, (batch, past + count))
        ):
            raise Uncapturable("the attention mask does not have one entry for each token")
        if CROSS in inputs:
            if len(self.devices) > 1:
                raise Uncapturable(SPREAD)
            inputs = inputs | {CROSS: encoder_decoder.checked(inputs[CROSS], self.kinds, batch, self.device)}
        return Pass(cache, kv_shapes, None if mask is None else mask.bool(), inputs, count, first_states)

    def _kv_shape(self, batch: int, keys: torch.Size, values: torch.Size) -> KVShape:
        return _kv_shape(batch, keys[0], keys[2], values[2], self.dtype, self.device)

    def _forms(self, batch: int, conv: torch.Size, memory: torch.Size) -> Forms:
        return [((batch, *conv), self.dtype, self.device), ((batch, *memory), torch.float32, self.device)]

    def key_of(self, call: Pass, adapters: Hashable, repeats: bool) -> Key:
        """The last two entries of a step's form change as its cache grows."""
        layers = (
            (shape, layer.int8, layer.sliding_window) for shape, layer in zip(call.kv_shapes, call.layers, strict=True)
        )
        states = (tuple(map(tuple, forms)) for forms in call.state_forms.values())
        runs = tuple((kind, len(list(run))) for kind, run in groupby(chain(layers, states)))  # each step hashes the key
        described = tuple((name, self._describe(name, value, call)) for name, value in sorted(call.inputs.items()))
        if call.count == 1:  # without a span it holds next to nothing
            held = call.kv_shapes[0].batch * call.span * _COPIES_HELD * self.width * self.dtype.itemsize
            return Key("decode", (runs, described, adapters, call.is_short, call.span), self.device, held, repeats)
        is_empty, rows = not call.layers[0].cumulative_length, call.kv_shapes[0].batch * call.padded
        kept = _STATES_HELD + (len(self.kinds) + 1) * bool(call.inputs.get("output_hidden_states"))
        logits = call.kv_shapes[0].batch * (bucket(call.kept) or call.padded) * self.vocabulary
        held = (rows * kept * self.width + logits) * self.dtype.itemsize
        return Key("prefill", (runs, described, adapters, is_empty, is_empty and call.mask is None), self.device, held)

    def _describe(self, name: str, value: Any, call: Pass) -> Hashable:
        if type(value) is torch.Tensor and value.device == self.device:
            return *call.padded_shape(name), value.dtype
        if name == CROSS:
            return len(value.cache.layers), value.cache.layers[0].kv_shape
        if name == KEPT and call.count > 1:
            return bucket(call.kept)
        if isinstance(value, PLAIN):
            return value
        if isinstance(value, list | tuple) and all(isinstance(item, PLAIN) for item in value):
            return tuple(value)
        raise Uncapturable(f"the step takes {name}, which is no plain value or tensor on {self.device}")


def with_one_token(inputs: dict[str, Any]) -> dict[str, Any]:
    """Some models pass the types of all tokens."""
    kinds = inputs.get("mm_token_type_ids")
    return inputs if kinds is None else inputs | {"mm_token_type_ids": kinds[:, -1:]}


@functools.lru_cache(maxsize=64)
def _kv_shape(batch: int, heads: int, size: int, value_size: int, dtype: torch.dtype, device: torch.device) -> KVShape:
    return KVShape(batch, heads, size, dtype, device).with_values(value_size)


def fusions_of(model: PreTrainedModel) -> list[tuple[Fusion, torch.nn.Module]]:
    """Of its decoder's layers."""
    config = model.config.get_text_config(decoder=True)
    return [(fusion, module) for module in model.modules() if (fusion := fusion_of(module)) and fusion.config is config]


def unsupported_model(model: PreTrainedModel, stock: DynamicCache | None = None) -> str | None:
    """What rules out graphs for this kind of model on its device. `stock` is its default cache, if one is at hand."""
    if backend_for(model.device).kernels is None:
        return f"the kernels do not run on {model.device}"
    if not encoder_decoder.traits_of(model) and (reason := why_unsupported(model.config, stock)):
        return reason
    config = decoder_config(model.config)
    if not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if not is_standard(config._attn_implementation):
        return why_unknown_attention(config._attn_implementation) or f"its attention is {config._attn_implementation}"
    if not getattr(model, "_supports_default_dynamic_cache", lambda: True)():
        return "it has a cache of its own"
    return None


def unsupported_state(model: PreTrainedModel, tensors: list[torch.Tensor] | None = None) -> str | None:
    """`unsupported_model`, and what rules out graphs for its steps until the model is changed."""
    for_now = graphs_of(model).look_over(model, tensors, DIVISIONS)
    # Of a model that is spread or offloaded, `unsupported_model` knows only the first device.
    if for_now in (OFFLOADED, SPREAD):
        return for_now
    try:
        Decoder.of(model)
    except Uncapturable as obstacle:
        return str(obstacle)
    return for_now
