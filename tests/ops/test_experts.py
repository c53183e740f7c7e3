"""The operations of a mixture of experts, on every backend, against float64."""

import numpy as np
import pytest
import torch

from hf_w8a8.ops import dispatch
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
        part.cpu() for part in ops_on(kernel_device).choose_experts(logits.to(kernel_device), top_k, normalize)
    )
    shares, expected = logits.double().softmax(1).topk(top_k)
    assert index[2:].tolist() == expected[2:].tolist()
    assert index[1].tolist() == list(range(top_k))
    assert set(index[0].tolist()) <= set(range(experts)) and weights[0].isnan().all()
    torch.testing.assert_close(weights[1:], (shares / shares.sum(1, keepdim=True) if normalize else shares)[1:].float())
