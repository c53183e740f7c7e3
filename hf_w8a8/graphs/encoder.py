"""CUDA graphs for an image tower. On a few images, launching its kernels takes far longer than running them."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.hooks import is_replica, recorded_outputs
from hf_w8a8.compat.private import tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs.cache import MAX_GRAPHS, PLAIN, GraphPool, OwnsGraphs, pool_of
from hf_w8a8.graphs.call import CapturedCall, attempt, check_mode, is_on_the_kernels

# Tokens x width². From about here the GPU sets the pace, and a graph would only hold on to memory.
MAX_WORK = 2**34
MAX_BYTES = 2**30  # of all a tower's graphs
# A capture takes as long as five plain calls, so a size must come this often before it may push out another.
CALLS_TO_EVICT = 32
_STATES_HELD = 18  # the memory that a graph of InternViT reserves, in hidden states


class _Key(NamedTuple):
    bytes: int  # an estimate
    arguments: tuple[Hashable, ...]


class GraphedTower(OwnsGraphs):
    """A mixin for a tower whose first tensor is [images, channels, height, width], or has a row for each token."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().forward  # type: ignore[misc]
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        if tensors and all(map(is_on_the_kernels, tensors.values())):
            first = next(iter(tensors.values()))
            tokens = _count_tokens(self.config, first)
            if 0 < tokens * self.config.hidden_size**2 <= MAX_WORK:
                with attempt(self, "the image tower"):
                    check_mode(first.device)
                    pool, key = pool_of(self), _key_of(self, tokens, arguments)
                    if _is_due(pool, key):
                        capture = functools.partial(_capture, self, key, plain, arguments, tensors)
                        with pool.replay_at_once(self, key, capture, *tensors.values()) as outputs:
                            return tree_map_only(torch.Tensor, torch.clone, outputs)
        return plain(*args, **kwargs)


def _count_tokens(config: Any, first: torch.Tensor) -> int:
    if first.ndim != 4:
        return first.shape[:-1].numel()
    patch = config.patch_size
    return len(first) * first.shape[2:].numel() // (patch**2 if isinstance(patch, int) else math.prod(patch))


def _key_of(tower: Any, tokens: int, arguments: dict[Any, Any]) -> _Key:
    config = tower.config
    if arguments.get("output_attentions") or config.output_attentions:
        raise Uncapturable("output_attentions is set")
    if is_replica(tower):
        raise Uncapturable("it is a replica of nn.DataParallel")
    if recorded_outputs() and not isinstance(tower, PreTrainedModel):
        raise Uncapturable("the model around it records its layers' outputs")
    forms = tuple((name, _form_of(name, value)) for name, value in arguments.items())
    states = _STATES_HELD
    if arguments.get("output_hidden_states", config.output_hidden_states):
        states += getattr(config, "depth", None) or config.num_hidden_layers
    itemsize = next(parameter.itemsize for parameter in tower.parameters() if parameter.is_floating_point())
    return _Key(states * tokens * config.hidden_size * itemsize, forms)


def _form_of(name: int | str, value: Any) -> Hashable:
    if torch.is_tensor(value):
        return value.shape, value.dtype, value.device
    if isinstance(value, list | tuple | set) and all(isinstance(item, int) for item in value):
        return tuple(value)
    if not isinstance(value, PLAIN):
        raise Uncapturable(f"its argument {name} is a {type(value).__name__}")
    return repr(value)  # True is not 1


def _is_due(pool: GraphPool, key: _Key) -> bool:
    """A size that comes once is not worth a capture."""
    if key in pool.steps or key in pool.refusals:
        return True
    if key.bytes > MAX_BYTES:
        raise Uncapturable(f"it would hold more than {MAX_BYTES >> 20} MiB")
    pool.met[key] += 1
    if 1 < pool.met[key] < CALLS_TO_EVICT and not _has_room(pool, key):
        raise Uncapturable("other sizes hold all its graphs")
    return pool.met[key] > 1


def _has_room(pool: GraphPool, key: _Key) -> bool:
    others: list[Any] = list(pool.steps)
    return len(others) < MAX_GRAPHS and key.bytes + sum(other.bytes for other in others) <= MAX_BYTES


def _capture(
    tower: Any, key: _Key, plain: Callable[..., Any], arguments: dict[Any, Any], tensors: dict[Any, torch.Tensor]
) -> CapturedCall:
    pool = pool_of(tower)
    while not _has_room(pool, key):
        del pool.met[pool.steps.popitem(last=False)[0]]

    def call(*inputs: torch.Tensor) -> Any:
        given = arguments | dict(zip(tensors, inputs, strict=True))
        positional = [given.pop(name) for name in arguments if isinstance(name, int)]
        return plain(*positional, **given)

    return CapturedCall(tower, call, list(tensors.values()))
