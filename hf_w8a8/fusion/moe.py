"""A mixture of experts as a branch of a fused layer."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from hf_w8a8.compat.hooks import may_record
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import Mixture
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import like
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import Backend
from hf_w8a8.ops.mixture import Experts, mix
from hf_w8a8_kernels.operands import Norm, Quantized


class FusedMixture(NamedTuple):
    backend: Backend
    router: Any
    module: W8A8Experts
    calls_router: bool
    experts: Experts

    def for_call(self) -> "FusedMixture":
        if self.backend.kernels is not None and not self.calls_router and may_record("router_logits"):
            return self._replace(calls_router=True).for_call()
        if self.module.gate_function() != self.experts.activation:  # its class may have got another
            raise Unfusable("the gate of its experts has changed")
        return self

    def add_to(self, stream: torch.Tensor, norm: Norm | nn.Module | None) -> torch.Tensor:
        """The stream, plus what the experts make of its norm."""
        backend, router, rotate, tokens = self.backend, self.router, self.experts.rotate, stream.flatten(0, -2)
        rows: Any
        divisor = self.experts.divisor
        if isinstance(norm, Norm):
            rows = backend.blocks.norm_quantize(tokens, norm, rotate, True, divisor)
        else:
            floats = tokens if norm is None else like(norm(tokens), tokens)
            rows = Quantized(*backend.blocks.quantize_rows(floats, rotate, divisor), floats)
        if self.calls_router:
            _, weights, index = router(rows.floats)
        else:
            logits, normalize = F.linear(rows.floats, router.weight), getattr(router, "norm_topk_prob", True)
            index, weights = backend.experts.choose_experts(logits, router.top_k, normalize)
        return mix(backend, rows, dense(index), dense(weights), self.experts, stream.dtype, tokens).view(stream.shape)


def bind_mixture(parts: Parts, mixture: Mixture, width: int) -> FusedMixture:
    module, router = parts.child(mixture.experts), parts.child(mixture.router)
    if not isinstance(module, W8A8Experts):
        raise Unfusable(f"{mixture.experts} is not INT8")
    try:
        experts = module.operands(parts.device)
    except TypeError as error:
        raise Unfusable(str(error)) from None
    if experts is None:
        raise Unfusable(f"there is no kernel for the gate of {mixture.experts}")
    (count, both, inputs), of_down = module.stack_shapes.values()
    if (inputs, of_down) != (width, (count, width, both // 2)) or not 0 < router.top_k <= count:
        raise Unfusable(MISFIT)
    parts.check(mixture.router, router._parameters.get("weight"), parts.dtype, (count, width))
    return FusedMixture(parts.backend, router, module, not parts.uses_kernels, experts)
