"""What a model must be for passes of fixed shape, and which graph a pass gets."""

import contextlib
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from itertools import groupby
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, PreTrainedModel

from hf_w8a8.attention.problem import is_standard
from hf_w8a8.compat.known_code import why_unknown_attention
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.fusion.last_token import last_token_only
from hf_w8a8.graphs.cache import Key, bucket, graphs_of
from hf_w8a8.graphs.model_state import OFFLOADED, PLAIN, SPREAD
from hf_w8a8.graphs.passes import KEPT, Pass
from hf_w8a8.kv_cache.cache import GrowingCache, why_unsupported, windows_of
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.ops.dispatch import backend_for

_STATES_HELD = 10  # the memory that a prompt's graph reserves, in hidden states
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
        return model.forward(**arguments)


class Decoder(NamedTuple):
    """What the config says of a model that passes can serve. Early exit makes it fewer `layers` for a while."""

    layers: int
    windows: list[int | None]
    kv_heads: int
    head_dim: int
    width: int
    vocabulary: int
    dtype: torch.dtype
    device: torch.device
    is_composite: bool

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Decoder":
        """Raises `Uncapturable`. It counts only once the model has been looked over."""
        config, facts = model.config.get_text_config(decoder=True), graphs_of(model).facts
        if (key := ("decoder", getattr(config, "num_hidden_layers", None))) not in facts:
            if reason := unsupported_model(model):
                raise Uncapturable(reason)
            windows = windows_of(DynamicCache(config=model.config))
            try:
                heads = config.num_attention_heads
                kv_heads = getattr(config, "num_key_value_heads", None) or heads
                sizes = kv_heads, getattr(config, "head_dim", None) or config.hidden_size // heads
            except Exception:  # Gemma 4's config refuses, with an error of its own. A filled cache still tells.
                sizes = 0, 0
            layers = min(config.num_hidden_layers, len(windows))
            facts[key] = cls(
                layers,
                windows,
                *sizes,
                config.hidden_size,
                config.vocab_size,
                model.dtype,
                model.device,
                config is not model.config,
            )
        return facts[key]

    def kv_shapes(self, cache: GrowingCache, batch: int) -> list[KVShape]:
        """Those of the layers that a pass writes."""
        if any(type(layer) is not GrowingLayer for layer in cache.layers):
            raise Uncapturable("the cache's tensors were replaced")
        if windows_of(cache) != self.windows:
            raise Uncapturable("the cache was not made from this model's config")
        layers = cache.layers[: self.layers]
        if len({layer.cumulative_length for layer in layers}) != 1:
            raise Uncapturable("the cache's layers differ in length")
        if not (self.head_dim or layers[0].cumulative_length):
            raise Uncapturable("its layers have heads of different sizes")
        expected = KVShape(batch, self.kv_heads, self.head_dim, self.dtype, self.device)
        kv_shapes: Any = [layer.kv_shape if layer.cumulative_length else expected for layer in layers]
        if not all(each and each.has_kernels() for each in set(kv_shapes)):
            raise Uncapturable("the attention kernel needs keys and values of one size, a multiple of 16 up to 256")
        if any((each.batch, each.device) != (batch, self.device) for each in set(kv_shapes)):
            raise Uncapturable("the cache holds other sequences")
        return kv_shapes

    def key_of(self, call: Pass, adapters: Hashable, repeats: bool) -> Key:
        layers = (
            (shape, layer.int8, layer.sliding_window) for shape, layer in zip(call.kv_shapes, call.layers, strict=True)
        )
        runs = tuple((kind, len(list(run))) for kind, run in groupby(layers))  # each step hashes the key several times
        described = tuple((name, self._describe(name, value, call)) for name, value in sorted(call.inputs.items()))
        if call.count == 1:
            return Key("decode", (runs, described, adapters), self.device, repeats=repeats)  # it holds next to nothing
        is_empty, rows = not call.layers[0].cumulative_length, call.kv_shapes[0].batch * call.padded
        states = _STATES_HELD + (self.layers + 1) * bool(call.inputs.get("output_hidden_states"))
        logits = call.kv_shapes[0].batch * (bucket(call.kept) or call.padded) * self.vocabulary
        held = (rows * states * self.width + logits) * self.dtype.itemsize
        return Key("prefill", (runs, described, adapters, is_empty, is_empty and call.mask is None), self.device, held)

    def _describe(self, name: str, value: Any, call: Pass) -> Hashable:
        if type(value) is torch.Tensor and value.device == self.device:
            return *call.padded_shape(name), value.dtype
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


def checked_mask(mask: Any, kv_shape: KVShape, length: int) -> torch.Tensor | None:
    if mask is None:
        return None
    if type(mask) is not torch.Tensor or mask.device != kv_shape.device or mask.shape != (kv_shape.batch, length):
        raise Uncapturable("the attention mask does not have one entry for each token")
    return mask.bool()


def unsupported_model(model: PreTrainedModel, stock: DynamicCache | None = None) -> str | None:
    """What rules out graphs for this kind of model on its device. `stock` is its default cache, if one is at hand."""
    if backend_for(model.device).kernels is None:
        return f"the kernels do not run on {model.device}"
    if reason := why_unsupported(model.config, stock):
        return reason
    config = model.config.get_text_config(decoder=True)
    if kinds := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"it has {min(kinds)} layers"
    if getattr(config, "attention_chunk_size", None) or not getattr(config, "is_causal", True):
        return "its attention is not plainly causal"
    if not is_standard(config._attn_implementation):
        return why_unknown_attention(config._attn_implementation) or f"its attention is {config._attn_implementation}"
    # transformers' word that a step takes a ready mask and a length on the device, and calls the registered attention.
    if not (getattr(model, "_can_compile_fullgraph", False) and getattr(model, "_supports_attention_backend", False)):
        return f"{type(model).__name__} does not support steps of fixed shape"
    return None


def unsupported_state(model: PreTrainedModel, tensors: list[torch.Tensor] | None = None) -> str | None:
    """`unsupported_model`, and what rules out graphs until the model is changed."""
    for_now = graphs_of(model).look_over(model, tensors)
    # Of a model that is spread or offloaded, `unsupported_model` knows only the first device.
    if for_now in (OFFLOADED, SPREAD):
        return for_now
    try:
        Decoder.of(model)
    except Uncapturable as obstacle:
        return str(obstacle)
    return for_now
