"""Temperature, top-k, top-p and min-p, and the draw itself, in two launches and without a sort.

The k-th largest of the groups' maxima is a lower bound of the k-th largest logit, and few logits reach it. Among those,
each threshold is found bit by bit.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import first_row
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import Sampling

_GROUP = tl.constexpr(32)
_GROUPS_AT_ONCE = tl.constexpr(64)
_TILE = tl.constexpr(256)
_SPAN = tl.constexpr(2048)
_LOWEST_FINITE = tl.constexpr(0x00800000)  # as a rank


@triton.jit
def _rank(values: tl.tensor) -> tl.tensor:
    """Integers from 0 to 2**32 in the order of the floats."""
    bits = (values + 0.0).to(tl.int32, bitcast=True)  # the sum makes -0 into 0
    return (bits ^ ((bits >> 31) | -0x80000000)).to(tl.uint32, bitcast=True)


@triton.jit
def _bit(index: tl.tensor) -> tl.tensor:
    """Counted from the highest."""
    return (tl.full((), 1, tl.int32) << (31 - index)).to(tl.uint32, bitcast=True)


@triton.jit
def _maxima_kernel(
    logits: tl.tensor, maxima: tl.tensor, V: tl.tensor, GROUPS: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = GROUPS // _GROUPS_AT_ONCE
    row = (tl.program_id(0) // BLOCKS).to(tl.int64)
    groups = tl.program_id(0) % BLOCKS * _GROUPS_AT_ONCE + tl.arange(0, _GROUPS_AT_ONCE)
    tokens = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()
    values = tl.load(logits + row * V + tokens, tokens < V, float("-inf"))
    tl.store(maxima + row * GROUPS + groups, tl.max(tl.where(values == values, values, float("inf")), 1))


@triton.jit
def _candidates(logits: tl.tensor, maxima: tl.tensor, room: tl.tuple, V: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Writes at least the `top_k` largest finite logits and their tokens, in the tokens' order. Gives their number."""
    chosen_groups, values, tokens = room
    ranks, bound = _rank(maxima), tl.zeros((), tl.uint32)
    for index in range(16):
        bound = tl.where(tl.sum((ranks >= (bound | _bit(index))).to(tl.int32)) >= top_k, bound | _bit(index), bound)
    bound = tl.maximum(bound, tl.full((), _LOWEST_FINITE, tl.uint32))
    is_chosen = (ranks >= bound).to(tl.int32)
    tl.store(chosen_groups + tl.cumsum(is_chosen, 0) - 1, tl.arange(0, maxima.shape[0]), is_chosen != 0)
    groups, count = tl.sum(is_chosen), tl.zeros((), tl.int32)
    tl.debug_barrier()
    for first in range(0, groups, _GROUPS_AT_ONCE):
        at = first * _GROUP + tl.arange(0, _GROUPS_AT_ONCE * _GROUP)
        exists = at // _GROUP < groups
        token = tl.load(chosen_groups + at // _GROUP, exists, 0) * _GROUP + at % _GROUP
        value = tl.load(logits + token, exists & (token < V), float("-inf"))
        is_kept = (_rank(value) >= bound).to(tl.int32)
        places = count + tl.cumsum(is_kept, 0) - 1
        tl.store(values + places, value, is_kept != 0)
        tl.store(tokens + places, token, is_kept != 0)
        count += tl.sum(is_kept)
    tl.debug_barrier()
    return count


@triton.jit
def _tile(kept: tl.tuple, first: tl.tensor) -> tl.tuple:
    """Some candidates' ranks, and their weights beside the largest's. Those under the `floor` weigh nothing."""
    values, count, floor, largest, temperature = kept
    at = first + tl.arange(0, _TILE)
    value = tl.load(values + at, at < count, float("-inf"))
    return _rank(value), tl.where(_rank(value) >= floor, tl.exp(value / temperature - largest / temperature), 0.0)


@triton.jit
def _weight_below(kept: tl.tuple, rank: tl.tensor) -> tl.tensor:
    total = tl.zeros((_TILE,), tl.float32)
    for first in range(0, kept[1], _TILE):
        ranks, weights = _tile(kept, first)
        total += tl.where(ranks < rank, weights, 0.0)
    return tl.sum(total)


@triton.jit
def _sample_kernel(
    logits: tl.tensor,
    maxima: tl.tensor,
    noise: tl.tensor,
    room: tl.tensor,
    chosen: tl.tensor,
    V: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    GROUPS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    room += row * (GROUPS + 2 * V)
    values, tokens = (room + GROUPS).to(tl.pointer_type(tl.float32)), room + GROUPS + V
    if OVERLAP:
        gdc_wait()
    own_maxima = tl.load(maxima + row * GROUPS + tl.arange(0, GROUPS))
    largest = tl.max(own_maxima)
    count = _candidates(logits + row * V, own_maxima, (room, values, tokens), V, top_k)

    # All that tie with the k-th largest stay.
    floor = tl.zeros((), tl.uint32)
    for index in range(32):
        reaching = tl.zeros((_TILE,), tl.int32)
        for first in range(0, count, _TILE):
            ranks, _ = _tile((values, count, floor, largest, temperature), first)
            reaching += (ranks >= (floor | _bit(index))).to(tl.int32)
        floor = tl.where(tl.sum(reaching) >= top_k, floor | _bit(index), floor)
    kept = values, count, floor, largest, temperature

    # The smallest go while their sum is within `spare`. Of those that tie at the `edge`, the first tokens go first.
    edge, spare = tl.zeros((), tl.uint32), tl.full((), -1.0, tl.float32)
    if top_p < 1:
        spare = (1 - top_p) * _weight_below(kept, _rank(largest) + 1)
        for index in range(32):
            edge = tl.where(_weight_below(kept, edge | _bit(index)) <= spare, edge | _bit(index), edge)
        spare -= _weight_below(kept, edge)

    best, token, ties = tl.full((), -1.0, tl.float32), tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    for first in range(0, count, _TILE):
        ranks, weights = _tile(kept, first)
        at, is_tie = first + tl.arange(0, _TILE), (ranks == edge).to(tl.int32)
        stays = (ranks > edge) | ((is_tie != 0) & ((ties + tl.cumsum(is_tie, 0)) * weights > spare))
        stays &= (at < count) & (weights >= min_p) & (weights > 0)
        own = tl.load(tokens + at, stays, 0)
        races = tl.where(stays, weights / tl.load(noise + row * V + own, stays, 1.0), -1.0)
        winner = tl.max(tl.where(races == tl.max(races), own, -1))
        token, best = tl.where(tl.max(races) > best, winner, token), tl.maximum(best, tl.max(races))
        ties += tl.sum(is_tie)
    tl.store(chosen + row, tl.where(tl.abs(largest) < float("inf"), token, -1))


@functools.cache
def sampling_programs(gpu: Gpu, groups: int) -> tuple[Program, Program]:
    floats, constants = pointer_to(torch.float32), {"GROUPS": groups, "OVERLAP": gpu.overlaps_launches}
    types: dict[str, str | None] = {"logits": floats, "maxima": floats}
    rest = {"noise": floats, "room": pointer_to(torch.int32), "chosen": pointer_to(torch.int64), "V": "i32"}
    rest |= {"temperature": "fp32", "top_k": "i32", "top_p": "fp32", "min_p": "fp32"}
    return Program(_maxima_kernel, gpu, types | {"V": "i32"}, constants, 4), Program(
        _sample_kernel, gpu, types | rest, constants, 8
    )


def sample(logits: torch.Tensor, noise: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """For each row of contiguous float32 [batch, tokens], the token with the largest probability over its `noise`.

    With exponential noise, that is a draw. A row with a NaN, or with no finite largest logit, gets -1.
    """
    batch, V = logits.shape
    groups = max(triton.next_power_of_2(triton.cdiv(V, _GROUP.value)), _GROUPS_AT_ONCE.value)
    first, second = sampling_programs(describe_gpu(logits.get_device()), groups)
    maxima, chosen = logits.new_empty((batch, groups)), logits.new_empty(batch, dtype=torch.int64)
    room = logits.new_empty((batch, groups + 2 * V), dtype=torch.int32)
    first.launch(batch * groups // _GROUPS_AT_ONCE.value, logits.data_ptr(), maxima.data_ptr(), V)
    addresses = (tensor.data_ptr() for tensor in (logits, maxima, noise, room, chosen))
    second.launch(batch, *addresses, V, *sampling)
    return chosen


@triton.jit
def _best_of_span_kernel(logits: tl.tensor, bests: tl.tensor, V: tl.tensor, OVERLAP: tl.constexpr) -> None:
    """Its rank above the complement of its token, so that the largest number is the first of the best."""
    block, spans = first_row(1, OVERLAP), tl.cdiv(V, _SPAN)
    tokens = (block % spans).to(tl.int32) * _SPAN + tl.arange(0, _SPAN)
    values = tl.load(logits + block // spans * V + tokens, tokens < V, float("-inf"))
    ranks = tl.where(values == values, _rank(values), _bit(0) | (_bit(0) - 1))
    tl.store(bests + block, tl.max((ranks.to(tl.int64) << 31) | (0x7FFFFFFF - tokens)))


@triton.jit
def _most_likely_kernel(bests: tl.tensor, chosen: tl.tensor, spans: tl.tensor, OVERLAP: tl.constexpr) -> None:
    row, places, best = first_row(1, OVERLAP), tl.arange(0, _TILE), tl.zeros((_TILE,), tl.int64)
    for start in range(0, spans, _TILE):
        best = tl.maximum(best, tl.load(bests + row * spans + start + places, start + places < spans, 0))
    tl.store(chosen + row, 0x7FFFFFFF - (tl.max(best) & 0x7FFFFFFF))


@functools.cache
def most_likely_programs(gpu: Gpu, aligned: bool) -> tuple[Program, Program]:
    logits, V = (multiple_of_16(kind, aligned) for kind in (pointer_to(torch.float32), "i32"))
    numbers, constants = pointer_to(torch.int64), {"OVERLAP": gpu.overlaps_launches}
    return (
        Program(_best_of_span_kernel, gpu, {"logits": logits, "bests": numbers, "V": V}, constants, 4),
        Program(_most_likely_kernel, gpu, {"bests": numbers, "chosen": numbers, "spans": "i32"}, constants, 1),
    )


def most_likely(logits: torch.Tensor) -> torch.Tensor:
    """`argmax` of contiguous float32 [batch, tokens]. torch's takes as long as a small model's layer, or two."""
    (batch, V), address = logits.shape, logits.data_ptr()
    spans = -(-V // _SPAN.value)
    bests, chosen = (logits.new_empty(count, dtype=torch.int64) for count in (batch * spans, batch))
    of_spans, of_rows = most_likely_programs(describe_gpu(logits.get_device()), (address | V) % 16 == 0)
    of_spans.launch(batch * spans, address, bests.data_ptr(), V)
    of_rows.launch(batch, bests.data_ptr(), chosen.data_ptr(), spans)
    return chosen
