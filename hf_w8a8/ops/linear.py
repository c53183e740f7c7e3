"""The quantized linear operation, as eager code, the compiler and autograd each need it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.ops import reference
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8_kernels.operands import LowRank, Weights

FLOAT_TYPES = frozenset({torch.bfloat16, torch.float16, torch.float32})


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    rotate: bool,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Float [..., K] times int8 [N, stored_width(K)] with float32 scales [N, 1], plus bias, to float [..., N].

    `divisor` and `static_scale` are those of `reference.quantize_rows`.
    """
    device_type = "cuda" if x.is_cuda else x.device.type  # the short cut saves the host a microsecond
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        x = x.to(torch.get_autocast_dtype(device_type))
        with torch.autocast(device_type, enabled=False):
            return linear(x, weight, weight_scale, bias, rotate, divisor, static_scale)
    operands = weight, weight_scale, bias, rotate, divisor, static_scale
    # The registered operator costs the host more than both launches, so eager code goes around it.
    if not is_eager(x):
        return _linear_operator(x, *operands)
    if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _Differentiable.apply(x, bias, None, None, None, 0.0, operands)
    return _run(x, *operands)


def is_eager(x: torch.Tensor) -> bool:
    return not (torch.compiler.is_compiling() or type(x) is not torch.Tensor or x.is_meta or torch.jit.is_tracing())


def linear_with_branch(
    x: torch.Tensor, weights: Weights, rounding: Sequence[Any], branch: LowRank, dropped: torch.Tensor | None
) -> torch.Tensor:
    """`linear` plus a low-rank branch, for an `x` that `is_eager`. The branch reads `dropped`, or else `x`."""
    return _Differentiable.apply(x, weights.bias, dropped, *branch[:3], (*weights, *rounding))


def _run(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    rotate: bool,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    # The kernels take bare addresses, so nothing after these checks would catch a wrong tensor.
    device, dtype = x.device, x.dtype
    N, K = weight.shape
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"A W8A8 layer takes bfloat16, float16 or float32 input, not {dtype}.")
    if reference.stored_width(x.shape[-1], rotate) != K:
        raise ValueError(f"Input of width {x.shape[-1]} does not fit an INT8 weight of width {K}.")
    if K > reference.MAX_WIDTH:
        raise ValueError(f"A W8A8 layer takes at most {reference.MAX_WIDTH} input features, not {K}.")
    if weight.dtype is not torch.int8 or weight_scale.dtype is not torch.float32 or weight_scale.shape != (N, 1):
        raise TypeError(
            f"A W8A8 layer needs an int8 weight and a float32 scale of shape ({N}, 1), but holds a {weight.dtype} "
            f"weight and a {weight_scale.dtype} scale of shape {tuple(weight_scale.shape)}."
        )
    if weight.device != device or weight_scale.device != device or (bias is not None and bias.device != device):
        raise RuntimeError(f"The input is on {device}, but the W8A8 layer is not: its weight is on {weight.device}.")
    if bias is not None:
        if bias.shape != (N,) or bias.dtype not in FLOAT_TYPES:
            raise TypeError(f"A W8A8 layer needs a float bias of shape ({N},), not {bias.dtype} {tuple(bias.shape)}.")
        bias = bias.contiguous()
    if divisor is not None:
        divisor = checked_vector("input_divisor", divisor, x.shape[-1], device)
    if static_scale is not None:
        static_scale = checked_vector("input_scale", static_scale, 1, device)

    tensors = x.contiguous(), weight.contiguous(), weight_scale.contiguous(), bias
    return backend_for(device).linear(*tensors, rotate, divisor, static_scale)


def checked_vector(name: str, vector: torch.Tensor, length: int, device: torch.device) -> torch.Tensor:
    if vector.dtype is not torch.float32 or vector.shape != (length,) or vector.device != device:
        raise TypeError(
            f"A W8A8 layer needs a float32 {name} of shape ({length},) on {device}, "
            f"not {vector.dtype} {tuple(vector.shape)} on {vector.device}."
        )
    return vector if torch.compiler.is_compiling() else dense(vector)


_linear_operator = torch.library.custom_op("hf_w8a8::linear", _run, mutates_args=())


@_linear_operator.register_fake
def _shape_only(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    rotate: bool,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _float_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    rotate: bool,
    dtype: torch.dtype,
    divisor: torch.Tensor | None,
) -> torch.Tensor:
    ops = backend_for(codes.device).kernels or reference
    divisor = None if divisor is None else divisor.contiguous()
    return ops.dequantize_weight(codes.contiguous(), scales.contiguous(), width, rotate, dtype, divisor)


_float_weight_operator = torch.library.custom_op("hf_w8a8::float_weight", _float_weight, mutates_args=())


@_float_weight_operator.register_fake
def _weight_shape_only(
    codes: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    rotate: bool,
    dtype: torch.dtype,
    divisor: torch.Tensor | None,
) -> torch.Tensor:
    return codes.new_empty((codes.shape[0], width), dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, weight, weight_scale, _, ctx.rotate, divisor, _ = inputs
    ctx.width = x.shape[-1]
    ctx.save_for_backward(weight, weight_scale, divisor)


def _through_weight(
    gradient: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, width: int, rotate: bool, divisor: Any
) -> torch.Tensor:
    """Straight through the rounding, whose own gradient is zero and would silently cut off the layers below."""
    rebuild: Any = _float_weight if is_eager(gradient) else _float_weight_operator
    return gradient @ rebuild(codes, scales, width, rotate, gradient.dtype, divisor)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (weight, weight_scale, divisor), needs = ctx.saved_tensors, ctx.needs_input_grad
    of_x = _through_weight(gradient, weight, weight_scale, ctx.width, ctx.rotate, divisor) if needs[0] else None
    of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0) if needs[3] else None
    return of_x, None, None, of_bias, None, None, None


_linear_operator.register_autograd(_backward, setup_context=_remember)


class _Differentiable(torch.autograd.Function):
    """The same for eager code. A low-rank branch adds its products in place, and makes no nodes of its own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        bias: Any,
        dropped: Any,
        down: Any,
        up: Any,
        scaling: float,
        operands: tuple[Any, ...],
    ) -> torch.Tensor:
        out, saved = _run(x, *operands), operands[:1]  # so that checkpointing drops the copy of offloaded codes
        ctx.operands, ctx.shape, ctx.scaling, ctx.has_dropout = operands[1:], x.shape, scaling, dropped is not None
        if down is not None:
            rows, ctx.halves = (x if dropped is None else dropped).reshape(-1, x.shape[-1]), (down, up)
            down, up = down.to(x.dtype), up.to(x.dtype)
            out.view(-1, up.shape[0]).addmm_(middle := F.linear(rows, down), up.T, alpha=scaling)
            saved += x if dropped is None else dropped, middle, down, up
        ctx.save_for_backward(*saved)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        codes, *saved = ctx.saved_tensors
        (scales, _, rotate, divisor, _), needs, width = ctx.operands, ctx.needs_input_grad, ctx.shape[-1]
        gradient, of_dropped, of_down, of_up = gradient.reshape(-1, codes.shape[0]), None, None, None
        of_x = _through_weight(gradient, codes, scales, width, rotate, divisor) if needs[0] else None
        if saved:
            rows, (middle, down, up), scaling = saved[0].reshape(-1, width), saved[1:], ctx.scaling
            if torch.is_grad_enabled():  # a second derivative needs their history
                down, up = (half.to(gradient.dtype) for half in ctx.halves)
                middle = F.linear(rows, down)
            of_middle = gradient @ up
            # With beta=0 the first operand gives only the shape, and the scaling takes no launch.
            of_down = down.addmm(of_middle.T, rows, beta=0, alpha=scaling) if needs[3] else None
            of_up = up.addmm(gradient.T, middle, beta=0, alpha=scaling) if needs[4] else None
            if needs[2]:
                of_dropped = rows.addmm(of_middle, down, beta=0, alpha=scaling).view(ctx.shape)
            elif of_x is not None and not ctx.has_dropout:
                of_x.addmm_(of_middle, down, alpha=scaling)
        of_bias = gradient.sum(0) if needs[1] else None
        return None if of_x is None else of_x.view(ctx.shape), of_bias, of_dropped, of_down, of_up, None, None
