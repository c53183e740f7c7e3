"""Hopper's causal attention against float64, and where fused layers use it."""

import pytest
import torch
import torch.nn.functional as F

from hf_w8a8.attention import kernels
from hf_w8a8.ops.dispatch import backend_for
from tests.support import decoders, models
from tests.support.oracle import relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture
def attend():
    if (kernel := backend_for(torch.device("cuda:0")).attend_causally) is None:
        pytest.skip("needs a Hopper GPU")
    return kernel


def heads_of(batch, tokens, heads, kv_heads, size, dtype):
    """Views of one merged projection."""
    merged = torch.randn(batch, tokens, heads + 2 * kv_heads, size, device="cuda", dtype=dtype)
    return merged.transpose(1, 2).split([heads, kv_heads, kv_heads], 1)


def exact(queries, keys, values, scaling):
    operands = (tensor.double() for tensor in (queries, keys, values))
    out = F.scaled_dot_product_attention(*operands, is_causal=True, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2).flatten(2)


@pytest.mark.parametrize(
    ("size", "dtype"), [(64, torch.bfloat16), (128, torch.bfloat16), (128, torch.float16)], ids=str
)
@pytest.mark.parametrize(
    "shape", [(1, 1, 1, 1), (3, 17, 6, 2), (1, 128, 2, 2), (2, 257, 7, 1), (5, 1001, 14, 2)], ids=str
)
@pytest.mark.parametrize("scaling", [0.1, 3.0])  # with the larger one, a row's largest score keeps changing
def test_every_row_is_right(attend, shape, size, dtype, scaling):
    operands = heads_of(*shape, size, dtype)
    expected = exact(*operands, scaling)
    out = attend(*operands, scaling)
    assert ((out - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 1.5 * torch.finfo(dtype).eps
    assert torch.equal(attend(*operands, scaling, last_only=True)[:, -1], out[:, -1])


def test_a_sequence_does_not_see_its_neighbour(attend):
    operands = heads_of(2, 70, 4, 2, 64, torch.bfloat16)
    expected = attend(*operands, 0.1)[0]
    for tensor in operands:
        tensor[1] = torch.nan
    assert torch.equal(attend(*operands, 0.1)[0], expected)


@pytest.mark.parametrize(("options", "is_served"), [({}, True), ({"is_causal": False}, False)], ids=str)
def test_a_fused_layer_uses_it_for_causal_prompts_alone(attend, monkeypatch, options, is_served):
    calls, backend = [], backend_for(torch.device("cuda:0"))
    spied = backend._replace(attend_causally=lambda *arguments: calls.append(1) or attend(*arguments))
    monkeypatch.setattr(kernels, "backend_for", lambda device: spied)
    ours, plain = decoders.pair(model=decoders.build(head_dim=64), device="cuda", dtype=torch.float16)
    tokens = models.ids(2, 150).cuda()
    with torch.no_grad():
        assert relative_error(ours(tokens, **options).logits, plain(tokens, **options).logits) < 0.03
    assert bool(calls) == is_served and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(("past", "count"), [(128, 1), (256, 300), (1024, 128)])
def test_a_chunk_after_earlier_tokens(attend, past, count):
    queries, keys, values = torch.randn(3, 2, 2, past + count + 9, 128, device="cuda").bfloat16()[
        ..., : past + count, :
    ]
    exact = torch.nn.functional.scaled_dot_product_attention(
        queries.double(), keys.double(), values.double(), is_causal=True
    )
    out = attend(queries[:, :, past:], keys, values, 128**-0.5)
    torch.testing.assert_close(out.double(), exact[:, :, past:].transpose(1, 2).flatten(2), atol=0.004, rtol=0.01)
