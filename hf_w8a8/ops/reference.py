"""The definition of each operation in plain torch. Every faster backend is tested against it, and it runs anywhere."""

import functools
import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F

ROTATION_BLOCK = 64
# 131072 * 127 * 128 is still below 2**31, so the int32 sum cannot wrap.
MAX_WIDTH = 131072
# Rows are scaled as if their largest value were at least this, which keeps 1 / scale finite.
SMALLEST_MAGNITUDE = 2.0**-100

# 1024 * 128 * 128 is 2**24, so float32 adds up this many products of codes exactly.
_EXACT_WIDTH = 1024


def stored_width(width: int, rotate: bool) -> int:
    """Rotated rows are padded with zeros to whole blocks."""
    return width + -width % ROTATION_BLOCK if rotate else width


@functools.cache
def hadamard_matrix(device: torch.device) -> torch.Tensor:
    """The orthonormal Sylvester matrix. It is symmetric, and so its own inverse."""
    indices = range(ROTATION_BLOCK)
    entries = [[(-1) ** (i & j).bit_count() * ROTATION_BLOCK**-0.5 for j in indices] for i in indices]
    # In float64 the order of the sums does not show, so no row depends on its neighbours. MPS lacks the type.
    return torch.tensor(entries, dtype=torch.float32 if device.type == "mps" else torch.float64, device=device)


def rotate_rows(x: torch.Tensor) -> torch.Tensor:
    """[..., K] to float32 [..., stored_width(K)]: each block of 64 times the Hadamard matrix."""
    hadamard = hadamard_matrix(x.device)
    if padding := -x.shape[-1] % ROTATION_BLOCK:
        x = F.pad(x, (0, padding))
    return (x.to(hadamard.dtype).reshape(-1, ROTATION_BLOCK) @ hadamard).view(x.shape).float()


def smooth(x: torch.Tensor, divisor: torch.Tensor | None) -> torch.Tensor:
    return x if divisor is None else (x.float() / divisor).to(x.dtype)


def to_codes(values: torch.Tensor, static_scale: torch.Tensor) -> torch.Tensor:
    """They saturate at 127 on both sides. A minus sign on the scale lets them reach -128, as other tools' do."""
    steps = (values.float() * static_scale.abs().reciprocal()).clamp_max_(127)
    steps = steps.clamp_min_(torch.where(static_scale < 0, -128.0, -127.0)).round_()
    return steps.to(torch.int8, memory_format=torch.contiguous_format)


def quantize_rows(
    x: torch.Tensor, rotate: bool, divisor: torch.Tensor | None = None, static_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Float [..., K] to int8 codes [..., stored_width(K)] and float32 scales [..., 1].

    Calibration gives a float32 `divisor` [K], which comes before the rotation, and a `static_scale` [1] for all rows.
    A row that holds a NaN or an infinity gets the scale NaN, and codes that mean nothing.
    """
    x = smooth(x, divisor)
    values = rotate_rows(x) if rotate else x.float()
    largest = values.abs().amax(-1, keepdim=True) if x.shape[-1] else values.new_zeros((*x.shape[:-1], 1))
    if static_scale is not None:
        return to_codes(values, static_scale), torch.where(largest.isfinite(), static_scale.abs(), torch.nan)
    scales = largest.clamp_min_(SMALLEST_MAGNITUDE).mul_(1 / 127).nan_to_num_(nan=torch.nan, posinf=torch.nan)
    codes = (values * scales.reciprocal()).round_().to(torch.int8, memory_format=torch.contiguous_format)
    return codes, scales


def integer_product(codes: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """int8 [M, K] and [N, K] to the exact [M, N], as int32 or float32, through products that every device has."""
    K = codes.shape[1]
    if K <= _EXACT_WIDTH:
        left = codes.float()
        parts = [_float_product(left, weight[slab]) for slab in slabs(weight, on_cpu=2**20)]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    runs = zip(codes.split(_EXACT_WIDTH, 1), weight.split(_EXACT_WIDTH, 1), strict=True)
    return functools.reduce(torch.Tensor.add_, (integer_product(*run).int() for run in runs))


def _float_product(left: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    if len(left) == 1 and left.is_cpu:
        # One row would be multiplied on one core. In a batch, each core reads the weights that it has just converted.
        cores = math.gcd(len(weight), torch.get_num_threads())
        return torch.bmm(left.expand(cores, 1, -1), weight.float().unflatten(0, (cores, -1)).mT).view(1, -1)
    return F.linear(left, weight.float())


def scale_product(
    total: torch.Tensor, scales: torch.Tensor, weight_scale: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """The GEMM's epilogue: integers [M, N] to `dtype` [..., N], each step rounded to float32 in this order."""
    # A new tensor, since autograd lets nobody write into a view that an operator returned.
    out = (total.view(*scales.shape[:-1], len(weight_scale)) * weight_scale[:, 0]).mul_(scales)
    return (out if bias is None else out.add_(bias)).to(dtype)


def matmul(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`(codes @ weight.T) * weight_scale.T * scales + bias`, as `dtype` [..., N]."""
    total = integer_product(codes.reshape(scales.numel(), codes.shape[-1]), weight)
    return scale_product(total, scales, weight_scale, bias, dtype)


def quantize_weight(
    weight: torch.Tensor, rotate: bool, factors: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`quantize_rows` for a float [N, K] of any size, whose columns are first multiplied by float32 `factors`."""
    N, K = weight.shape
    codes = weight.new_empty((N, stored_width(K, rotate)), dtype=torch.int8)
    scales = weight.new_empty((N, 1), dtype=torch.float32)
    # The rotation's float64 temporaries would be several times the size of the whole weight.
    for slab in slabs(weight, on_cpu=2**18, parts=4):
        codes[slab], scales[slab] = quantize_rows(weight[slab] if factors is None else weight[slab] * factors, rotate)
    return codes, scales


def dequantize_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    width: int,
    rotate: bool,
    dtype: torch.dtype,
    divisor: torch.Tensor | None = None,
) -> torch.Tensor:
    """The float [N, width] weight that the codes stand for, with the rotation and the input's `divisor` taken in."""
    weight = codes.new_empty((len(codes), width), dtype=dtype)
    for slab in slabs(codes, on_cpu=2**18):
        values = rotate_rows(codes[slab]) if rotate else codes[slab]
        weight[slab] = smooth(values[:, :width] * scales[slab], divisor)
    return weight


def slabs(matrix: torch.Tensor, on_cpu: int, parts: int = 1) -> Iterator[slice]:
    """Runs of rows that bound temporary memory: about `parts` or more, of up to `on_cpu` elements on a CPU."""
    elements = min(on_cpu if matrix.is_cpu else 2**23, matrix.numel() // parts)
    rows = max(elements // max(matrix.shape[1], 1), 1)
    rows += -rows % 16  # so that cores can share them evenly
    return (slice(start, start + rows) for start in range(0, len(matrix) or 1, rows))
