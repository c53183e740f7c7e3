"""A mixture of experts as a branch of a fused layer."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.compat.hooks import may_record
from hf_w8a8.compat.parallel import divided
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import Mixture, Router
from hf_w8a8.fusion.mlp import FusedMlp, bind_mlp
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import like, normed
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.shard import whole_stack_shapes
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import Backend
from hf_w8a8.ops.mixture import Experts, mix
from hf_w8a8_kernels.operands import Norm, Quantized, Routing

Norms = tuple[Norm | nn.Module | None, Norm | nn.Module | None]


class FusedRouter(NamedTuple):
    """What its kernels take. `gate_weight` is that of the shared expert's gate."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    gate_weight: torch.Tensor | None
    dtype: torch.dtype
    routing: Routing
    correction: torch.Tensor | None


class FusedMixture(NamedTuple):
    """Without a `fused_router`, the router and the `shared_gate` are called. So is `module` without `experts`."""

    backend: Backend
    router: nn.Module
    places: tuple[int, int]
    fused_router: FusedRouter | None
    module: W8A8Experts
    experts: Experts | None
    norms: Norms
    shared: FusedMlp | None
    shared_gate: nn.Module | None
    shared_norms: Norms

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> "FusedMixture":
        if self.experts and self.module.gate_function() != self.experts.activation:  # its class may have got another
            raise Unfusable("the gate of its experts has changed")
        is_recorded = self.fused_router and self.backend.kernels and may_record("router_logits")
        return self._replace(fused_router=None) if is_recorded else self

    def run(self, x: torch.Tensor, norm: Norm | nn.Module | None, addend: torch.Tensor | None) -> torch.Tensor:
        """What the experts make of the norm of `x`, plus the `addend`."""
        ops, (before, after), tokens = self.backend.blocks, self.norms, x.flatten(0, -2)
        if before is None:
            floats = (rows := self._rounded(tokens, norm)).floats
        else:
            rows = self._rounded(floats := normed(ops, tokens, norm), before)
        index, weights, gate = self._route(floats)
        shared, addend = self._shared(floats), None if addend is None else addend.flatten(0, -2)
        if self.experts and after is None:
            return mix(self.backend, rows, index, weights, self.experts, x.dtype, addend, shared, gate).view(x.shape)
        if self.experts:
            out = mix(self.backend, rows, index, weights, self.experts, x.dtype)
        else:
            out = like(self.module(rows.floats, index, weights), tokens)
        out = normed(ops, out, after)
        if shared is not None:
            out = out + (shared if gate is None else gate.sigmoid() * shared)
        return (out if addend is None else addend + out).view(x.shape)

    def _rounded(self, tokens: torch.Tensor, norm: Norm | nn.Module | None) -> Any:
        ops, experts = self.backend.blocks, self.experts
        if experts and isinstance(norm, Norm):
            return ops.norm_quantize(tokens, norm, experts.rotate, True, experts.divisor)
        floats = normed(ops, tokens, norm)
        return (
            Quantized(*ops.quantize_rows(floats, experts.rotate, experts.divisor), floats)
            if experts
            else Quantized(floats, floats, floats)
        )

    def _route(self, floats: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        gate, fused, ops = None, self.fused_router, self.backend.experts
        if fused:
            logits, gate = ops.router_logits(floats, fused.weight, fused.bias, fused.gate_weight, fused.dtype)
            index, weights = ops.choose_experts(logits, fused.routing, fused.correction)
        else:
            result = self.router(floats)
            index, weights = (dense(result[place].view(len(floats), -1)) for place in self.places)
        if gate is None and self.shared_gate is not None:
            gate = like(self.shared_gate(floats), floats[:, :1])
        return index.long(), weights, gate

    def _shared(self, floats: torch.Tensor) -> torch.Tensor | None:
        if (mlp := self.shared) is None:
            return None
        h = mlp.middle(mlp.start(mlp.first.norm_quantize(floats, self.shared_norms[0]), None))
        return normed(self.backend.blocks, mlp.last.multiply(h, None), self.shared_norms[1])


def bind_mixture(parts: Parts, mixture: Mixture, width: int) -> FusedMixture:
    module, router = parts.child(mixture.experts), parts.child(mixture.router.module)
    if not isinstance(module, W8A8Experts):
        raise Unfusable(f"{mixture.experts} is not INT8")
    try:
        experts = None if divided(module) else module.operands(parts.device)
    except TypeError as error:
        raise Unfusable(str(error)) from None
    (count, outputs, inputs), of_down = whole_stack_shapes(module).values()
    if experts is None:
        parts.call_as_it_is(mixture.experts)
    elif (inputs, of_down) != (width, (count, width, outputs // (1 + experts.gated))):
        raise Unfusable(MISFIT)
    shared = bind_mlp(parts, mixture.shared) if mixture.shared else None
    if shared and not shared.first.inputs == shared.last.widths[0] == width:
        raise Unfusable(MISFIT)
    norms, shared_norms = (
        (parts.norm(before, width), parts.norm(after, width)) for before, after in (mixture.norms, mixture.shared_norms)
    )
    gate = parts.wrappers.get(mixture.shared_gate, parts.child(mixture.shared_gate)) if mixture.shared_gate else None
    fused_router = (
        _bind_router(parts, mixture.router, mixture.shared_gate, (count, width)) if parts.uses_kernels else None
    )
    return FusedMixture(
        parts.backend, router, mixture.router.places, fused_router, module, experts, norms, shared, gate, shared_norms
    )


def _bind_router(parts: Parts, router: Router, gate: str | None, shape: tuple[int, int]) -> FusedRouter | None:
    (count, width), path = shape, router.module
    if router.routing is None or divided(parts.child(path)):
        parts.call_as_it_is(path)
        return None
    if not 0 < router.routing.top_k <= count or count % router.routing.groups:
        raise Unfusable(MISFIT)
    dtype = torch.float32 if router.in_float32 else parts.dtype
    weight = parts.tensor(f"{path}.weight", shape, None if router.in_float32 else dtype, aligned=True)
    bias = (
        None
        if parts.child(path)._parameters.get("bias") is None
        else parts.tensor(f"{path}.bias", (count,), weight.dtype)
    )
    correction = parts.tensor(f"{path}.{router.correction}", (count,)) if router.correction else None
    gate_weight = None
    if gate and type(parts.child(gate)) is nn.Linear and parts.child(gate).bias is None and gate not in parts.wrappers:
        gate_weight = parts.tensor(f"{gate}.weight", (1, width), parts.dtype, aligned=True)
    return FusedRouter(weight, bias, gate_weight, dtype, router.routing, correction)
