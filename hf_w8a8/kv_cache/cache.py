"""The KV caches that `generate` uses on a quantized model."""

import functools
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig

from hf_w8a8.compat.private import DynamicSlidingWindowLayer
from hf_w8a8.kv_cache.beams import reordered_in_place
from hf_w8a8.kv_cache.layer import GrowingLayer


class GrowingCache(DynamicCache):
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
        self.layers: list[Any] = [
            GrowingLayer(self._int8, window) for window in windows_of(DynamicCache(config=config))
        ]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if not reordered_in_place(self.layers, beam_idx):
            super().reorder_cache(beam_idx)

    @property
    def nbytes(self) -> int:
        """The memory that the cache holds."""
        return sum(layer.nbytes for layer in self.layers)

    def _refuse_state(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"{type(self).__name__} cannot serve this model: its cache holds more than keys and values.")

    # What a hybrid model calls. Made without a config, the cache learns of it no sooner.
    has_previous_state = get_conv_state = update_conv_state = _refuse_state
    get_recurrent_state = update_recurrent_state = _refuse_state


class Int8Cache(GrowingCache):
    """Keys and values in INT8, with a scale for each token and head. It takes about half the memory of a 16-bit cache.

    Pass it to `generate` or `forward` of any decoder-only attention model, quantized or not, as you would a
    `DynamicCache`. Given the model's `config`, sliding-window layers keep only their window.
    """

    _int8 = True


def with_windows(windows: Sequence[int | None], kind: type[GrowingCache] = GrowingCache) -> GrowingCache:
    """An empty one, without the cost of reading a config."""
    cache = kind()
    cache.layers = [GrowingLayer(kind._int8, window) for window in windows]
    return cache


def adopt(cache: Any, windows: Sequence[int | None]) -> None:
    """Makes transformers' default cache one of ours in place, where that changes nothing else."""
    if type(cache) is not DynamicCache or cache.offloading or "update" in vars(cache):
        return
    stock = cache.layers or [DynamicLayer() for _ in windows]
    kinds = [(DynamicLayer, None) if window is None else (DynamicSlidingWindowLayer, window) for window in windows]
    if [(type(layer), getattr(layer, "sliding_window", None)) for layer in stock] != kinds:
        return
    if any(
        getattr(layer, "record_past", False) or (layer.get_seq_length() and layer.keys.requires_grad) for layer in stock
    ):
        return
    ours = with_windows(windows)
    for layer, old in zip(ours.layers, stock, strict=True):
        if length := old.get_seq_length():
            layer.update(old.keys, old.values)
            layer._start, layer.cumulative_length = length - old.keys.shape[2], length  # a window has dropped some
    cache.__class__, cache.__dict__ = GrowingCache, vars(cache) | vars(ours)


def why_unsupported(config: PreTrainedConfig, stock: DynamicCache | None = None) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not hasattr(config.get_text_config(decoder=True), "num_hidden_layers"):  # CTC models `generate` too
        return "its config describes no decoder layers"
    layers = (DynamicCache(config=config) if stock is None else stock).layers
    kinds = {type(layer) for layer in layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if kinds:
        return f"its cache holds more than keys and values ({', '.join(sorted(kind.__name__ for kind in kinds))})"
    return None


def windows_of(cache: Cache) -> list[int | None]:
    return [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
