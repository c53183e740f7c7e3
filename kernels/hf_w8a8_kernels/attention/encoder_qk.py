"""Norms across all heads, and a packed encoder's RoPE, in place in a merged projection [..., q + k + v].

All tensors are contiguous and start on 16-byte boundaries.
"""

import functools

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import Norm


@triton.jit
def _norm_kernel(
    qkv: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each block takes the QUERIES or the KEYS channels of one token."""
    block = first_row(1, OVERLAP)
    channels, are_keys = tl.arange(0, SPAN), block % 2
    width = QUERIES + are_keys * (KEYS - QUERIES)
    at = qkv + block // 2 * (QUERIES + 2 * KEYS) + are_keys * QUERIES + channels
    values = tl.load(at, channels < width, 0.0).to(tl.float32)
    own = query_weight if are_keys == 0 else key_weight
    weight = tl.load(own + channels, channels < width).to(tl.float32)
    tl.store(at, values * tl.rsqrt(tl.sum(values * values) / width + eps) * weight, channels < width)


@triton.jit
def _rope_kernel(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LINES: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each block takes all heads of one token, which share its angles."""
    token = first_row(1, OVERLAP)
    heads, channels = tl.arange(0, LINES)[:, None], tl.arange(0, SPAN)[None, :]
    inside = (heads < 2 * HEADS) & (channels < HALF)
    at = qkv + token * (6 * HEADS * HALF) + (heads * (2 * HALF) + channels)
    low, high = tl.load(at, inside).to(tl.float32), tl.load(at + HALF, inside).to(tl.float32)
    cos += token * (2 * HALF) + channels
    sin += token * (2 * HALF) + channels
    rotated_low = low * tl.load(cos, channels < HALF) - high * tl.load(sin, channels < HALF)
    rotated_high = high * tl.load(cos + HALF, channels < HALF) + low * tl.load(sin + HALF, channels < HALF)
    tl.store(at, rotated_low, inside)
    tl.store(at + HALF, rotated_high, inside)


@functools.cache
def norm_program(gpu: Gpu, queries: int, keys: int, dtype: torch.dtype) -> Program:
    types: dict[str, str | None] = dict.fromkeys(
        ("qkv", "query_weight", "key_weight"), multiple_of_16(pointer_to(dtype))
    )
    span = triton.next_power_of_2(queries)
    constants = {"QUERIES": queries, "KEYS": keys, "SPAN": span, "OVERLAP": gpu.overlaps_launches}
    return Program(_norm_kernel, gpu, types | {"eps": "fp32"}, constants, warps=4 if span <= 4096 else 16)


@functools.cache
def rope_program(gpu: Gpu, heads: int, size: int, dtype: torch.dtype, angle_dtype: torch.dtype) -> Program:
    angles = multiple_of_16(pointer_to(angle_dtype))
    types: dict[str, str | None] = {"qkv": multiple_of_16(pointer_to(dtype)), "cos": angles, "sin": angles}
    tile = {"LINES": triton.next_power_of_2(2 * heads), "SPAN": triton.next_power_of_2(size // 2)}
    constants = {"HEADS": heads, "HALF": size // 2, **tile, "OVERLAP": gpu.overlaps_launches}
    return Program(_rope_kernel, gpu, types, constants, warps=4)


def norm_in_place(qkv: torch.Tensor, norms: tuple[Norm, Norm]) -> None:
    """RMS norms across all heads, of queries and of keys. They differ only in their weights and widths."""
    (_, query_weight, _, eps), (_, key_weight, _, _) = norms
    program = norm_program(describe_gpu(qkv.get_device()), len(query_weight), len(key_weight), qkv.dtype)
    program.launch(2 * qkv.shape[:-1].numel(), qkv.data_ptr(), query_weight.data_ptr(), key_weight.data_ptr(), eps)


def apply_rope_(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """RoPE, in float32. `cos` and `sin` are [tokens, head size], from positions on any axes."""
    tokens, size = cos.shape
    program = rope_program(describe_gpu(qkv.get_device()), qkv.shape[-1] // (3 * size), size, qkv.dtype, cos.dtype)
    program.launch(tokens, qkv.data_ptr(), cos.data_ptr(), sin.data_ptr())
