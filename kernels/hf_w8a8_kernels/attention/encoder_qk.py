"""What an encoder does to its queries and keys, in place in the merged projection [..., queries + keys + values].

All tensors are contiguous and start on 16-byte boundaries.
"""

import functools

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.quantize.norm import Norm
from hf_w8a8_kernels.quantize.rows import first_row


@triton.jit
def _norm_kernel(
    qkv: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    block = first_row(1, OVERLAP)
    channels = tl.arange(0, SPAN)
    at = qkv + (block // 2 * 3 + block % 2) * WIDTH + channels
    values = tl.load(at, channels < WIDTH, 0.0).to(tl.float32)
    gain = query_gain if block % 2 == 0 else key_gain
    weight = tl.load(gain + channels, channels < WIDTH).to(tl.float32)
    tl.store(at, values * tl.rsqrt(tl.sum(values * values) / WIDTH + eps) * weight, channels < WIDTH)


@triton.jit
def _turn_kernel(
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
    turned_low = low * tl.load(cos, channels < HALF) - high * tl.load(sin, channels < HALF)
    turned_high = high * tl.load(cos + HALF, channels < HALF) + low * tl.load(sin + HALF, channels < HALF)
    tl.store(at, turned_low, inside)
    tl.store(at + HALF, turned_high, inside)


@functools.cache
def norm_program(gpu: Gpu, width: int, dtype: torch.dtype) -> Program:
    types: dict[str, str | None] = dict.fromkeys(("qkv", "query_gain", "key_gain"), multiple_of_16(pointer_to(dtype)))
    span = triton.next_power_of_2(width)
    constants = {"WIDTH": width, "SPAN": span, "OVERLAP": gpu.overlaps_launches}
    return Program(_norm_kernel, gpu, types | {"eps": "fp32"}, constants, warps=4 if span <= 4096 else 16)


@functools.cache
def turn_program(gpu: Gpu, heads: int, size: int, dtype: torch.dtype, angle_dtype: torch.dtype) -> Program:
    angles = multiple_of_16(pointer_to(angle_dtype))
    types: dict[str, str | None] = {"qkv": multiple_of_16(pointer_to(dtype)), "cos": angles, "sin": angles}
    tile = {"LINES": triton.next_power_of_2(2 * heads), "SPAN": triton.next_power_of_2(size // 2)}
    constants = {"HEADS": heads, "HALF": size // 2, **tile, "OVERLAP": gpu.overlaps_launches}
    return Program(_turn_kernel, gpu, types, constants, warps=4)


def norm_in_place(qkv: torch.Tensor, norms: tuple[Norm, Norm]) -> None:
    """RMS norms across all heads, of queries and of keys. They differ only in their weights."""
    (_, query_gain, _, eps), (_, key_gain, _, _) = norms
    program = norm_program(describe_gpu(qkv.get_device()), qkv.shape[-1] // 3, qkv.dtype)
    program.launch(2 * qkv.shape[:-1].numel(), qkv.data_ptr(), query_gain.data_ptr(), key_gain.data_ptr(), eps)


def turn_in_place(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """The rotary embedding, in float32. `cos` and `sin` are [tokens, head size], from positions on any axes."""
    tokens, size = cos.shape
    program = turn_program(describe_gpu(qkv.get_device()), qkv.shape[-1] // (3 * size), size, qkv.dtype, cos.dtype)
    program.launch(tokens, qkv.data_ptr(), cos.data_ptr(), sin.data_ptr())
