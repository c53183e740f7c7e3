"""The operations of a mixture of experts, on every backend, against float64."""

import math

import numpy as np
import pytest
import torch

from hf_w8a8.ops import dispatch
from hf_w8a8_kernels.operands import Routing
from tests.support import oracle
from tests.support.backends import each_dtype
from tests.support.blocks import assert_close, random_part
from tests.support.interpreter import INTERPRETED


def ops_on(device):
    return (
        dispatch.kernel_backend("interpreted")
        if INTERPRETED
        else dispatch.backend_for(torch.empty(0).to(device).device)
    ).experts


def random_index(tokens, top_k, experts, spread):
    if spread == "even":
        return torch.rand(tokens, experts).topk(top_k).indices
    if spread == "crowded":
        return torch.full((tokens, top_k), experts - 1)
    return torch.randint(-1, experts + 1, (tokens, top_k))  # some belong to no expert


def check_projection(device, tokens, top_k, experts, N, K, spread, dtype):
    ops, index = ops_on(device), random_index(tokens, top_k, experts, spread)
    stack = [part.unflatten(0, (experts, N)) for part in random_part(experts * N, K, True, dtype, device)]
    stack[2] = None if spread == "even" else stack[2]
    groups = ops.group_pairs(index.to(device), experts)
    for leading in ((tokens,), (tokens, top_k)):
        codes, scales = (
            part.unflatten(0, leading) for part in random_part(np.prod(leading), K, False, None, device)[:2]
        )
        actual = ops.project_pairs(codes.clamp_(min=-127), scales, groups, tuple(stack), dtype).cpu()
        codes, scales = (part.cpu().view(tokens, -1, part.shape[-1]).expand(-1, top_k, -1) for part in (codes, scales))
        for expert in index.unique().tolist():
            if 0 <= expert < experts:
                own, part = index == expert, [None if each is None else each[expert] for each in stack]
                assert_close(actual[own], torch.tensor(oracle.product(codes[own], scales[own], *part)))


@pytest.mark.parametrize("spread", ["even", "crowded", "partly elsewhere"])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts", "N", "K"),
    [(1, 3, 5, 40, 320), (2, 2, 9, 64, 256), (11, 3, 5, 70, 100), (50, 2, 3, 130, 192), (150, 2, 2, 33, 33)],
)
def test_each_pair_meets_its_own_expert(any_device, tokens, top_k, experts, N, K, spread):
    check_projection(any_device, tokens, top_k, experts, N, K, spread, torch.float16)


@pytest.mark.gpu
@pytest.mark.parametrize("spread", ["even", "crowded", "partly elsewhere"])
@pytest.mark.parametrize("tokens", [1, 7, 100, 700, 2100])
def test_many_experts_and_pairs(tokens, spread):
    check_projection("cuda", tokens, 8, 128, 256, 384, spread, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("adds", [False, True])
def test_the_weighted_sum_leaves_out_pairs_without_an_expert(any_device, adds, dtype):
    index, weights = random_index(5, 3, 2, "partly elsewhere"), torch.rand(5, 3)
    outputs, addend = torch.randn(5, 3, 600).to(dtype), torch.randn(5, 600).to(dtype)
    has_expert = (index >= 0) & (index < 2)
    exact = (outputs.double() * (weights * has_expert)[..., None]).sum(1) + adds * addend.double()
    outputs[~has_expert] = torch.nan
    placed = (tensor.to(any_device) for tensor in (outputs, index, weights))
    actual = ops_on(any_device).weighted_sum(*placed, 2, addend.to(any_device) if adds else None)
    assert oracle.relative_error(actual, exact) < torch.finfo(dtype).eps


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (5, 3), (2, 2)])
def test_the_router_takes_the_largest_shares(kernel_device, experts, top_k, normalize):
    logits = 3 * torch.randn(6, experts)
    logits[0], logits[1] = torch.nan, 0
    index, weights = (
        part.cpu()
        for part in ops_on(kernel_device).choose_experts(logits.to(kernel_device), Routing(top_k, normalize=normalize))
    )
    shares, expected = logits.double().softmax(1).topk(top_k)
    assert index[2:].tolist() == expected[2:].tolist()
    assert index[1].tolist() == list(range(top_k))
    assert set(index[0].tolist()) <= set(range(experts)) and weights[0].isnan().all()
    torch.testing.assert_close(weights[1:], (shares / shares.sum(1, keepdim=True) if normalize else shares)[1:].float())


@pytest.mark.parametrize(
    ("experts", "routing"),
    [
        (64, Routing(4, "sigmoid", True, 1.8)),
        (256, Routing(8, "sigmoid", True, 2.5, 8, 4)),
        (15, Routing(4, "sigmoid", False, 1.0, 3, 2, 2, 0.0)),
        (160, Routing(6, "softmax", False, 16.0, 8, 3, 1)),
    ],
)
def test_a_correction_and_the_groups_decide_the_choice_but_not_the_weights(any_device, experts, routing):
    logits, correction = torch.randn(5, experts), 0.1 * torch.randn(experts)
    index, weights = ops_on(any_device).choose_experts(logits.to(any_device), routing, correction.to(any_device))
    scores, members = (
        logits.double().sigmoid() if routing.scores == "sigmoid" else logits.double().softmax(1),
        experts // routing.groups,
    )
    for row, chosen, weight in zip(scores, index.tolist(), weights.cpu(), strict=True):
        merits = (row + correction).tolist()
        of_groups = [
            sum(sorted(merits[start : start + members])[-routing.group_best :]) for start in range(0, experts, members)
        ]
        least = sorted(of_groups)[-routing.top_groups]
        merits = [
            merit if of_groups[expert // members] >= least else routing.floor for expert, merit in enumerate(merits)
        ]
        assert chosen == sorted(range(experts), key=merits.__getitem__, reverse=True)[: routing.top_k]
        assert_close(weight, row[chosen] * routing.factor / (math.fsum(row[chosen]) if routing.normalize else 1), 8)


@each_dtype
@pytest.mark.parametrize(("tokens", "in_float32"), [(1, False), (3, True), (20, True)])
def test_the_logits_of_a_router_and_of_a_shared_experts_gate(any_device, tokens, in_float32, dtype):
    x, gate, of_logits = (
        torch.randn(tokens, 200).to(dtype),
        torch.randn(1, 200).to(dtype),
        torch.float32 if in_float32 else dtype,
    )
    weight, bias = torch.randn(9, 200).to(of_logits), torch.randn(9).to(of_logits)
    logits, gates = ops_on(any_device).router_logits(
        *(each.to(any_device) for each in (x, weight, bias, gate)), of_logits
    )
    assert (logits.dtype, gates.dtype) == (of_logits, dtype)
    assert_close(logits, x.double() @ weight.double().T + bias.double())
    assert oracle.relative_error(gates, x.double() @ gate.double().T) < max(torch.finfo(dtype).eps, 1e-5)


@pytest.mark.parametrize("is_gated", [False, True])
def test_the_weighted_sum_adds_a_shared_expert(any_device, is_gated):
    index, weights, outputs = random_index(4, 2, 3, "even"), torch.rand(4, 2), torch.randn(4, 2, 600)
    (addend, shared), gate = torch.randn(2, 4, 600), torch.randn(4, 1)
    placed = [each.to(any_device) for each in (outputs, index, weights, addend, shared, gate)]
    actual = ops_on(any_device).weighted_sum(*placed[:3], 3, *placed[3:5], placed[5] if is_gated else None)
    assert_close(
        actual, (outputs.double() * weights[..., None]).sum(1) + addend + shared * (gate.sigmoid() if is_gated else 1)
    )
