"""Latent attention, sinks and heads of 512 in the kernels, against float64."""

from types import SimpleNamespace

import pytest
import torch

from hf_w8a8.attention.interface import attend
from hf_w8a8.attention.problem import Absorbed, Cached, Causal, Problem
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.ops import dispatch, reference
from hf_w8a8_kernels.operands import Expansion, Growth, Rope
from tests.support import oracle
from tests.support.backends import each_dtype
from tests.support.blocks import assert_close, exact_norm, random_norm

EAGER = SimpleNamespace(config=SimpleNamespace(_attn_implementation="eager"))


def exact_attention(queries, keys, values, sinks=None, window=None):
    queries, keys, values = (each.cpu().double() for each in (queries, keys, values))
    keys, values = (each.repeat_interleave(queries.shape[1] // each.shape[1], 1) for each in (keys, values))
    (batch, heads, count, size), length = queries.shape, keys.shape[2]
    back = torch.arange(length - count, length)[:, None] - torch.arange(length)
    scores = (queries @ keys.mT / size**0.5).masked_fill((back < 0) | (back >= (window or length)), -torch.inf)
    sinks = torch.full((heads,), -torch.inf) if sinks is None else sinks.cpu()
    scores = torch.cat([scores, sinks.double()[:, None, None].expand(batch, -1, count, 1)], -1)
    return (scores.softmax(-1)[..., :-1] @ values).transpose(1, 2).flatten(2)


def holding(keys, values, count, int8=False, window=None):
    """A layer, and where its last `count` tokens are."""
    layer = GrowingLayer(int8, window)
    layer.update(keys[:, :, :-count], values[:, :, :-count])
    cache_ref = layer.make_room(count)
    layer.update(keys[:, :, -count:], values[:, :, -count:])
    return layer, cache_ref


def assert_near(actual, expected):
    assert oracle.relative_error(actual, expected) < max(3 * torch.finfo(actual.dtype).eps, 2e-4)


@pytest.mark.parametrize("int8", [False, True], ids=["float", "int8"])
@pytest.mark.parametrize(("size", "count", "window"), [(64, 1, None), (64, 5, 9), (512, 1, None), (512, 3, None)])
def test_sinks_take_their_share_of_the_cache(kernel_device, size, count, window, int8):
    queries, sinks = (
        torch.randn(2, 4, count, size).to(kernel_device, torch.float16),
        torch.tensor([-9.0, 0, 3, 9]).to(kernel_device),
    )
    keys, values = torch.randn(2, 2, 2, 70, size).to(kernel_device, torch.float16)
    layer, cache_ref = holding(keys, values, count, int8, window)
    out = attend(Problem(EAGER, queries, Cached(layer, cache_ref, KVShape.of(keys)), None, {"s_aux": sinks}))
    assert_near(out, exact_attention(queries, *layer.visible_to(count), sinks, window))


@pytest.mark.parametrize(("size", "value_size", "window"), [(64, 64, 9), (512, 512, None), (48, 32, None)])
def test_sinks_take_their_share_of_a_prompt(kernel_device, size, value_size, window):
    queries, keys, values = (
        torch.randn(1, heads, 70, width).to(kernel_device, torch.float16)
        for heads, width in ((4, size), (2, size), (2, value_size))
    )
    sinks, layer = (
        torch.tensor([-9.0, 0, 3, 9]).to(kernel_device, torch.float16),
        SimpleNamespace(sliding_window=window, packing=None),
    )
    out = attend(Problem(EAGER, queries, Causal(keys, values, layer), None, {"s_aux": sinks}))
    assert_near(out, exact_attention(queries, keys, values, sinks, window))


def check_absorbed(device, dtype, heads, rank, rope_dim, key_size, size, count, rotate, length):
    divisor = torch.rand(rank) + 0.5 if rotate else None
    codes, scales = reference.quantize_weight(torch.randn(heads * (key_size + size), rank) / rank**0.5, rotate, divisor)
    weight = reference.dequantize_weight(codes, scales, rank, rotate, torch.float64, divisor)
    latents, rotated = (torch.randn(2, 1, length, width).to(dtype) for width in (rank, rope_dim))
    keys, values = (
        (latents[:, 0].double() @ weight.T).unflatten(-1, (heads, -1)).transpose(1, 2).split([key_size, size], -1)
    )
    keys, queries = (
        torch.cat([keys, rotated.expand(-1, heads, -1, -1)], -1),
        torch.randn(2, count, heads, key_size + rope_dim).to(device, dtype).transpose(1, 2),
    )
    expansion = Expansion(
        codes.to(device), scales.to(device), rotate, divisor.to(device) if rotate else None, rank, key_size
    )
    context = Absorbed(*holding(latents.to(device), rotated.to(device), count), expansion)
    assert_near(attend(Problem(EAGER, queries, context, None, {})), exact_attention(queries, keys, values))


@each_dtype
@pytest.mark.parametrize(
    ("heads", "rank", "count", "rotate"), [(2, 80, 1, True), (18, 32, 1, False), (3, 48, 11, True), (9, 272, 3, True)]
)
def test_absorbed_queries_give_what_the_expanded_cache_would(kernel_device, heads, rank, count, rotate, dtype):
    check_absorbed(kernel_device, dtype, heads, rank, 16, 24, 40, count, rotate, 40)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "key_size", "size", "count"), [(20, 192, 256, 1), (128, 128, 128, 1), (20, 192, 256, 33)]
)
def test_absorbed_queries_at_full_size(heads, key_size, size, count):
    check_absorbed("cuda", torch.bfloat16, heads, 512, 64, key_size, size, count, True, 700)


@each_dtype
@pytest.mark.parametrize("pairs", ["halves", "neighbours_compact"])
def test_latents_are_normed_and_written_beside_their_rotated_keys(kernel_device, pairs, dtype):
    both, angles = torch.randn(2, 5, 3 * 40 + 48 + 16).to(kernel_device, dtype), 7 * torch.rand(1, 5, 8)
    cos, sin = (each.to(dtype) for each in (angles.cos(), angles.sin()))
    rope, norm = (
        Rope(*(each.repeat(1, 1, 2).to(kernel_device) for each in (cos, sin)), pairs),
        random_norm("rms", 48, dtype, kernel_device),
    )
    positions, layer = torch.arange(10).view(2, 5), GrowingLayer()
    cache_ref = layer.claim(KVShape(2, 1, 48, dtype, both.device, 16), 5)
    given = *both.split([120, 64], -1), 3, norm, rope, Growth(positions.to(kernel_device), 0.5, 3), cache_ref
    queries, latents, rotated = dispatch.kernels_for(both.device).latent_heads(*given)

    def turned(x):
        pair = torch.complex(*(x.chunk(2, -1) if pairs == "halves" else (x[..., ::2], x[..., 1::2])))
        pair = pair * torch.complex(cos.double(), sin.double())[:, :, None]
        return torch.cat([pair.real, pair.imag], -1)

    exact, factors = both.cpu().double(), 1 + 0.5 * (1 + positions // 3).double().log()
    plain, rotating = exact[..., :120].unflatten(-1, (3, 40)).split([24, 16], -1)
    assert_close(queries, torch.cat([plain, turned(rotating)], -1) * factors[..., None, None])
    assert_close(latents[:, 0], exact_norm(exact[..., 120:168], norm))
    assert_close(rotated.transpose(1, 2), turned(exact[:, :, None, 168:]))
    assert torch.equal(layer.keys, latents) and torch.equal(layer.values, rotated)
