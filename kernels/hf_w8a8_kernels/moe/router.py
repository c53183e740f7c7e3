"""A router: its logits for a few tokens, and the choice of experts."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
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
from hf_w8a8_kernels.operands import Routing
from hf_w8a8_kernels.tiles import STREAMED_ROWS

_LOWEST = tl.constexpr(-(2**31))
_WIDEST = 16384


@triton.jit
def _logits_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    gate_weight: tl.tensor,
    logits: tl.tensor,
    gates: tl.tensor,
    M: tl.tensor,
    early: tl.tensor,
    EXPERTS: tl.constexpr,
    K: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each block holds one expert's row, or the gate's, before the tokens exist."""
    expert, columns = tl.program_id(0), tl.arange(0, PADDED)
    wait_for_weights(OVERLAP, early)
    row = tl.load(weight + expert * K + columns, (columns < K) & (expert < EXPERTS), 0.0).to(tl.float32)
    if gate_weight is not None:
        row += tl.load(gate_weight + columns, (columns < K) & (expert == EXPERTS), 0.0).to(tl.float32)
    offset = 0.0 if bias is None else tl.load(bias + expert, expert < EXPERTS, 0.0).to(tl.float32)
    first_row(1, OVERLAP)
    for token in range(M):
        total = tl.sum(tl.load(x + token * K + columns, columns < K, 0.0).to(tl.float32) * row) + offset
        tl.store(logits + token * EXPERTS + expert, total, expert < EXPERTS)
        if gate_weight is not None:
            tl.store(gates + token, total, expert == EXPERTS)


@functools.cache
def logits_program(
    gpu: Gpu,
    experts: int,
    K: int,
    dtype: torch.dtype,
    of_weight: torch.dtype,
    of_logits: torch.dtype,
    has_bias: bool,
    has_gate: bool,
) -> Program:
    rows = multiple_of_16(pointer_to(dtype))
    types = {
        "x": rows,
        "weight": multiple_of_16(pointer_to(of_weight)),
        "bias": pointer_to(of_weight) if has_bias else None,
    }
    types |= {"gate_weight": rows if has_gate else None, "logits": pointer_to(of_logits)}
    types |= {"gates": pointer_to(dtype) if has_gate else None, "M": "i32", "early": "i32"}
    constants = {"EXPERTS": experts, "K": K, "PADDED": triton.next_power_of_2(K), "OVERLAP": gpu.overlaps_launches}
    return Program(_logits_kernel, gpu, types, constants, warps=4 if K <= 4096 else 8)


def router_logits(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    gate_weight: torch.Tensor | None,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """cuBLAS serves more tokens. For a few it would be slower, and keep the next kernel from starting early."""
    (M, K), experts = x.shape, len(weight)
    if M > STREAMED_ROWS or K > _WIDEST:
        logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return logits, None if gate_weight is None else F.linear(x, gate_weight)
    logits, gates = x.new_empty((M, experts), dtype=dtype), None if gate_weight is None else x.new_empty((M, 1))
    kinds = x.dtype, weight.dtype, dtype, bias is not None, gates is not None
    program = logits_program(describe_gpu(x.get_device()), experts, K, *kinds)
    addresses = map(address_of, (x, weight, bias, gate_weight, logits, gates))
    program.launch(experts + (gates is not None), *addresses, M, weights_are_steady.get())
    return logits, gates


@triton.jit
def _ranks(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, so that a row of NaN still chooses experts that exist."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(inside, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _LOWEST + 1), _LOWEST)


@triton.jit
def _first_best(ranks: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(ranks == tl.max(ranks), tl.arange(0, ranks.shape[0]), ranks.shape[0]))


@triton.jit
def _in_best_groups(
    merits: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
) -> tl.tensor:
    """For each entry of the groups' rows, whose padding is minus infinity."""
    rows = tl.reshape(merits, (PADDED_GROUPS, merits.shape[0] // PADDED_GROUPS))
    groups, members = tl.arange(0, PADDED_GROUPS), tl.arange(0, rows.shape[1])[None, :]
    best = tl.max(rows, 1)
    if GROUP_BEST == 2:
        first = tl.min(tl.where(rows == best[:, None], members, rows.shape[1]), 1)
        best += tl.max(tl.where(members == first[:, None], float("-inf"), rows), 1)
    left = _ranks(best, groups < GROUPS)
    for _ in tl.static_range(TOP_GROUPS):
        left = tl.where(groups == _first_best(left), _LOWEST, left)
    return tl.reshape(tl.broadcast_to((left == _LOWEST)[:, None], rows.shape), merits.shape)


@triton.jit
def _choose_kernel(
    logits: tl.tensor,
    correction: tl.tensor,
    index: tl.tensor,
    weights: tl.tensor,
    TOP_K: tl.constexpr,
    SCORES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_BEST: tl.constexpr,
    FLOOR: tl.constexpr,
    MEMBERS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    PADDED_MEMBERS: tl.constexpr,
    PADDED_K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, lanes, places = first_row(1, OVERLAP), tl.arange(0, PADDED_GROUPS * PADDED_MEMBERS), tl.arange(0, PADDED_K)
    experts = lanes // PADDED_MEMBERS * MEMBERS + lanes % PADDED_MEMBERS
    inside = (lanes // PADDED_MEMBERS < GROUPS) & (lanes % PADDED_MEMBERS < MEMBERS)
    scores = tl.load(logits + token * (GROUPS * MEMBERS) + experts, inside, float("-inf")).to(tl.float32)
    if SCORES == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    merits = scores if correction is None else scores + tl.load(correction + experts, inside).to(tl.float32)
    if TOP_GROUPS < GROUPS:
        is_open = _in_best_groups(
            tl.where(inside, merits, float("-inf")), GROUPS, TOP_GROUPS, GROUP_BEST, PADDED_GROUPS
        )
        merits = tl.where(is_open, merits, FLOOR)
    left, chosen = _ranks(merits, inside), tl.zeros((PADDED_K,), tl.int32)
    for place in tl.static_range(TOP_K):
        lane = _first_best(left)
        chosen, left = tl.where(places == place, lane, chosen), tl.where(lanes == lane, _LOWEST, left)
    kept = tl.where(places < TOP_K, tl.gather(scores, chosen, 0), 0.0)
    if NORMALIZE:
        kept /= tl.sum(kept) + 1e-20
    tl.store(
        index + token * TOP_K + places, chosen // PADDED_MEMBERS * MEMBERS + chosen % PADDED_MEMBERS, places < TOP_K
    )
    tl.store(weights + token * TOP_K + places, kept * FACTOR, places < TOP_K)


@functools.cache
def choose_program(
    gpu: Gpu, experts: int, routing: Routing, dtype: torch.dtype, correction: torch.dtype | None = None
) -> Program:
    types = {"logits": pointer_to(dtype), "correction": pointer_to(correction) if correction else None}
    types |= {"index": pointer_to(torch.int64), "weights": pointer_to(torch.float32)}
    constants: dict[str, Any] = {name.upper(): value for name, value in routing._asdict().items()}
    constants["MEMBERS"] = experts // routing.groups
    for name, size in (("GROUPS", routing.groups), ("MEMBERS", constants["MEMBERS"]), ("K", routing.top_k)):
        constants[f"PADDED_{name}"] = triton.next_power_of_2(size)
    return Program(_choose_kernel, gpu, types, constants | {"OVERLAP": gpu.overlaps_launches}, warps=1)


def choose_experts(
    logits: torch.Tensor, routing: Routing, correction: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens, experts] to the int64 index and the float32 weights [tokens, top_k]. Of equal experts the first wins."""
    tokens, experts = logits.shape
    index = logits.new_empty((tokens, routing.top_k), dtype=torch.int64)
    weights = logits.new_empty((tokens, routing.top_k), dtype=torch.float32)
    kinds = logits.dtype, None if correction is None else correction.dtype
    program = choose_program(describe_gpu(logits.get_device()), experts, routing, *kinds)
    program.launch(tokens, *map(address_of, (logits, correction, index, weights)))
    return index, weights
