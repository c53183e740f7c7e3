"""On an untested release of transformers, a layer's first prompt runs both ways. It is fused only if they agree."""

import contextvars
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.releases import is_tested, on_this_release
from hf_w8a8.fallback import Fallback, Unfusable, describe_error, log_once

Admit = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Callable[[], torch.Tensor]]

# A share of what the layer adds to a token. Codes that round the other way come to a third of it at most.
TOLERANCE = 0.08
_passed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_postponed: weakref.WeakSet[nn.Module] = weakref.WeakSet()
# By the class, since a change to its code concerns all its layers.
_failures: dict[type, str] = {}


def is_due(layer: nn.Module) -> bool:
    if is_tested():
        return False
    if reason := _failures.get(original_class(layer)):
        raise Unfusable(reason)
    return layer not in _passed


def why_held_back(layer: nn.Module) -> str | None:
    if is_tested():
        return None
    waits = layer in _postponed and layer not in _passed
    return _failures.get(original_class(layer)) or (_waiting() if waits else None)


def both_ways(
    layer: nn.Module, admit: Admit, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Callable[[], Any]:
    """A call that gives the result of `own`, and notes how the fused steps compare. They get a copy of the cache."""
    x, cache = args[0] if args else kwargs["hidden_states"], kwargs.get(CACHE)
    is_captured = x.is_cuda and torch.cuda.is_current_stream_capturing()
    # One token shows nothing of RoPE or of the mask, and a paged cache cannot be copied.
    if x.shape[-2] == 1 or is_captured or not isinstance(cache, Cache | None):
        _postponed.add(layer)
        raise Unfusable(_waiting())
    index = next((state["layer_idx"] for state in map(vars, layer.modules()) if "layer_idx" in state), 0)
    twin = None if cache is None else _copy_for(cache, index, layer)

    def run() -> Any:
        expected = own(*args, **kwargs)
        try:
            # In a context of its own, nothing records this call or tells it to drop tokens.
            actual = contextvars.Context().run(lambda: admit(layer, args, kwargs | _cached(twin))())
            finding = _compare(actual, expected, x) or _compare_caches(twin, cache, index)
        except (Fallback, torch.OutOfMemoryError):
            return expected
        except Exception as error:
            finding = f"the fused layer raises {describe_error(error)}"
        if finding:
            _failures[original_class(layer)] = on_this_release(finding)
            log_once(f"{type(layer).__name__} runs unfused: {on_this_release(finding)}")
        else:
            _passed.add(layer)
        return expected

    return run


def _waiting() -> str:
    return on_this_release("it must first be compared with its own forward on a plain prompt")


def _cached(cache: Any) -> dict[str, Any]:
    return {} if cache is None else {CACHE: cache}


def _copy_for(cache: Any, index: int, layer: nn.Module) -> Any:
    """It shares the other layers."""
    try:
        return copy.deepcopy(cache, {id(other): other for place, other in enumerate(cache.layers) if place != index})
    except (AttributeError, RuntimeError, TypeError):
        _postponed.add(layer)
        raise Unfusable(_waiting()) from None


def _compare(actual: torch.Tensor, expected: Any, start: torch.Tensor | int = 0) -> str | None:
    """By the median token: one may get other experts, and what a padding token attends to is not defined."""
    if not torch.is_tensor(expected) or (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return "its own forward gives another kind of result"
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    actual, expected = actual.float(), expected.float()
    allowed = TOLERANCE * (expected - start).norm(dim=-1) + rounding * expected.norm(dim=-1)
    if not (is_finite := allowed.isfinite()).any():
        raise Fallback("the call shows nothing")
    agrees = ((actual - expected).norm(dim=-1) <= allowed)[is_finite]
    return None if 2 * agrees.sum() >= len(agrees) else "its own forward computes something else"


def _compare_caches(actual: Any, expected: Any, index: int) -> str | None:
    if expected is None:
        return None
    if actual.get_seq_length(index) == expected.get_seq_length(index):
        pairs = [[getattr(each.layers[index], name) for each in (actual, expected)] for name in ("keys", "values")]
        if not any(_compare(*pair) for pair in pairs):
            return None
    return "its own forward caches something else"
