"""A step's attention is split along the cache, to fill the GPU. This joins the partial results."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to

_MAX_SPLITS = 64
_JOINED = 128  # channels in a block


@triton.jit
def _join_kernel(
    partials: tl.tensor,
    out: tl.tensor,
    splits: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    SPANS: tl.constexpr = (SIZE + SPAN - 1) // SPAN
    head, split = tl.program_id(0) // SPANS, tl.arange(0, MAX_SPLITS)[:, None]
    channels = tl.program_id(0) % SPANS * SPAN + tl.arange(0, SPAN)
    records = partials + (head * splits + split) * (SIZE + 16)
    logarithms = tl.load(records + SIZE, split < splits, float("-inf"))
    means = tl.load(records + channels[None, :], (split < splits) & (channels[None, :] < SIZE))
    weights = tl.exp2(logarithms - tl.maximum(tl.max(logarithms), -3e38))
    total = tl.sum(tl.where(weights == 0, 0.0, means * weights), 0)  # an empty split wrote no mean
    weight_sum = tl.sum(weights)
    tl.store(out + head * SIZE + channels, total / tl.where(weight_sum == 0, 1.0, weight_sum), channels < SIZE)


@functools.cache
def join_program(gpu: Gpu, size: int, dtype: torch.dtype, max_splits: int) -> Program:
    types: dict[str, str | None] = {
        "partials": multiple_of_16(pointer_to(torch.float32)),
        "out": multiple_of_16(pointer_to(dtype)),
        "splits": "i32",
    }
    span = min(triton.next_power_of_2(size), _JOINED)
    constants = {"SIZE": size, "SPAN": span, "MAX_SPLITS": max_splits, "OVERLAP": gpu.overlaps_launches}
    return Program(_join_kernel, gpu, types, constants, warps=4)


def join_partials(gpu: Gpu, partials: torch.Tensor, out: torch.Tensor, splits: int) -> None:
    join = join_program(gpu, partials.shape[1] - 16, out.dtype, 16 if splits <= 16 else _MAX_SPLITS)
    join.launch(
        len(partials) // splits * triton.cdiv(partials.shape[1] - 16, _JOINED),
        partials.data_ptr(),
        out.data_ptr(),
        splits,
    )


def count_splits(gpu: Gpu, all_heads: int) -> int:
    """One block on each multiprocessor is fastest, unless that leaves many idle. Two fit."""
    splits = gpu.multiprocessors // all_heads
    if splits * all_heads < 0.9 * gpu.multiprocessors:
        splits = 2 * gpu.multiprocessors // all_heads
    return min(max(splits, 1), _MAX_SPLITS)
