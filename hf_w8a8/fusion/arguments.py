"""How a model calls its layers. A proof holds for one form of call."""

import functools
import inspect
from collections.abc import Iterable, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import Cache, EncoderDecoderCache

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.signatures import parameters_of
from hf_w8a8.fallback import Unfusable
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS

MASK, ANGLES, BOUNDS = "attention_mask", "position_embeddings", "cu_seqlens"
SHARED, PER_LAYER, POSITIONS = "shared_kv_states", "per_layer_input", "position_ids"
_CACHES = (CACHE, "past_key_values", "layer_past", "cache")
# A probe knows what these mean, and tries them both given and absent.
KNOWN = frozenset({MASK, POSITIONS, "use_cache", IMAGE_TOKENS})
_OF_DELTA_RULE = frozenset({"conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "head_k_dim", "layer_idx"})


class OddCall(Unfusable):
    """The call is of a kind that the fused layer does not take. The model will likely make the next one so too."""

    def __init__(self, reason: str = "it was not called as its model calls it") -> None:
        super().__init__(reason)


class Form(NamedTuple):
    """`axes` is 2 for packed tokens. `others` are the arguments that are given and that we do not know.

    A layer that `shares` is given other layers' keys and values. `per_layer` is the width of its own input for each
    token. An image's tokens have several `coordinates` each.
    """

    axes: int
    width: int
    rope_dim: int
    dtype: torch.dtype
    is_eager: bool
    has_two_caches: bool = False  # as an encoder-decoder has
    others: frozenset[str] = frozenset()
    shares: bool = False
    per_layer: int = 0
    coordinates: int = 0


class Signature(NamedTuple):
    """`names` are the layer's parameters, the first for the stream. `read` are all that its children's code names.

    A layer with the `delta` rule, at that path, takes a mask of two axes.
    """

    names: tuple[str, ...]
    defaults: dict[str, Any]
    required: frozenset[str]
    takes_any: bool
    read: frozenset[str]
    cache: str
    unknown: frozenset[str]
    delta: str | None

    @classmethod
    def of(cls, layer: nn.Module, children: Iterable[nn.Module]) -> "Signature":
        parameters = parameters_of(original_class(layer))
        named = [each for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
        if not named:
            raise OddCall("its forward names no input")
        names = tuple(each.name for each in named)
        defaults = {each.name: each.default for each in named if each.default is not each.empty}
        read = frozenset(names).union(*(_names_in(original_class(child)) for child in children))
        cache = next((name for name in _CACHES if name in names), CACHE)
        takes_any = parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
        unknown = read - KNOWN - {names[0], cache, ANGLES, BOUNDS, SHARED, PER_LAYER}
        delta = next((path for path, child in layer.named_children() if _OF_DELTA_RULE.issubset(dir(child))), None)
        return cls(names, defaults, frozenset(names - defaults.keys()), takes_any, read, cache, unknown, delta)

    def takes(self, name: str) -> bool:
        return name in self.names or (self.takes_any and (name in self.read or name == self.cache))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = dict(zip(self.names, args, strict=False), **kwargs)
        if len(arguments) != len(args) + len(kwargs) or not self.required.issubset(arguments):
            raise OddCall
        if not (self.takes_any or arguments.keys() <= set(self.names)):
            raise OddCall
        for name, value in kwargs.items():
            if name not in self.names and name != self.cache and isinstance(value, Cache):
                raise OddCall
        return arguments

    def form_of(self, arguments: dict[str, Any], is_eager: bool) -> Form:
        if others := self.unknown.intersection(arguments):
            others = frozenset(name for name in others if arguments[name] is not None and arguments[name] is not False)
        x, rope_dim = arguments[self.names[0]], 0
        if (angles := arguments.get(ANGLES)) is not None:
            if isinstance(angles, tuple | list) and len(angles) == 2 and getattr(angles[0], "ndim", 0) == x.ndim:
                rope_dim = angles[0].shape[-1]
            else:
                others |= {ANGLES}
        if x.ndim != 2 and arguments.get(BOUNDS) is not None:
            others |= {BOUNDS}
        if (mask := arguments.get(MASK)) is not None and not (
            torch.is_tensor(mask) and mask.ndim == (2 if self.delta else 4)
        ):
            others |= {MASK}
        has_two_caches = isinstance(arguments.get(self.cache), EncoderDecoderCache)
        shared, per_layer, positions = map(arguments.get, (SHARED, PER_LAYER, POSITIONS))
        shares, width = False, 0
        if shared is not None and not (shares := isinstance(shared, MutableMapping)):
            others |= {SHARED}
        if per_layer is not None and not (width := _width_by_token(per_layer, x)):
            others |= {PER_LAYER}
        coordinates = 0 if self.cache in self.names else _width_by_token(positions, x)
        return Form(
            x.ndim, x.shape[-1], rope_dim, x.dtype, is_eager, has_two_caches, others, shares, width, coordinates
        )


def _width_by_token(value: Any, x: torch.Tensor) -> int:
    return (
        value.shape[-1] if torch.is_tensor(value) and value.ndim == x.ndim and value.shape[:-1] == x.shape[:-1] else 0
    )


@functools.cache
def _names_in(kind: Any) -> frozenset[str]:
    """Its parameters, and the strings by which it might look into `kwargs`."""
    if not kind.__module__.startswith(("torch.", "hf_w8a8.layers.")) and hasattr(
        own := inspect.unwrap(kind.forward), "__code__"
    ):
        strings = (constant for constant in own.__code__.co_consts if isinstance(constant, str))
        return frozenset({*(each.name for each in parameters_of(kind)), *filter(str.isidentifier, strings)})
    return frozenset()
