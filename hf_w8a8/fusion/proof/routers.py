"""Which routing, if any, chooses the experts and the weights that a router does."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch.func import functional_call

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import Router
from hf_w8a8.fusion.proof.surrogates import BACKEND
from hf_w8a8.fusion.proof.trace import Event, Trace, same
from hf_w8a8.fusion.proof.twin import Twin
from hf_w8a8_kernels.operands import Routing

# They decide by values, but only by their order, which random ones show.
_OF_ROUTING = {
    "linear",
    "softmax",
    "topk",
    "sum",
    "max",
    "gather",
    "scatter",
    "zeros_like",
    "masked_fill",
    "bool",
    "invert",
    "idiv",
    "itruediv",
}
_TOKENS = 48


def router_of(twin: Twin, trace: Trace, called: Event, experts: Event) -> Router:
    """`called` and `experts` are the events of the router and of the experts that it serves."""
    path, results = called.path, called.more if isinstance(called.more, tuple) else ()
    found = ([place for place, each in enumerate(results) if same(each, given)] for given in experts.more)
    index, weights = (next(iter(places), None) for places in found)
    if index is None or weights is None:
        raise Unfusable(f"its experts are not chosen by {path} alone")
    router, module = Router(path, (index, weights)), twin.children[path]
    tensors = {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}
    others = sorted(tensors.keys() - {"weight", "bias"})
    if (
        module._modules
        or "weight" not in tensors
        or len(others) > 1
        or not trace.opaque.get(path, set()) <= _OF_ROUTING
    ):
        return router

    # Corrected scores of both signs show what the experts of closed groups count as.
    tensors |= {name: (tensors[name] - 3) * 0.3 for name in others}
    x = (
        twin.noise(_TOKENS, tensors["weight"].shape[1])
        * torch.linspace(0.3, 3, _TOKENS, dtype=torch.float32, device="cpu")[:, None]
    )
    result = functional_call(module, tensors, (x,))
    logits, _ = BACKEND.experts.router_logits(x, tensors["weight"], tensors.get("bias"), None, torch.float32)
    correction = tensors[others[0]] if others else None
    expected = torch.zeros_like(logits).scatter(1, result[index].long(), result[weights])
    for routing in _routings(vars(module), result[index].shape[-1], logits.shape[1]):
        if same(
            torch.zeros_like(logits).scatter(1, *BACKEND.experts.choose_experts(logits, routing, correction)), expected
        ):
            return router._replace(
                routing=routing, correction=next(iter(others), None), in_float32=_is_float32(module, tensors, x)
            )
    return router


def _routings(settings: dict[str, Any], top_k: int, experts: int) -> Iterator[Routing]:
    groupings: list[Any] = [()]
    groups, top_groups = settings.get("num_group") or settings.get("n_group"), settings.get("topk_group")
    if isinstance(groups, int) and isinstance(top_groups, int) and 0 < top_groups < groups and experts % groups == 0:
        groupings = list(product([groups], [top_groups], (2, 1)[experts == groups :], (-math.inf, 0.0))) + groupings
    factors = dict.fromkeys([1.0, *(value for value in settings.values() if isinstance(value, float))])
    for grouping, scores, normalize, factor in product(groupings, ("softmax", "sigmoid"), (True, False), factors):
        yield Routing(top_k, scores, normalize, factor, *grouping)


def _is_float32(module: Any, tensors: dict[str, torch.Tensor], x: torch.Tensor) -> bool:
    """Whether it computes its logits so in a 16-bit model."""
    narrow = {name: tensors[name].bfloat16() for name in tensors.keys() & {"weight", "bias"}}
    results = functional_call(module, tensors | narrow, (x[:1].bfloat16(),))
    return not any(
        each.dtype is torch.bfloat16 and each.numel() == len(narrow["weight"])
        for each in results
        if torch.is_tensor(each)
    )
