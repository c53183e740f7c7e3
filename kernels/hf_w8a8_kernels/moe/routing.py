"""Sends tokens to their experts and back, without the host ever reading where they go.

A pair is one token with one of its experts: pair `token * top_k + j` belongs to `index[token, j]`. One whose index
names no expert is left out, which is how transformers marks the experts of other ranks.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row, wait_for_weights
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    multiple_of_16,
    pointer_to,
    weights_are_steady,
)
from hf_w8a8_kernels.tiles import choose_group_height

_INDEX = pointer_to(torch.int64)


class Groups(NamedTuple):
    """Pairs in slots of up to `height` that share an expert. With a height of 1 the index is all there is to know.

    Otherwise `table` holds each slot's expert and its first and last place in the order, and then that order of pairs.
    """

    experts: torch.Tensor  # the index
    height: int
    slots: int
    table: torch.Tensor | None


@triton.jit
def _group_kernel(
    index: tl.tensor,
    table: tl.tensor,
    pairs: tl.tensor,
    slots: tl.tensor,
    EXPERTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One block for each expert. It counts the pairs of the earlier experts itself, so no block waits for another."""
    expert, span = first_row(1, OVERLAP).to(tl.int32), tl.arange(0, SPAN)
    earlier = tl.zeros((SPAN,), tl.int32)
    for at in range(0, pairs, SPAN):
        others = tl.load(index + at + span, at + span < pairs, -1)
        earlier += ((others >= 0) & (others < expert)).to(tl.int32)
    start = tl.sum(earlier)

    end = start
    for at in range(0, pairs, SPAN):
        is_mine = (tl.load(index + at + span, at + span < pairs, -1) == expert).to(tl.int32)
        tl.store(table + 3 * slots + (end - 1) + tl.cumsum(is_mine, 0), at + span, is_mine != 0)
        end += tl.sum(is_mine)

    # One spare slot for each expert leaves room for its last pairs, with no sum over the slots before it.
    first_slot, next_slot = start // HEIGHT + expert, tl.where(expert == EXPERTS - 1, slots, end // HEIGHT + expert + 1)
    for at in range(first_slot, next_slot, SPAN):
        slot = at + span
        tl.store(table + 3 * slot, expert, slot < next_slot)
        tl.store(table + 3 * slot + 1, start + (slot - first_slot) * HEIGHT, slot < next_slot)
        tl.store(table + 3 * slot + 2, end - 1, slot < next_slot)


@functools.cache
def group_program(gpu: Gpu, experts: int, height: int) -> Program:
    types: dict[str, str | None] = {"index": _INDEX, "table": pointer_to(torch.int32), "pairs": "i32", "slots": "i32"}
    span = 1024 if height <= 16 else 8192
    constants = {"EXPERTS": experts, "HEIGHT": height, "SPAN": span, "OVERLAP": gpu.overlaps_launches}
    return Program(_group_kernel, gpu, types | {"index": multiple_of_16(_INDEX)}, constants, warps=max(span // 512, 4))


def group_pairs(index: torch.Tensor, experts: int) -> Groups:
    """`index` is int64 [tokens, top_k], contiguous and on a 16-byte boundary."""
    gpu, pairs = describe_gpu(index.get_device()), index.numel()
    height = choose_group_height(len(index), pairs, experts)
    if height == 1:
        return Groups(index, 1, pairs, None)
    slots = pairs // height + experts
    table = index.new_empty(3 * slots + pairs, dtype=torch.int32)
    group_program(gpu, experts, height).launch(experts, index.data_ptr(), table.data_ptr(), pairs, slots)
    return Groups(index, height, slots, table)


@triton.jit
def _weighted_sum_kernel(
    outputs: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    addend: tl.tensor,
    shared: tl.tensor,
    shared_gate: tl.tensor,
    out: tl.tensor,
    experts: tl.tensor,
    early: tl.tensor,
    N: tl.constexpr,
    TOP_K: tl.constexpr,
    SPAN: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    SPANS: tl.constexpr = (N + SPAN - 1) // SPAN
    wait_for_weights(OVERLAP, early)
    block = first_row(1, OVERLAP)
    token, columns = block // SPANS, (block % SPANS).to(tl.int32) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros((SPAN,), tl.float32)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        expert, weight = tl.load(index + pair), tl.load(weights + pair).to(tl.float32)
        values = tl.load(outputs + pair * N + columns, columns < N).to(tl.float32)
        total += tl.where((expert >= 0) & (expert < experts), values * weight, 0.0)
    if shared is not None:
        more = tl.load(shared + token * N + columns, columns < N).to(tl.float32)
        total += more if shared_gate is None else more * tl.sigmoid(tl.load(shared_gate + token).to(tl.float32))
    if addend is not None:
        added = tl.load(addend + token * N + columns, columns < N)
        total = total.to(out.dtype.element_ty).to(tl.float32) + added.to(tl.float32)
    tl.store(out + token * N + columns, total, columns < N)


@functools.cache
def weighted_sum_program(
    gpu: Gpu,
    N: int,
    top_k: int,
    dtype: torch.dtype,
    weights_dtype: torch.dtype,
    has_addend: bool,
    has_shared: bool = False,
    has_gate: bool = False,
) -> Program:
    rows = multiple_of_16(pointer_to(dtype))
    types = {"outputs": rows, "index": _INDEX, "weights": pointer_to(weights_dtype)}
    constants = {"N": N, "TOP_K": top_k, "SPAN": 512, "OVERLAP": gpu.overlaps_launches}
    rest = {
        "addend": rows if has_addend else None,
        "shared": rows if has_shared else None,
        "shared_gate": pointer_to(dtype) if has_gate else None,
        "out": rows,
        "experts": "i32",
        "early": "i32",
    }
    return Program(_weighted_sum_kernel, gpu, types | rest, constants, warps=2)


def weighted_sum(
    outputs: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    addend: torch.Tensor | None = None,
    shared: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """[tokens, top_k, N] to [tokens, N], summed in float32 in the order of the index."""
    tokens, top_k, N = outputs.shape
    gpu = describe_gpu(outputs.get_device())
    program = weighted_sum_program(
        gpu, N, top_k, outputs.dtype, weights.dtype, addend is not None, shared is not None, shared_gate is not None
    )
    out = outputs.new_empty((tokens, N))
    inputs = map(address_of, (outputs, index, weights, addend, shared, shared_gate))
    program.launch(
        tokens * -(-N // program.constants["SPAN"]), *inputs, out.data_ptr(), experts, weights_are_steady.get()
    )
    return out
