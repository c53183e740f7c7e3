"""How keys and values become INT8 and come back, in plain torch. Tensors are [batch, heads, tokens, size].

Values get a scale for each token and head. Keys are first shifted, evened out and rotated, because some models keep
large fixed values in a few channels.
"""

import math

import torch

from hf_w8a8.ops.reference import ROTATION_BLOCK, hadamard_matrix, quantize_rows

# A pair of channels counts as outlying from this many times the median pair's size.
_OUTLYING = 6
_LARGEST_DIVISOR = 4


def key_affine_of(keys: torch.Tensor) -> torch.Tensor:
    """Float32 [batch, heads, 2, size]: the shift and the divisor for all keys of these sequences.

    The shift is the last token's key, since that token is real in a left-padded prompt. It removes a fixed value, but
    not one that RoPE rotates. Against that, an outlying pair is divided by the root of its excess, which
    shares the excess evenly between the keys' rounding error and the queries that multiply it.
    """
    shift = keys[:, :, -1:].detach().float().nan_to_num(0, 0, 0)
    pairs = shift.hypot(shift.roll(shift.shape[-1] // 2, -1))
    typical = pairs.sort(-1).values[..., pairs.shape[-1] // 2, None]  # `median` has no deterministic GPU kernel
    divisor = (pairs / (_OUTLYING * typical)).nan_to_num_(1).sqrt_().clamp_(1, _LARGEST_DIVISOR)
    return torch.cat([shift, divisor], 2)


def encode_keys(keys: torch.Tensor, key_affine: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes, and scales [batch, heads, tokens]."""
    return encode_values(_rotate(((keys - key_affine[:, :, :1]) / key_affine[:, :, 1:]).to(keys.dtype)))


def encode_values(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = quantize_rows(values.detach(), rotate=False)
    return codes, scales[..., 0]


def decode_keys(
    codes: torch.Tensor, scales: torch.Tensor, key_affine: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    # Sums of codes are exact in float32, and in the GPU's tf32 too.
    keys = _rotate(codes.float(), exact=True).mul_(scales[..., None])
    undo = key_affine[:, :, 1:] * (ROTATION_BLOCK / math.gcd(codes.shape[-1], ROTATION_BLOCK))
    return keys.mul_(undo).add_(key_affine[:, :, :1]).to(dtype)


def decode_values(codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (codes * scales[..., None]).to(dtype)


def _rotate(rows: torch.Tensor, exact: bool = False) -> torch.Tensor:
    """In the largest blocks that divide a head, up to 64. Smaller Sylvester matrices are corners of the larger one."""
    block = math.gcd(rows.shape[-1], ROTATION_BLOCK)
    matrix = hadamard_matrix(rows.device)[:block, :block]
    matrix = matrix.float() if exact else matrix
    with torch.autocast(rows.device.type, enabled=False):
        return (rows.to(matrix.dtype).reshape(-1, block) @ matrix).view(rows.shape).float()
