"""`quantize_rows` and `matmul` as one call. Without a CUDA graph a small layer's time is the host's, so this
makes one look-up and one temporary where the two launchers make two of each.
"""

import functools
from collections.abc import Callable

import torch

from hf_w8a8_kernels.gemm.plan import plan_gemm, row_form
from hf_w8a8_kernels.launch.program import address_of, describe_gpu, weights_are_steady
from hf_w8a8_kernels.quantize.in_cuda import plan_rows, rounding_fields
from hf_w8a8_kernels.quantize.rows import Calibrated, calibrated_by, count_blocks, quantize_program


def linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    rotate: bool,
    divisor: torch.Tensor | None = None,
    static_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    """Float [..., K] to [..., N] of the same dtype. The caller sees to it that all tensors are contiguous."""
    x_address, weight_address = x.data_ptr(), weight.data_ptr()
    bias_dtype, bias_address = (None, 0) if bias is None else (bias.dtype, bias.data_ptr())
    aligned = x_address % 16 == 0, weight_address % 16 == 0
    calibrated = calibrated_by(divisor, static_scale)
    run = _plan(x.get_device(), x.shape, weight.shape, x.dtype, bias_dtype, rotate, calibrated, *aligned)
    of_input = x_address, address_of(divisor), address_of(static_scale)
    return run(x, weight, of_input, weight_address, weight_scale.data_ptr(), bias_address)


@functools.lru_cache(maxsize=4096)
def _plan(
    device_index: int,
    shape: torch.Size,
    weight_shape: torch.Size,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    rotate: bool,
    calibrated: Calibrated,
    x_aligned: bool,
    weight_aligned: bool,
) -> Callable[..., torch.Tensor]:
    M, (N, width) = shape[:-1].numel(), weight_shape
    out_shape = (*shape[:-1], N)
    if M == 0 or N == 0:
        return lambda x, *unused: x.new_empty(out_shape)

    gpu = describe_gpu(device_index)
    is_usual = rotate and x_aligned and not calibrated.static_scale
    if (
        is_usual
        and M == 1
        and weight_aligned
        and (row := row_form(gpu, shape[-1], dtype, has_divisor=calibrated.divisor))
    ):
        stream = plan_gemm(gpu, M, (N,), width, dtype, bias_dtype, True, row=row).run

        def run_on_floats(x: torch.Tensor, weight: torch.Tensor, of_input: tuple[int, ...], *part: int) -> torch.Tensor:
            out, rounding = x.new_empty(out_shape), rounding_fields(None, of_input[1], shape[-1])
            stream(of_input[0], 0, 0, 0, out.data_ptr(), *part, rounding=rounding)
            return out

        return run_on_floats

    multiply = plan_gemm(gpu, M, (N,), width, dtype, bias_dtype, weight_aligned).run
    in_cuda = plan_rows(gpu, M, shape[-1], dtype, has_divisor=calibrated.divisor) if is_usual else None
    quantizer = quantize_program(gpu, shape[-1], dtype, rotate, x_aligned, calibrated)
    blocks = count_blocks(quantizer, M)
    scales_offset = M * width + -(M * width) % 16
    scratch_bytes = scales_offset + 4 * M

    def run(
        x: torch.Tensor,
        weight: torch.Tensor,
        of_input: tuple[int, ...],
        weight_address: int,
        weight_scale: int,
        bias: int,
    ) -> torch.Tensor:
        scratch, out = weight.new_empty(scratch_bytes), x.new_empty(out_shape)
        codes = scratch.data_ptr()
        if in_cuda:
            in_cuda(of_input[0], codes, codes + scales_offset, 0, M, *rounding_fields(None, of_input[1], shape[-1]))
        else:
            quantizer.launch(blocks, *of_input, codes, codes + scales_offset, 0, M, weights_are_steady.get())
        multiply(codes, codes + scales_offset, 0, 0, out.data_ptr(), weight_address, weight_scale, bias)
        return out

    return run
