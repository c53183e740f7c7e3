"""A mixture of INT8 experts, as plain inference needs it, and one projection of it for the compiler and autograd."""

from typing import Any, NamedTuple

import torch

from hf_w8a8.ops import reference
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import Backend, backend_for
from hf_w8a8.ops.experts import pairs_by_expert
from hf_w8a8_kernels.operands import ClampedGate, Quantized, Weights


class Experts(NamedTuple):
    """MLPs. A stack is int8 [experts, N, stored_width(K)], float32 [experts, N, 1] and a bias [experts, N]."""

    up: Weights
    activation: str | ClampedGate
    down: Weights
    rotate: bool
    divisor: torch.Tensor | None = None  # of the tokens
    gated: bool = True


def mix(
    backend: Backend,
    rows: Quantized,
    index: torch.Tensor,
    weights: torch.Tensor,
    experts: Experts,
    dtype: torch.dtype,
    addend: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """The tokens' `rows` to `dtype` [tokens, N]. `index` is int64. All tensors are dense and were checked."""
    ops, count = backend.experts, len(experts.up.codes)
    h: Any = None
    if backend.kernels and experts.gated and experts.rotate and isinstance(experts.activation, str):
        h = backend.kernels.through_experts(rows, index, experts.up, experts.activation, experts.down, dtype)
    if h is None:
        groups = ops.group_pairs(index, count)
        h = ops.project_pairs(rows.codes, rows.scales, groups, experts.up, dtype)
        h = backend.blocks.activate_quantize(h, experts.activation, experts.gated, experts.rotate)
        h = ops.project_pairs(h.codes, h.scales, groups, experts.down, dtype)
    return ops.weighted_sum(h, index, weights, count, addend, shared, shared_gate)


@torch.library.custom_op("hf_w8a8::project_pairs", mutates_args=())
def project_pairs(
    x: torch.Tensor,
    index: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    rotate: bool,
) -> torch.Tensor:
    """Float [tokens, K] or [tokens, top_k, K] to [tokens, top_k, N], with zeros for pairs that have no expert."""
    backend = backend_for(x.device)
    groups = backend.experts.group_pairs(dense(index), len(weight))
    rows = backend.blocks.quantize_rows(x, rotate)
    out = backend.experts.project_pairs(*rows, groups, Weights(weight, weight_scale, bias), x.dtype)
    return out.masked_fill_(((index < 0) | (index >= len(weight)))[..., None], 0)


@project_pairs.register_fake
def _shape_only(x: torch.Tensor, index: torch.Tensor, weight: torch.Tensor, *rest: Any) -> torch.Tensor:
    return x.new_empty((*index.shape, weight.shape[1]))


@torch.library.custom_op("hf_w8a8::project_pairs_back", mutates_args=())
def _project_back(
    gradient: torch.Tensor, index: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, width: int, rotate: bool
) -> torch.Tensor:
    """One expert is float at a time."""
    out, ops = gradient.new_zeros((*index.shape, width)), backend_for(weight.device).kernels or reference
    for expert, pairs in pairs_by_expert(index, len(weight)):
        floats = ops.dequantize_weight(weight[expert], scale[expert], width, rotate, gradient.dtype)
        out.flatten(0, 1)[pairs] = gradient.flatten(0, 1)[pairs] @ floats
    return out


@_project_back.register_fake
def _back_shape_only(
    gradient: torch.Tensor, index: torch.Tensor, weight: torch.Tensor, scale: torch.Tensor, width: int, rotate: bool
) -> torch.Tensor:
    return gradient.new_empty((*index.shape, width))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, index, weight, weight_scale, _, ctx.rotate = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(index, weight, weight_scale)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Straight through the rounding, as for a linear layer."""
    index, weight, weight_scale = ctx.saved_tensors
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        of_x = _project_back(gradient, index, weight, weight_scale, ctx.shape[-1], ctx.rotate)
        of_x = of_x.sum(1) if len(ctx.shape) == 2 else of_x
    if ctx.needs_input_grad[4]:
        is_own = index.flatten() == torch.arange(len(weight), device=index.device)[:, None]
        of_bias = is_own.to(gradient.dtype) @ gradient.flatten(0, 1)
    return of_x, None, None, None, of_bias, None


project_pairs.register_autograd(_backward, setup_context=_remember)
