"""The CPU's fused kernels against float64, for each set of instructions that this processor has."""

import random

import pytest
import torch
import torch.nn.functional as F

from hf_w8a8.ops import cpu, reference
from hf_w8a8.ops.blocks import ACTIVATIONS, NORM_KINDS, TorchBlocks
from hf_w8a8_kernels.operands import Norm, Weights


@pytest.fixture(params=cpu.instruction_sets())
def blocks(request):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield cpu.X86Blocks(request.param)
    torch.set_num_threads(before)


def assert_rounds_its_floats(result, rotate, divisor=None):
    assert all(map(torch.equal, result[:2], reference.quantize_rows(result.floats, rotate, divisor)))


@pytest.mark.parametrize("seed", range(12))
def test_merged_layers_and_a_residual_give_the_definitions_bits(blocks, seed):
    draw = random.Random(seed)
    M, K = draw.choice([1, 2, 3, 8, 9, 17, 65, 300]), draw.choice([1, 6, 64, 333, 1540, 5000])
    codes, scales = torch.randint(-128, 128, (M, K), dtype=torch.int8), torch.rand(M, 1)
    parts = [
        Weights(
            torch.randint(-128, 128, (N, K), dtype=torch.int8), torch.rand(N, 1), draw.choice([None, torch.randn(N)])
        )
        for N in draw.sample([1, 5, 48, 50, 64, 96, 131], draw.randint(1, 3))
    ]
    addend, defined = torch.randn(M, sum(len(part.codes) for part in parts)), TorchBlocks(None, reference.matmul)
    for dtype, factor in ((torch.float32, None), (torch.float32, 0.3), (torch.bfloat16, None)):
        operands = codes, scales, parts, dtype, addend.to(dtype), None, factor
        assert torch.equal(blocks.project(*operands), defined.project(*operands))


@pytest.mark.parametrize("kind", NORM_KINDS)
@pytest.mark.parametrize("width", [5, 384, 1001])
def test_a_norm_follows_float64(blocks, kind, width):
    x = (torch.randn(40, width) + 3) * torch.logspace(-4, 5, 40)[:, None]
    norm, divisor = (
        Norm(kind, torch.randn(width), torch.randn(width) if width > 5 else None, 1e-6),
        torch.rand(width) + 0.5,
    )
    centered = x.double() - x.double().mean(-1, keepdim=True) * (kind == "layer")
    unit = centered * (centered.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    expected = unit * (norm.weight.double() + (kind == "rms_plus_one")) + (0 if norm.bias is None else norm.bias)
    result = blocks.norm_quantize(x, norm, True, True, divisor)
    torch.testing.assert_close(result.floats.double(), expected, rtol=1e-5, atol=1e-5)
    assert_rounds_its_floats(result, True, divisor)
    assert torch.equal(blocks.norm_quantize(x, norm, True, False, divisor).codes, result.codes)
    assert torch.equal(blocks.normalize(x, norm), result.floats)


@pytest.mark.parametrize("function", ACTIVATIONS)
@pytest.mark.parametrize("gated", [False, True])
def test_an_activation_follows_float64(blocks, function, gated):
    sizes = torch.logspace(-6, 8, 3 * 1001)
    x, up = torch.cat([sizes, -sizes]).view(6, -1), torch.randn(6, 1001)
    expected = ACTIVATIONS[function](x.double()) * (up if gated else 1)
    result = blocks.activate_quantize(torch.cat([x, up], 1) if gated else x, function, gated, gated, True)
    torch.testing.assert_close(result.floats.double(), expected, rtol=2e-6, atol=2e-6)
    assert_rounds_its_floats(result, gated)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_own_row_alone(blocks, value):
    x = torch.randn(3, 70)
    x[1, 69] = value
    results = [blocks.activate_quantize(x, name, False, True) for name in ACTIVATIONS]
    results += (blocks.norm_quantize(x, Norm(kind, torch.ones(70), None, 1e-6), True) for kind in NORM_KINDS)
    assert all(result.scales.isnan().flatten().tolist() == [False, True, False] for result in results)
    heads = x.view(1, 3, 7, 10)
    out = blocks.attend(heads, heads, heads, None, None, 1.0, False).view(7, 3, 10)
    assert out.isfinite().all(2).all(0).tolist() == [True, False, True]


@pytest.mark.parametrize("seed", range(24))
def test_attention_follows_float64(blocks, seed):
    draw = random.Random(seed)
    (heads, kv_heads), size = draw.choice([(1, 1), (3, 3), (4, 2)]), draw.choice([1, 10, 32, 72])
    tokens, kind = draw.choice([1, 7, 33, 64, 150]), ["none", "causal", "padding", "window", "random", "bias"][seed % 6]
    length = tokens if kind == "causal" else draw.choice([1, 5, 64, 131])
    queries = 3 * torch.randn(2, tokens, heads, size).transpose(1, 2)
    keys, values = torch.randn(2, length, 2, kv_heads, size).permute(2, 0, 3, 1, 4)
    apart = torch.arange(tokens)[:, None] - torch.arange(length)
    mask = {
        "padding": torch.arange(length) < torch.tensor([length, length // 3]).view(2, 1, 1, 1),
        "window": apart.abs()[None, None] < 9,
        "random": torch.rand(2, heads, tokens, length) < 0.3,
        "bias": torch.rand(2, 1, tokens, length) < 0.9,
    }.get(kind)
    bias = torch.randn(tokens, length, heads).permute(2, 0, 1)[None] if kind == "bias" else None

    keys64, values64 = (each.double().repeat_interleave(heads // kv_heads, 1) for each in (keys, values))
    scores = queries.double() @ keys64.mT * 0.4 + (0 if bias is None else bias)
    seen = apart >= 0 if kind == "causal" else torch.tensor(True) if mask is None else mask
    expected = F.softmax(scores.where(seen, -torch.inf), -1).nan_to_num() @ values64
    actual = blocks.attend(queries, keys, values, mask, bias, 0.4, kind == "causal")
    torch.testing.assert_close(actual.double(), expected.transpose(1, 2).flatten(2), rtol=0, atol=3e-5)
