"""The KV caches that `generate` uses on a quantized model."""

import functools
from typing import Any, NoReturn

from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig

from hf_w8a8.compat.private import DynamicSlidingWindowLayer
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


def why_unsupported(config: PreTrainedConfig) -> str | None:
    if config.is_encoder_decoder:
        return "it is an encoder-decoder"
    if not hasattr(config.get_text_config(decoder=True), "num_hidden_layers"):  # CTC models `generate` too
        return "its config describes no decoder layers"
    kinds = {type(layer) for layer in DynamicCache(config=config).layers} - {DynamicLayer, DynamicSlidingWindowLayer}
    if kinds:
        return f"its cache holds more than keys and values ({', '.join(sorted(kind.__name__ for kind in kinds))})"
    return None


def windows_of(cache: Cache) -> list[int | None]:
    return [layer.sliding_window if layer.is_sliding else None for layer in cache.layers]
