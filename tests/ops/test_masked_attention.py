"""Flash attention on a batch, under a mask or causal, against float64."""

import pytest
import torch

from hf_w8a8.ops import dispatch
from tests.support.interpreter import INTERPRETED
from tests.support.oracle import relative_error

LENGTH = 150 if INTERPRETED else 1100


@pytest.fixture
def attend(kernel_device):
    return dispatch.kernel_backend("").kernels.attend_densely


def operands(tokens, length, group, size, device):
    queries = torch.randn(2, tokens, group, size).transpose(1, 2)
    return [each.to(device, torch.float16) for each in (queries, *torch.randn(2, 2, 1, length, size))]


def exact(queries, keys, values, mask):
    queries, keys, values = (each.cpu().double() for each in (queries, keys, values))
    weights = (queries @ keys.mT * 0.2).masked_fill(~mask, -torch.inf).softmax(-1).nan_to_num()
    return (weights @ values).transpose(1, 2).flatten(2)


def masks(tokens, length):
    keys, ends = torch.arange(length), torch.tensor([length, length // 2 - 3]).view(2, 1, 1, 1)
    distance = torch.arange(length - tokens, length)[:, None] - keys
    return {
        "padded": keys < ends,
        "window": (keys < ends) & (distance.abs() < 9),
        "causal, padded on the left": (keys >= length - ends) & (distance >= 0),
        "random": torch.rand(1, 1, tokens, length) < 0.5,
        "empty": keys < 0 * ends,
    }


@pytest.mark.parametrize(
    ("kind", "tokens", "length", "group", "size"),
    [
        ("padded", LENGTH, LENGTH, 1, 32),
        ("padded", 32, 32, 1, 64),
        ("window", 144, 144, 1, 64),
        ("causal, padded on the left", LENGTH - 70, LENGTH, 3, 128),
        ("causal, padded on the left", 1, LENGTH, 2, 16),
        ("random", 70, 530, 1, 72),
        ("empty", 5, 70, 1, 16),
    ],
)
def test_a_query_attends_to_the_keys_that_the_mask_shows(attend, kernel_device, kind, tokens, length, group, size):
    given, mask = operands(tokens, length, group, size, kernel_device), masks(tokens, length)[kind]
    out = attend(*given, mask.to(kernel_device).expand(2, 1, tokens, length), 0.2)
    torch.testing.assert_close(out.cpu().double(), exact(*given, mask), atol=3e-3, rtol=2e-3)


@pytest.mark.parametrize("window", [None, 40])
def test_causal_queries_are_the_last_tokens(attend, kernel_device, window):
    given = operands(LENGTH - 75, LENGTH, 2, 48, kernel_device)
    distance = torch.arange(75, LENGTH)[:, None] - torch.arange(LENGTH)
    expected = exact(*given, (distance >= 0) & (distance < (window or LENGTH)))
    assert relative_error(attend(*given, None, 0.2, True, None, window), expected) < 1e-3
