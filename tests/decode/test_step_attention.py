"""Hopper's attention of a fresh token in clusters, against float64, on a GPU or emulated."""

import random

import pytest
import torch

from hf_w8a8.ops import dispatch
from hf_w8a8.ops.blocks import values_of
from hf_w8a8_kernels.operands import CacheRef, Fresh, HeadLayout, MaskRef, Rope
from tests.support import emulator
from tests.support.attention import exact_attention
from tests.support.blocks import random_norm
from tests.support.oracle import relative_error


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.compile), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def kernels(device, monkeypatch):
    if device == "cpu":
        kernels = emulator.install(monkeypatch, 90, 32)
    elif dispatch.backend_for(torch.device("cuda:0")).attend_causally:
        kernels = dispatch.kernels_for(torch.device("cuda:0"))
    else:
        pytest.skip("needs Hopper")
    monkeypatch.delattr("hf_w8a8_kernels.attention.decode._plan")  # so that Triton's kernel cannot stand in
    return kernels


def check(kernels, device, layout, size=128, past=70, batch=2, dtype=torch.bfloat16, **options):
    pairs, norm, window, softcap = map(options.get, ("pairs", "norm", "window", "softcap"))
    qkv = torch.randn(batch, 1, layout.stored * size).to(device, dtype)
    turns = 6 * torch.rand(options.get("angle_rows", batch), 1, options.get("angles", size), device=device)
    rope = pairs and Rope(*(each.to(options.get("of_angles", dtype)) for each in (turns.cos(), turns.sin())), pairs)
    norms = norm and tuple(random_norm(norm, size, dtype, device) for _ in range(2))
    sinks = (2 + torch.randn(layout.heads)).to(device, options["sinks"]) if "sinks" in options else None
    heads = dispatch._torch_backend("").blocks.queries_and_keys(qkv, layout, rope, norms)[:, 0]

    cache = torch.randn(2, batch, layout.kv_heads, past + 3, size).to(device, dtype)
    oldest = max(past + 1 - (window or past + 1), 0)
    cache[..., past:, :] = cache[..., :oldest, :] = torch.nan
    expected = cache.clone()
    expected[0, :, :, past], expected[1, :, :, past] = heads[:, layout.heads :], values_of(qkv, layout)[:, :, 0]
    shown = torch.rand(batch, past + 1, device=device) < options.get("share", 2)
    cache_ref = CacheRef(0, cache[0].data_ptr(), cache[1].data_ptr(), 0, 0, past + 3, past)
    mask = MaskRef(torch.bool, shown.data_ptr(), past + 1) if "share" in options else MaskRef()
    if in_a_graph := options.get("in_a_graph", False):
        table = torch.tensor([*cache_ref[1:], *mask[1:], past], device=device)
        cache_ref, mask = CacheRef(table.data_ptr()), MaskRef()
    queries, fresh = heads[:, None, : layout.heads], Fresh(qkv, layout, rope, norms, is_short=True)
    with kernels.steady_weights(in_a_graph):
        out = kernels.attend(queries, layout.kv_heads, cache_ref, False, mask, 0.15, softcap, window, sinks, 0, fresh)

    tolerance = 2 * torch.finfo(dtype).eps
    assert relative_error(cache[0, :, :, past], expected[0, :, :, past]) < tolerance / 2
    expected[0, :, :, past] = cache[0, :, :, past]
    torch.testing.assert_close(cache, expected, rtol=0, atol=0, equal_nan=True)
    seen = slice(oldest, past + 1)
    result = exact_attention(queries[:, 0], *cache[..., seen, :], shown[:, seen].double().log(), 0.15, softcap, sinks)
    assert relative_error(out, result) < tolerance if result.any() else not out.any()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (HeadLayout(8, 2), {"pairs": "halves", "norm": "rms", "past": 700, "in_a_graph": True, "share": 0.7}),
        (HeadLayout(16, 2), {"size": 64, "pairs": "halves_compact", "angles": 32, "sinks": torch.bfloat16}),
        (HeadLayout(6, 2, interleaved=True), {"pairs": "neighbours_compact", "angles": 40, "softcap": 2.0}),
        (HeadLayout(7, 1, gated=True), {"pairs": "quarters", "norm": "rms_plus_one", "of_angles": torch.float32}),
        (HeadLayout(4, 4), {"size": 64, "pairs": "neighbours", "angle_rows": 1, "window": 21, "sinks": torch.float32}),
        (HeadLayout(2, 2), {"share": 0}),
    ],
    ids=str,
)
def test_every_form(kernels, device, layout, options):
    check(kernels, device, layout, **options)
    if device == "cuda":
        check(kernels, device, layout, dtype=torch.float16, **options)


def test_random_lengths_windows_and_batches(kernels, device):
    draw, (longest, batches) = random.Random(0), (9000, [1, 2, 4, 7, 15]) if device == "cuda" else (600, [1])
    for past in (0, 1, 15, 16, 511, 512, *(draw.randint(2, longest) for _ in range(6))):
        options = {"window": draw.choice([None, draw.randint(1, longest)]), "in_a_graph": draw.random() < 0.5}
        options |= draw.choice([{}, {"share": 0.5}])
        check(kernels, device, HeadLayout(4, 2), 128, past, draw.choice(batches), pairs="halves", **options)
