"""The quantized linear operation, as eager code, the compiler and autograd each need it."""

from typing import Any

import torch

from hf_w8a8.ops import reference
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import backend_for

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
    # The registered operator costs the host more than both launches, so plain inference goes around it.
    if (
        torch.compiler.is_compiling()
        or (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        or type(x) is not torch.Tensor
        or device_type == "meta"
        or torch.jit.is_tracing()
    ):
        return _linear_operator(x, weight, weight_scale, bias, rotate, divisor, static_scale)
    return _run(x, weight, weight_scale, bias, rotate, divisor, static_scale)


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


@torch.library.custom_op("hf_w8a8::float_weight", mutates_args=())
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


@_float_weight.register_fake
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


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Straight through the rounding, whose own gradient is zero and would silently cut off the layers below."""
    of_x = of_bias = None
    if ctx.needs_input_grad[0]:
        weight, weight_scale, divisor = ctx.saved_tensors
        of_x = gradient @ _float_weight(weight, weight_scale, ctx.width, ctx.rotate, gradient.dtype, divisor)
    if ctx.needs_input_grad[3]:
        of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
    return of_x, None, None, of_bias, None, None, None


_linear_operator.register_autograd(_backward, setup_context=_remember)
