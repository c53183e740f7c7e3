"""Graphs for a text encoder. On a GPU, its batch is padded to a bucket in both directions, so that few serve all."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.signatures import by_name
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import capture
from hf_w8a8.graphs.cache import OwnsGraphs, bucket, graph_lock, graphs_of, report
from hf_w8a8.graphs.call import attempt, check_mode, is_on_cpu_kernels, is_on_the_kernels
from hf_w8a8.graphs.dynamic_rope import chooses_on_host
from hf_w8a8.graphs.encoder import check_encoder, is_bound_by_the_host, mapped, replayed
from hf_w8a8.graphs.model_state import PLAIN
from hf_w8a8.ops import cpu

MAX_ROWS = 32768  # with the padding. Beyond it the GPU sets the pace even for a narrow model.
MIN_LENGTH = 16
_IDS, _MASK = "input_ids", "attention_mask"
_BY_TOKEN = {_IDS, _MASK, "token_type_ids"}
_POOL_BY_PLACE = ("clip_text_model", "siglip_text_model")  # so further tokens would change their result


def is_text_encoder(model: Any) -> bool:
    """Also a decoder's stack, unless padding would change the frequencies of its RoPE."""
    return not getattr(model.config, "is_decoder", False) and not any(map(chooses_on_host, model.modules()))


class GraphedTextEncoder(OwnsGraphs):
    """A mixin for a model in which nothing but attention joins the tokens."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        plain = super().forward  # type: ignore[misc]
        ids = args[0] if args else kwargs.get(_IDS)
        graphed = _in_a_bucket if is_on_the_kernels(ids) else _unpadded if is_on_cpu_kernels(ids) else None
        if graphed and not self.training:
            arguments = by_name(original_class(self), args, kwargs)
            if arguments and arguments[_IDS].ndim == 2 and arguments[_IDS].numel():
                with attempt(self, "the text encoder"):
                    if (outputs := graphed(self, plain, arguments)) is not None:
                        return outputs
        return plain(*args, **kwargs)


def why_none_on_cpu(model: Any) -> str | None:
    """In 16 bits torch's attention runs, whose bits depend on whether it gets a mask."""
    return None if model.dtype is torch.float32 else "on a CPU they need float32"


def _unpadded(model: Any, plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """On a CPU each token costs time, so each length has a graph of its own."""
    ids = arguments[_IDS]
    is_long = ids.numel() > cpu.GRAPHED_ROWS
    if reason := "it has enough tokens to keep the CPU busy" if is_long else why_none_on_cpu(model):
        graphs_of(model).last_obstacle = reason
        return None
    _check_call(model, arguments)
    return replayed(model, functools.partial(_as_in_a_graph, plain), arguments, ids.numel(), torch.clone)


def _in_a_bucket(model: Any, plain: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """A form's first call gets the same padding and kernels without a graph, so no result depends on earlier calls."""
    ids = arguments[_IDS]
    shape = torch.Size((bucket(len(ids)), _padded_length(model, ids.shape[1])))
    # Its layers take the host longer than a tower's, so larger calls gain too unless they need much padding.
    leeway = 2 if 8 * shape.numel() <= 9 * ids.numel() else 1
    if shape.numel() > MAX_ROWS or not is_bound_by_the_host(model.config, shape.numel(), leeway):
        graphs_of(model).last_obstacle = "it has enough tokens to keep the GPU busy"
        return None
    _check_call(model, arguments)
    call, padded = functools.partial(_as_in_a_graph, plain), _padded(model, arguments, shape)

    def own(tensor: torch.Tensor) -> torch.Tensor:
        if shape != ids.shape:
            tensor = tensor[: len(ids), : ids.shape[1]] if tensor.ndim == 3 else tensor[: len(ids)]
        return tensor.clone(memory_format=torch.contiguous_format)

    try:
        if (outputs := replayed(model, call, padded, shape.numel(), own)) is not None:
            return outputs
    except Uncapturable as obstacle:
        report(model, "the text encoder", str(obstacle))
    _look_over(model)  # a hook would see the padding
    with graph_lock:
        return mapped(own, call(**padded))


def _as_in_a_graph(plain: Callable[..., Any], /, **arguments: Any) -> Any:
    with capture.as_if_capturing(), capture.ScalarsOnDevice():  # or transformers would read the mask on the host
        return plain(**arguments)


def _look_over(model: Any) -> None:
    if reason := graphs_of(model).look_over(model):
        raise Uncapturable(reason)


def _padded_length(model: Any, length: int) -> int:
    """Under eager attention, a query that sees no key takes the mean of all. Causality and windows leave such."""
    config, padded = model.config, max(bucket(length), MIN_LENGTH)
    is_unseen = config._attn_implementation == "sdpa" or not model._supports_sdpa
    fits = padded <= getattr(config, "max_position_embeddings", padded)
    return padded if is_unseen and fits and config.model_type not in _POOL_BY_PLACE else length


def _check_call(model: Any, arguments: dict[str, Any]) -> None:
    ids, config = arguments[_IDS], model.config
    check_mode(ids.device)
    if config._attn_implementation not in ("sdpa", "eager"):
        raise Uncapturable(f"its attention is {config._attn_implementation}")
    check_encoder(model, arguments)
    for name, value in arguments.items():
        if torch.is_tensor(value) and not (
            name in _BY_TOKEN and (value.shape, value.device) == (ids.shape, ids.device)
        ):
            raise Uncapturable(f"the call takes {name}" + f" of shape {list(value.shape)}" * (name in _BY_TOKEN))
        if not isinstance(value, (torch.Tensor, *PLAIN)):
            raise Uncapturable(f"its argument {name} is a {type(value).__name__}")
    asked = arguments.get("use_cache")
    if hasattr(config, "num_key_value_heads") and (getattr(config, "use_cache", False) if asked is None else asked):
        raise Uncapturable("it returns a KV cache (pass use_cache=False)")
    # Unless SDPA gives it zeros, such a row takes the mean of all tokens, and so of our padding.
    takes_means = config._attn_implementation != "sdpa" or config.model_type == "t5"
    if takes_means and (mask := arguments.get(_MASK)) is not None and not mask.any(1).all():
        raise Uncapturable("a row of its mask is empty")
    if not graphs_of(model).captured:  # a first look forgets the calls so far
        _look_over(model)


def _padded(model: Any, arguments: dict[str, Any], shape: torch.Size) -> dict[str, Any]:
    ids = arguments[_IDS]
    margins = 0, shape[1] - ids.shape[1], 0, shape[0] - len(ids)
    given = {name: value for name, value in arguments.items() if value is not None}
    if _MASK not in given:  # without one, a capture on transformers 5.17 would take another kernel than the first call
        given[_MASK] = torch.ones_like(ids)
    # RoBERTa gives its padding no positions, so those stay within its table.
    fills = {_IDS: model.get_input_embeddings().padding_idx or 0}
    return {
        name: F.pad(value, margins, value=fills.get(name, 0)) if torch.is_tensor(value) and any(margins) else value
        for name, value in sorted(given.items())
    }
