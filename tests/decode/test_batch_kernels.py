"""Attention to packed sequences and to a paged cache, against float64."""

import pytest
import torch

from hf_w8a8.ops import dispatch
from tests.support import oracle
from tests.support.backends import each_dtype
from tests.support.interpreter import INTERPRETED


@pytest.fixture
def kernels(kernel_device):
    return dispatch.kernel_backend("").kernels


def exact(queries, keys, values, scaling, softcap, window=None):
    """One sequence, whose queries are its last tokens."""
    keys, values = (
        each.cpu().double().repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values)
    )
    scores = torch.einsum("qhd,khd->hqk", queries.cpu().double(), keys) * scaling
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    scores = scores.masked_fill((distance < 0) | (distance >= (window or len(keys))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)


def bounds_of(lengths, device):
    return torch.tensor([0, *lengths]).cumsum(0).to(device, torch.int32)


def assert_close(actual, expected):
    assert oracle.relative_error(actual, expected) < max(2 * torch.finfo(actual.dtype).eps, 1e-5)


@each_dtype
@pytest.mark.parametrize(
    ("group", "size", "softcap", "window"),
    [
        (4, 128, None, None),
        (3 if INTERPRETED else 7, 48, None, None),
        (1, 16, 1.5, 20),
        (2 if INTERPRETED else 16, 256, None, 70),
    ],
)
@pytest.mark.parametrize(
    "new", [(1, 5, 1, 18 if INTERPRETED else 170, 0, 0), (1, 1, 1, 1, 0, 0)], ids=["prompts", "steps"]
)
def test_packed_sequences(kernels, kernel_device, new, group, size, softcap, window, dtype):
    lengths = [count + past for count, past in zip(new, (130, 0, 0, 58, 0, 0), strict=True)]
    queries = torch.randn(sum(new) + 2, 2 * group + 1, size).to(kernel_device, dtype)[:, 1:]
    keys, values = torch.randn(2, 2, sum(lengths) + 5, size).to(kernel_device, dtype).transpose(1, 2)
    keys[-5:] = values[-5:] = torch.nan
    bounds = bounds_of(new, kernel_device), bounds_of(lengths, kernel_device)
    actual = kernels.attend_packed(queries, keys, values, bounds, size**-0.5, softcap, window)
    assert not actual[-2:].any()
    parts = actual[:-2].split(new), queries[:-2].split(new), keys[:-5].split(lengths), values[:-5].split(lengths)
    for result, *operands in list(zip(*parts, strict=True))[:4]:
        assert_close(result, exact(*operands, size**-0.5, softcap, window))


@pytest.mark.parametrize(("new", "lengths"), [(9, 0), (9, 4), (9, 10**9), (10**9, 10**9), (-5, -7)])
def test_wrong_bounds_do_not_lead_outside_the_tensors(kernels, kernel_device, new, lengths):
    padded = torch.full((3, 409, 2, 16), torch.nan, device=kernel_device)
    operands = padded[:, 200:209].normal_()
    bounds = bounds_of([new], kernel_device), bounds_of([lengths], kernel_device)
    assert kernels.attend_packed(*operands, bounds, 0.25, None, None).isfinite().all()


@each_dtype
@pytest.mark.parametrize(
    ("group", "size", "page", "softcap"), [(4, 128, 64, None), (7, 48, 12, 1.5), (16, 256, 256, None)]
)
@pytest.mark.parametrize(
    "lengths", [(300,), (1,), (129, 0), (65, 1, 64, 0, 13) * 8], ids=lambda lengths: f"{lengths[0]}"
)
def test_a_step_over_pages(kernels, kernel_device, lengths, group, size, page, softcap, dtype):
    lengths = lengths * 4 if len(lengths) > 5 and kernel_device == "cuda" else lengths[:5]  # too many to be split
    width = -(-max(lengths) // page)
    table = torch.randperm(len(lengths) * width).view(-1, width)
    pages = torch.full((2, table.numel() * page, 2, size), torch.nan, dtype=dtype)
    expected, new = pages.clone(), torch.randn(len(lengths), 2 * group + 4, size).to(dtype)
    slots = [(row[:, None] * page + torch.arange(page)).flatten()[:n] for row, n in zip(table, lengths, strict=True)]
    for row, own, token in zip(table, slots, new, strict=True):
        row[-(-len(own) // page) :] = -1
        expected[:, own[:-1]] = pages[:, own[:-1]] = torch.randn_like(pages[:, own[:-1]])
        expected[:, own[-1:]] = token[-4:].view(2, 1, 2, size)

    pages, operands = pages.to(kernel_device), new.to(kernel_device).split([2 * group, 2, 2], 1)
    located = (
        tuple(pages.unflatten(1, (-1, page))),
        table.to(kernel_device, torch.int32),
        bounds_of(lengths, kernel_device),
    )
    actual = kernels.attend_paged(*operands, *located, size**-0.5, softcap)
    torch.testing.assert_close(pages.cpu(), expected, rtol=0, atol=0, equal_nan=True)
    for result, query, own in zip(actual, operands[0], slots, strict=True):
        if len(own):
            assert_close(result[None], exact(query[None], *expected[:, own], size**-0.5, softcap))
        else:
            assert not result.any()
