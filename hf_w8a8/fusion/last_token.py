"""`generate` reads a prompt's last logits alone, so past its attention the last layer can drop the other tokens."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from torch import nn

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.hooks import intercepted
from hf_w8a8.compat.known_code import why_patched

_DECODER_PARTS = {"embed_tokens", "layers", "norm", "rotary_emb"}
_FURTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_layer: ContextVar[nn.Module | None] = ContextVar("last_layer", default=None)


def ends_at(layer: nn.Module) -> bool:
    """Whether nothing reads more than the last token of this call's result."""
    return _layer.get() is layer


@contextlib.contextmanager
def last_token_only(model: nn.Module, model_kwargs: dict[str, Any]) -> Iterator[None]:
    token = _layer.set(_last_layer(model, model_kwargs))
    try:
        yield
    finally:
        _layer.reset(token)


def _last_layer(model: Any, model_kwargs: dict[str, Any]) -> nn.Module | None:
    """None unless the model is one of transformers' plain decoders, and nothing watches the way to its head."""
    kept = model_kwargs.get("logits_to_keep")
    if not (isinstance(kept, int) and kept == 1 and model._modules.keys() == {"model", "lm_head"}):
        return None
    if any(model_kwargs.get(name) or vars(model.config).get(name) for name in _FURTHER_OUTPUTS):
        return None
    decoder = model.model
    if decoder._modules.keys() != _DECODER_PARTS or not decoder.layers:
        return None
    on_the_way = model, decoder, decoder.norm, decoder.layers[-1]
    if not all(original_class(owner).__module__.startswith("transformers.models.") for owner in (model, decoder)):
        return None
    return None if any(intercepted(each) or why_patched(type(each)) for each in on_the_way) else decoder.layers[-1]
