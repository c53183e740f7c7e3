"""CUDA graphs for an image tower or another encoder. On few inputs, kernels take longer to launch than to run."""

import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.hooks import is_replica, recorded_outputs
from hf_w8a8.compat.private import tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs.cache import Key, OwnsGraphs, bytes_of_pass, graphs_of
from hf_w8a8.graphs.call import CapturedCall, attempt, check_mode, is_on_the_kernels
from hf_w8a8.graphs.model_state import PLAIN
from hf_w8a8.ops.dispatch import backend_for

# Tokens x width². From about here the GPU sets the pace, and a graph would only hold on to memory.
MAX_WORK = 2**34
# A capture on the CPU takes as long as its graph saves in about so many calls.
PLAIN_CALLS_ON_CPU = 32


class GraphedTower(OwnsGraphs):
    """A mixin for a tower whose first tensor is images, spectrograms, or a row for each token."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().forward  # type: ignore[misc]
        arguments: dict[Any, Any] = dict(enumerate(args)) | kwargs
        tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
        if tensors and all(map(is_on_the_kernels, tensors.values())):
            first = next(iter(tensors.values()))
            if is_bound_by_the_host(self.config, tokens := _count_tokens(self.config, first)):
                with attempt(self, "the tower"):
                    check_mode(first.device)
                    check_encoder(self, arguments)
                    if (outputs := replayed(self, plain, arguments, tokens, torch.clone)) is not None:
                        return outputs
        return plain(*args, **kwargs)


def is_bound_by_the_host(config: Any, tokens: int, leeway: int = 1) -> bool:
    return 0 < tokens * _width(config) ** 2 <= leeway * MAX_WORK


def replayed(
    encoder: Any, plain: Callable[..., Any], arguments: dict[Any, Any], tokens: int, own: Callable[[torch.Tensor], Any]
) -> Any:
    """None on a form's first calls. `own` copies a tensor out of the graph. Positional `arguments` have numbers."""
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value)}
    graphs, key = graphs_of(encoder), _key_of(encoder, tokens, next(iter(tensors.values())).device, arguments)
    replay = graphs.replay_at_once
    if backend_for(key.device).kernels is None:
        replay, key = graphs.replay_on_cpu, key._replace(plain_calls=PLAIN_CALLS_ON_CPU)
    if not graphs.is_due(key):
        return None
    call = functools.partial(_call, plain, arguments, list(tensors))
    capture = functools.partial(CapturedCall, encoder, call, list(tensors.values()))
    with replay(encoder, key, capture, *tensors.values()) as outputs:
        return mapped(own, outputs)


def mapped(function: Callable[[torch.Tensor], Any], outputs: Any) -> Any:
    if not (isinstance(outputs, OrderedDict) and is_dataclass(outputs)):  # a `ModelOutput`
        return tree_map_only(torch.Tensor, function, outputs)
    # Its constructor takes as long as a small model's kernels, and would put the fields in its class's order.
    result = OrderedDict.__new__(type(outputs))
    vars(result).update(vars(outputs))
    for name, value in outputs.items():
        vars(result)[name] = own = function(value) if torch.is_tensor(value) else mapped(function, value)
        OrderedDict.__setitem__(result, name, own)
    return result


def _width(config: Any) -> int:
    """Qwen2-VL's `hidden_size` is that of its language model."""
    return vars(config).get("embed_dim") or config.hidden_size


def _count_tokens(config: Any, first: torch.Tensor) -> int:
    if "max_source_positions" in vars(config):
        return len(first) * config.max_source_positions
    if first.ndim != 4:
        return first.shape[:-1].numel()
    patch = config.patch_size
    return len(first) * first.shape[2:].numel() // (patch**2 if isinstance(patch, int) else math.prod(patch))


def check_encoder(tower: Any, arguments: dict[Any, Any]) -> None:
    if arguments.get("output_attentions") or tower.config.output_attentions:
        raise Uncapturable("output_attentions is set")
    if is_replica(tower):
        raise Uncapturable("it is a replica of nn.DataParallel")
    if recorded_outputs() and not isinstance(tower, PreTrainedModel):
        raise Uncapturable("the model around it records its layers' outputs")


def _key_of(tower: Any, tokens: int, device: torch.device, arguments: dict[Any, Any]) -> Key:
    config = tower.config
    forms = tuple((name, _form_of(name, value)) for name, value in arguments.items())
    kept = 0
    if arguments.get("output_hidden_states", config.output_hidden_states):
        kept = getattr(config, "depth", None) or config.num_hidden_layers
    itemsize = next(parameter.itemsize for parameter in tower.parameters() if parameter.is_floating_point())
    return Key("encoder", forms, device, bytes_of_pass(tokens * _width(config) * itemsize, kept))


def _form_of(name: int | str, value: Any) -> Hashable:
    if torch.is_tensor(value):
        return value.shape, value.dtype, value.device
    if isinstance(value, list | tuple | set) and all(isinstance(item, int) for item in value):
        return tuple(value)
    if not isinstance(value, PLAIN):
        raise Uncapturable(f"its argument {name} is a {type(value).__name__}")
    return repr(value)  # True is not 1


def _call(plain: Callable[..., Any], arguments: dict[Any, Any], names: list[Any], *tensors: torch.Tensor) -> Any:
    given = arguments | dict(zip(names, tensors, strict=True))
    positional = [given.pop(name) for name in arguments if isinstance(name, int)]
    return plain(*positional, **given)
