"""The CPU's fast backends: our AVX2 extension, and oneDNN's INT8 product where the processor has VNNI."""

import importlib.util

import torch

from hf_w8a8.ops import reference

EXTENSION_IS_BUILT = importlib.util.find_spec("hf_w8a8.ops._avx2") is not None
if EXTENSION_IS_BUILT:
    from hf_w8a8.ops import _avx2

# Up to here reading the weight sets the time, and oneDNN's larger cost per call does not pay.
_DECODE_ROWS = 4


def has_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


def has_exact_vnni_product() -> bool:
    """Without VNNI, `torch._int_mm` is 30 times slower than float32, or saturates if oneDNN is held to AVX2."""
    if not (torch.cpu.get_capabilities().get("avx512_vnni") and torch.backends.mkldnn.is_available()):
        return False
    codes = torch.tensor([127, -127] * 16, dtype=torch.int8, device="cpu")[:, None].repeat(1, 256)
    weight = codes.clamp_max(0) // 127 + codes  # 127 and -128
    return torch.equal(torch._int_mm(codes, weight.T).long(), codes.long() @ weight.long().T)


def quantize_rows(
    x: torch.Tensor, rotate: bool, divisor: torch.Tensor | None = None, static_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    x = reference.smooth(x, divisor).float().contiguous()
    *leading, K = x.shape
    width = reference.stored_width(K, rotate)
    codes, scales = x.new_empty((*leading, width), dtype=torch.int8), x.new_empty((*leading, 1))
    addresses = (
        x.data_ptr(),
        0 if static_scale is None else static_scale.data_ptr(),
        codes.data_ptr(),
        scales.data_ptr(),
    )
    _avx2.quantize_rows(*addresses, scales.numel(), K, width, rotate, torch.get_num_threads())
    return codes, scales


def matmul_avx2(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    N, K = weight.shape
    out = scales.new_empty((*scales.shape[:-1], N))
    bias = None if bias is None else bias.float()
    inputs = codes.data_ptr(), scales.data_ptr(), weight.data_ptr(), weight_scale.data_ptr()
    bias_address = 0 if bias is None else bias.data_ptr()
    _avx2.matmul(*inputs, bias_address, out.data_ptr(), scales.numel(), N, K, torch.get_num_threads())
    return out.to(dtype)


def matmul_vnni(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    M, (N, K) = scales.numel(), weight.shape
    # A weight with a side of 0 or 1 has ambiguous strides, and nothing to gain from oneDNN.
    if min(N, K) <= 1 or (M <= _DECODE_ROWS and EXTENSION_IS_BUILT):
        small_product = matmul_avx2 if EXTENSION_IS_BUILT else reference.matmul
        return small_product(codes, scales, weight, weight_scale, bias, dtype)
    return reference.scale_product(torch._int_mm(codes.view(M, K), weight.T), scales, weight_scale, bias, dtype)
