"""The half of a fused decoder layer that is a mixture of experts: its guard, and its steps."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hf_w8a8.compat.hooks import may_record
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.family import MixtureFamily
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.layers.experts import W8A8Experts, activation_of, stacks_of
from hf_w8a8.ops.blocks import Norm, dense
from hf_w8a8.ops.dispatch import route_for
from hf_w8a8.ops.mixture import Experts, mix


class Mixture(NamedTuple):
    router: Any
    experts: Experts


def gather_mixture(parts: Parts, family: MixtureFamily, width: int) -> Mixture:
    module, router = parts.child(family.down), parts.child(family.router)
    if not isinstance(module, W8A8Experts):
        raise Unfusable(f"{family.down} is not INT8")
    try:
        up, down = stacks_of(module, parts.device)
    except TypeError as error:
        raise Unfusable(str(error)) from None
    (count, both, inputs), of_down = module.stack_shapes.values()
    if (inputs, of_down) != (width, (count, width, both // 2)) or not 0 < router.top_k <= count:
        raise Unfusable(MISFIT)
    if (activation := activation_of(module)) is None:
        raise Unfusable(f"there is no kernel for the gate of {family.down}")
    parts.check(family.router, router._parameters.get("weight"), parts.dtype, (count, width))
    return Mixture(router, Experts(up, activation, down, module.rotate))


def add_mixture(x: torch.Tensor, norm: Norm, mixture: Mixture) -> torch.Tensor:
    """The residual `x` [batch, tokens, width], plus what the experts make of its norm."""
    route, (router, experts), tokens = route_for(x.device), mixture, x.flatten(0, 1)
    *rows, floats = route.blocks.norm_quantize(tokens, norm, experts.rotate, True)
    if route.experts.choose_experts is None or may_record("router_logits"):
        _, weights, index = router(floats)
    else:
        logits, normalize = F.linear(floats, router.weight), getattr(router, "norm_topk_prob", True)
        index, weights = route.experts.choose_experts(logits, router.top_k, normalize)
    return mix(route, tuple(rows), dense(index), dense(weights), experts, x.dtype, tokens).view(x.shape)
