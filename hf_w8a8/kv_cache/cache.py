"""The KV caches that `generate` uses on a quantized model."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import Cache, CacheLayerMixin, DynamicCache, DynamicLayer, PreTrainedConfig

from hf_w8a8.compat.private import DynamicSlidingWindowLayer, HybridFullLayer, HybridSlidingLayer, LinearAttentionLayer
from hf_w8a8.kv_cache.beams import reordered_in_place
from hf_w8a8.kv_cache.indexed import CHOOSES_TOKENS, IndexedLayer
from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.kv_cache.state import HybridLayer, StateLayer
from hf_w8a8.kv_cache.table import CountsByItsKeys

_HYBRID = HybridLayer, HybridFullLayer, HybridSlidingLayer
_WITH_STATES = frozenset({StateLayer, HybridLayer})


class LayerKind(NamedTuple):
    """What a layer of a cache holds: keys and values within a `window`, and so many pairs of `states`.

    One with neither is an empty object of its `own_class`.
    """

    has_keys: bool = True
    window: int | None = None
    states: int = 0
    own_class: Any = None
    is_indexed: bool = False

    @classmethod
    def of(cls, layer: Any) -> "LayerKind | None":
        """None for a layer of transformers that holds anything else."""
        if (kind := type(layer)) is GrowingLayer and layer.sliding_window is None:
            return _FULL  # each pass asks this of each layer
        if kind is IndexedLayer or (kind.__module__, kind.__name__) == (Cache.__module__, "DynamicIndexedLayer"):
            return cls(is_indexed=True)
        has_keys = kind in (GrowingLayer, DynamicLayer, DynamicSlidingWindowLayer, *_HYBRID)
        has_states = kind in (StateLayer, LinearAttentionLayer, *_HYBRID)
        if has_keys or has_states:
            window = layer.sliding_window if getattr(layer, "is_sliding", False) else None
            return cls(has_keys, window, layer.number_of_states if has_states else 0)
        return (
            cls(False, own_class=kind) if (kind.__module__, kind.__name__) == (Cache.__module__, "DummyLayer") else None
        )

    def made_of(self, keys: Any, state: Any, index: Any) -> Any:
        if self.is_indexed:
            return IndexedLayer(keys, index)
        if self.has_keys:
            return HybridLayer(keys, state) if self.states else keys
        return state if self.states else self.own_class()

    def empty(self, int8: bool) -> Any:
        state = StateLayer(number_of_states=self.states) if self.states else None
        return self.made_of(GrowingLayer(int8, self.window), state, GrowingLayer() if self.is_indexed else None)


_FULL = LayerKind()


class GrowingCache(CountsByItsKeys, DynamicCache):
    """A float `DynamicCache` that appends in place, and that our attention kernel and CUDA graphs can read."""

    _int8 = False
    # Set by `generate`, for the length of one call.
    uses_graphs = defers_stop_check = False
    watch: Any = None

    def __init__(self, config: PreTrainedConfig | None = None) -> None:
        Cache.__init__(self, layer_class_to_replicate=functools.partial(GrowingLayer, self._int8))
        if config is not None:
            self._fit_to(config)

    def _fit_to(self, config: PreTrainedConfig) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"{type(self).__name__} takes a model's config, not {type(config).__name__}.")
        if reason := why_unsupported(config):
            raise ValueError(f"{type(self).__name__} cannot serve this model: {reason}.")
        self.layers = [kind.empty(self._int8) for kind in kinds_of(DynamicCache(config=config))]

    @property
    def key_layers(self) -> list[Any]:
        """What holds keys and values."""
        if {GrowingLayer}.issuperset(map(type, self.layers)):  # each pass asks several times
            return list(self.layers)
        found = []
        for layer in self.layers:
            if isinstance(layer, CacheLayerMixin):
                found.append(layer.kv if type(layer) in (HybridLayer, IndexedLayer) else layer)
            if type(layer) is IndexedLayer and layer.index.cumulative_length:
                found.append(layer.index)
        return found

    def layers_made_of(self, key_layers: Iterable[Any], states: Mapping[int, Any]) -> list[Any]:
        """Like its own, from others in the place of its `key_layers` and `state_layers`, while those last."""
        left, layers = iter(key_layers), []
        for place, (layer, kind) in enumerate(zip(self.layers, kinds_of(self), strict=True)):
            if (keys := next(left, None) if kind.has_keys else False) is None:
                break
            index = next(left, None) if kind.is_indexed and layer.index.cumulative_length else GrowingLayer()
            layers.append(kind.made_of(keys, states.get(place), index))
        return layers

    @property
    def state_layers(self) -> dict[int, StateLayer]:
        """By their places."""
        if _WITH_STATES.isdisjoint(map(type, self.layers)):
            return {}
        held = ((place, each) for place, each in enumerate(self.layers) if type(each) in _WITH_STATES)
        return {place: each.state if type(each) is HybridLayer else each for place, each in held}

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if not reordered_in_place(self.key_layers, beam_idx):
            return super().reorder_cache(beam_idx)
        for layer in self.state_layers.values():
            layer.reorder_cache(beam_idx)

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds."""
        return sum(getattr(layer, "nbytes", 0) for layer in self.layers)


def _with_states_only(name: str) -> Any:
    """For a method that a hybrid model calls. Made without a config, the cache learns of it no sooner."""

    def method(self: GrowingCache, *args: Any, **kwargs: Any) -> Any:
        if _WITH_STATES.isdisjoint(map(type, self.layers)):
            raise ValueError(
                f"This model's cache holds more than keys and values. Pass {type(self).__name__}(model.config)."
            )
        return getattr(super(GrowingCache, self), name)(*args, **kwargs)

    return method


for _name in (
    "has_previous_state",
    "get_conv_state",
    "update_conv_state",
    "get_recurrent_state",
    "update_recurrent_state",
):
    if hasattr(Cache, _name):
        setattr(GrowingCache, _name, _with_states_only(_name))


class Int8Cache(GrowingCache):
    """Keys and values in INT8, with a scale for each token and head. It takes about half the memory of a 16-bit cache.

    Pass it to `generate` or `forward` of any decoder-only attention model, quantized or not, as you would a
    `DynamicCache`. Given the model's `config`, sliding-window layers keep only their window. A hybrid
    model needs its `config`, and keeps its recurrent states in float.
    """

    _int8 = True


def of_kinds(kinds: Sequence[LayerKind], kind: type[GrowingCache] = GrowingCache) -> GrowingCache:
    """An empty one, without the cost of reading a config."""
    cache = kind()
    cache.layers = [each.empty(kind._int8) for each in kinds]
    return cache


def adopt(cache: Any, kinds: Sequence[LayerKind]) -> None:
    """Makes transformers' default cache one of ours in place, where that changes nothing else."""
    if (
        type(cache) is not DynamicCache
        or cache.offloading
        or "update" in vars(cache)
        or any(kind.is_indexed for kind in kinds)
    ):
        return
    stock = cache.layers or [DynamicLayer() for _ in kinds]
    if list(map(LayerKind.of, stock)) != list(kinds) or any(getattr(layer, "record_past", False) for layer in stock):
        return
    filled = [kind.has_keys and layer.get_seq_length() for kind, layer in zip(kinds, stock, strict=True)]
    if any(length and layer.keys.requires_grad for length, layer in zip(filled, stock, strict=True)):
        return
    ours = of_kinds(kinds)
    for place, layer in ours.state_layers.items():
        layer.__dict__.update({name: vars(stock[place])[name] for name in vars(layer)})
    for layer, old, length in zip(ours.layers, stock, filled, strict=True):
        if length:
            layer.update(old.keys, old.values)
            layer._start, layer.cumulative_length = length - old.keys.shape[2], length  # a window has dropped some
    cache.__class__, cache.__dict__ = GrowingCache, vars(cache) | vars(ours)


def why_unsupported(config: PreTrainedConfig, stock: DynamicCache | None = None) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not hasattr(config.get_text_config(decoder=True), "num_hidden_layers"):  # CTC models `generate` too
        return "its config describes no decoder layers"
    layers = (DynamicCache(config=config) if stock is None else stock).layers
    kinds, takes_index = map(LayerKind.of, layers), config.model_type in CHOOSES_TOKENS
    pairs = zip(layers, kinds, strict=True)
    if unknown := {type(layer).__name__ for layer, kind in pairs if not kind or kind.is_indexed > takes_index}:
        return f"its cache holds more than keys, values and recurrent states ({', '.join(sorted(unknown))})"
    if layers and not any(isinstance(layer, CacheLayerMixin) for layer in layers):
        return "its cache holds no keys and values"
    return None


def kinds_of(cache: Cache) -> list[Any]:
    """The `LayerKind` of each layer."""
    return list(map(LayerKind.of, cache.layers))
