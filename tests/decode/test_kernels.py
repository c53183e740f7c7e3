"""The cache write and the attention kernel, against float64."""

import random

import pytest
import torch

from hf_w8a8.kv_cache.cache import GrowingCache, Int8Cache, LayerKind, of_kinds
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.kv_cache.table import table_row
from hf_w8a8.ops import dispatch, kv
from hf_w8a8.ops.blocks import values_of
from hf_w8a8_kernels.operands import CacheRef, Fresh, HeadLayout, MaskRef, Rope
from tests.support import oracle
from tests.support.attention import attend_to_cache, exact_attention
from tests.support.backends import each_dtype
from tests.support.blocks import random_norm

each_kind = pytest.mark.parametrize("int8", [False, True], ids=["float", "int8"])


def states(batch, heads, tokens, size, dtype, device):
    """Keys with a fixed outlying channel, and values of very different sizes."""
    keys, values = torch.randn(2, batch, tokens, heads, size).transpose(2, 3)
    keys[..., 3] += 30
    return keys.to(device, dtype), (values * torch.logspace(-1, 1, tokens)[:, None]).to(device, dtype)


def check(device, dtype, int8, batch=2, heads=2, group=3, size=64, tokens=150, window=None, softcap=None, mask=None):
    keys, values = states(batch, heads, tokens, size, dtype, device)
    queries = torch.randn(batch, heads * group, size).to(device, dtype)
    layer = GrowingLayer(int8, window)
    layer.update(keys[:, :, : tokens // 2], values[:, :, : tokens // 2])
    layer.update(keys[:, :, tokens // 2 : -1], values[:, :, tokens // 2 : -1])
    cache_ref = layer.make_room(1)
    layer.update(keys[:, :, -1:], values[:, :, -1:])
    layer._dtypes = torch.float64, torch.float64  # what the codes stand for, with no further rounding
    seen = layer.visible_to(1)
    length = min(tokens, window or tokens)
    assert oracle.relative_error(seen[1], values[:, :, -length:]) < 0.01
    assert (seen[0] - keys[:, :, -length:]).square().mean().sqrt() < 0.02

    bias, passed = torch.zeros(batch, length).double(), None
    if mask is not None:
        shown = torch.rand(batch, length) < 0.7
        shown[0, : 2 * length // 3], shown[:, -1] = False, True
        bias = torch.where(shown, 0 if mask == "bool" else torch.randn(batch, length), torch.finfo(dtype).min).to(dtype)
        passed = (shown if mask == "bool" else bias)[:, None, None].to(device)
    options = {"scaling": 0.9 * size**-0.5, "softcap": softcap}
    out = attend_to_cache(queries, layer, cache_ref, KVShape.of(keys), passed, "eager", options)
    expected = exact_attention(queries, *seen, bias.double(), **options)
    assert oracle.relative_error(out, expected) < max(torch.finfo(dtype).eps, 5e-4 if int8 else 1e-5) * (1 + int8)


@each_dtype
@each_kind
@pytest.mark.parametrize("size", [16, 64, 96, 128, 256])
def test_head_sizes(kernel_device, size, int8, dtype):
    check(kernel_device, dtype, int8, size=size)


@each_dtype
@pytest.mark.parametrize(("size", "window"), [(16, None), (96, 21), (128, None), (256, 50)])
def test_codes_are_read_as_floats_in_one_launch(kernel_device, size, window, dtype, monkeypatch):
    layer = GrowingLayer(True, window)
    layer.update(*states(2, 3, 75, size, dtype, kernel_device))
    with monkeypatch.context() as patch:
        patch.delattr(kv, "decode_keys")
        actual = layer.visible_to(5)
    layer._dtypes = torch.float64, torch.float64  # the definition serves these
    for ours, expected in zip(actual, layer.visible_to(5), strict=True):
        torch.testing.assert_close(ours, expected.to(dtype))


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"tokens": 2},
        {"batch": 1, "heads": 1, "group": 13, "tokens": 700},
        {"window": 40, "tokens": 600, "mask": "bool"},
        {"softcap": 3.0, "mask": "float"},
        {"batch": 3, "heads": 3, "group": 1, "mask": "bool", "tokens": 257},
    ],
    ids=str,
)
def test_options(kernel_device, options, int8):
    check(kernel_device, torch.float16, int8, **options)


@each_kind
def test_random_lengths_and_windows(kernel_device, int8):
    draw = random.Random(0)
    longest, batches = (3000, [1, 5, 140]) if kernel_device == "cuda" else (400, [1, 3])
    for _ in range(6):
        tokens, window = draw.randint(2, longest), draw.choice([None, draw.randint(2, longest)])
        options = {"batch": draw.choice(batches), "mask": draw.choice([None, "bool"])}
        check(kernel_device, torch.float16, int8, tokens=tokens, window=window, **options)


@each_dtype
@pytest.mark.parametrize("size", [48, 128])
def test_both_writing_kernels_give_the_codes_of_the_definition(kernel_device, size, dtype):
    keys, values = states(2, 2, 21, size, dtype, kernel_device)
    alone, fused = GrowingLayer(int8=True), GrowingLayer(int8=True)
    for layer in (alone, fused):
        layer.update(keys[:, :, :2], values[:, :, :2])
    alone.update(keys[:, :, 2:], values[:, :, 2:])
    qkv = torch.cat([keys, keys, values], 1)[:, :, 2:].transpose(1, 2).flatten(2).contiguous()
    cache_ref = fused.claim(KVShape.of(keys), 19)
    dispatch.kernels_for(qkv.device).queries_and_keys(qkv, HeadLayout(2, 2), None, None, cache_ref, True)

    expected = kv.encode_keys(keys, kv.key_affine_of(keys[:, :, :2])), kv.encode_values(values)
    for layer in (alone, fused):
        for index, (codes, scales) in enumerate(expected):
            difference = (layer._buffers[index][:, :, :21].int() - codes).abs()
            assert difference.max() <= 1 and difference.float().mean() < 0.002
            torch.testing.assert_close(layer._buffers[2][:, :, index, :21], scales, rtol=1e-5, atol=0)


@each_kind
@pytest.mark.parametrize("poisoned", [0, 1, 2], ids=["query", "key", "value"])
def test_a_nan_reaches_its_own_sequence_and_no_other(kernel_device, poisoned, int8):
    keys, values = states(2, 1, 300, 64, torch.float16, kernel_device)
    queries = keys[:, :, :1].clone()
    (queries, keys, values)[poisoned][1, 0, 0, 5] = torch.nan
    layer = GrowingLayer(int8)
    layer.update(keys[:, :, :-1], values[:, :, :-1])
    cache_ref = layer.make_room(1)
    layer.update(keys[:, :, -1:], values[:, :, -1:])
    out = attend_to_cache(queries[:, :, 0] / 9, layer, cache_ref, KVShape.of(keys), None, "sdpa", {})
    assert out.isnan().any(-1).flatten().tolist() == [False, True]


@each_dtype
@pytest.mark.parametrize("size", [16, 48, 256])
def test_the_keys_shift_and_divisor_are_those_of_the_definition(kernel_device, size, dtype):
    keys = states(2, 3, 5, size, dtype, kernel_device)[0]
    keys[0, 0, -1, :3] = torch.tensor([float("nan"), float("inf"), 900.0])
    keys[1, 1], keys[1, 2, -1, 1:] = 0, 0
    expected = kv.key_affine_of(keys)
    assert expected[:, :, 1].unique().numel() > 3
    (layer := GrowingLayer(int8=True)).lazy_initialization(keys, keys)
    torch.testing.assert_close(layer._buffers[3], expected)


@pytest.mark.parametrize(
    ("layout", "size", "angles", "pairs", "norm", "past", "window", "softcap"),
    [
        (HeadLayout(8, 2), 128, 128, "halves", "rms", 200, None, None),
        (HeadLayout(6, 2, interleaved=True), 48, 32, "neighbours_compact", None, 64, 9, 2.0),
        (HeadLayout(3, 1, gated=True), 64, 16, "halves_compact", "rms_plus_one", 1, None, None),
        (HeadLayout(2, 2), 16, 0, None, None, 5, 1, None),
    ],
)
@each_kind
def test_a_fresh_token_is_rotated_written_and_attended_to(
    kernel_device, layout, size, angles, pairs, norm, past, window, softcap, int8
):
    dtype, kernels, by_torch = (
        torch.float16,
        dispatch.kernels_for(torch.device(kernel_device)),
        dispatch._torch_backend(""),
    )
    qkv, turns = (
        torch.randn(2, 1, layout.stored * size).to(kernel_device, dtype),
        torch.rand(2, 1, angles).to(kernel_device),
    )
    rope, norms = (
        pairs and Rope(turns.cos(), turns.sin(), pairs),
        norm and (random_norm(norm, size, dtype, kernel_device), random_norm(norm, size, dtype, kernel_device)),
    )
    heads = by_torch.blocks.queries_and_keys(qkv, layout, rope, norms)
    queries, new = heads[:, :, : layout.heads], (heads[:, :, layout.heads :].transpose(1, 2), values_of(qkv, layout))
    (layer := GrowingLayer(int8)).update(*(old := states(2, layout.kv_heads, past, size, dtype, kernel_device)))
    cache_ref, shown = layer.claim(KVShape.of(old[0]), 1), torch.ones(2, past + 1, dtype=torch.bool)
    shown[1, -1 if window != 1 else 0] = False
    mask = shown.to(kernel_device)
    options = MaskRef(torch.bool, mask.data_ptr(), past + 1), 0.02, softcap, window, None, 0
    out = kernels.attend(queries, layout.kv_heads, cache_ref, int8, *options, Fresh(qkv, layout, rope, norms))

    layer._dtypes = torch.float64, torch.float64
    seen = layer.visible_to(0)
    for held, before, added in zip(seen, old, new, strict=True):
        expected = torch.cat([before, added], 2).cpu().double()
        assert (held.cpu() - expected).abs().max() < (0.02 if int8 else 0.002) * expected.abs().max()
        assert oracle.relative_error(held[:, :, -1], added[:, :, 0]) < (0.08 if int8 else 0.002)
    shown[:, : -(window or past + 1)] = False
    assert oracle.relative_error(out, exact_attention(queries[:, 0], *seen, shown.double().log(), 0.02, softcap)) < 3e-3


def check_several(device, dtype, int8, count, past=70, group=3, size=64, window=None, softcap=None, is_masked=False):
    """Through a table, as a graph reads it."""
    keys, values = states(2, 2, past + count, size, dtype, device)
    queries, layer = torch.randn(2, count, 2 * group, size).to(device, dtype), GrowingLayer(int8, window)
    shown = torch.rand(2, past + count) < (0.7 if is_masked else 2)
    shown[:, past:] = True
    mask = shown.to(device)
    layer.update(keys[:, :, :past], values[:, :, :past])
    table = torch.tensor(table_row(layer, mask if is_masked else None, count), device=device)
    layer.update(keys[:, :, past:], values[:, :, past:])
    options = 0.9 * size**-0.5, softcap
    out = dispatch.kernels_for(queries.device).attend(
        queries, 2, CacheRef(table.data_ptr()), int8, MaskRef(), *options, window
    )

    layer._dtypes = torch.float64, torch.float64
    seen = layer.visible_to(count)
    places = torch.arange(past + count)[-seen[0].shape[2] :]
    for token in range(count):
        is_visible = shown[:, places] & (places <= past + token) & (places > past + token - (window or 10**6))
        expected = exact_attention(queries[:, token], *seen, is_visible.double().log(), *options)
        tolerance = max(torch.finfo(dtype).eps, 5e-4 if int8 else 1e-5) * (1.5 + int8)
        assert oracle.relative_error(out[:, token, None], expected) < tolerance


@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"count": 2, "group": 16},
        {"count": 5, "past": 300, "is_masked": True},
        {"count": 23, "window": 9, "past": 200, "size": 48},
        {"count": 11, "softcap": 3.0, "past": 1, "group": 7},
    ],
    ids=str,
)
def test_several_tokens(kernel_device, options, int8):
    check_several(kernel_device, torch.float16, int8, **options)


@pytest.mark.gpu
@each_dtype
@each_kind
@pytest.mark.parametrize(("size", "count"), [(128, 6), (128, 300), (256, 40)])
def test_several_tokens_at_full_size(size, count, int8, dtype):
    check_several("cuda", dtype, int8, count, past=2000, group=4, size=size, is_masked=count == 40)


@each_kind
@pytest.mark.parametrize("window", [None, 3])
def test_beams_are_reordered_in_place_as_a_copy_would_be(kernel_device, int8, window):
    cache = of_kinds([LayerKind(window=window)], Int8Cache if int8 else GrowingCache)
    (layer,), copied, draw = cache.layers, GrowingLayer(int8, window), random.Random(0)
    for step, count in enumerate((126, 1, 1, 1, 2, 1)):
        for each in (layer, copied):
            torch.manual_seed(step)
            each.update(*states(3, 1, count, 16, torch.float16, kernel_device))
            if step == 4:
                each.crop(-1)
        sources, address = (
            torch.tensor(draw.choices(range(3), k=3) if step else [1, 2, 0]),
            layer._buffers[0].data_ptr(),
        )
        cache.reorder_cache(sources)
        copied.reorder_cache(sources)
        assert layer._buffers[0].data_ptr() == address
        assert all(map(torch.equal, layer.visible_to(0), copied.visible_to(0)))


def test_reordering_leaves_alone_what_a_caller_holds(kernel_device):
    cache = of_kinds([LayerKind()])
    cache.update(*states(2, 1, 5, 16, torch.float16, kernel_device), 0)
    before = (held := cache.layers[0].keys).clone()
    cache.reorder_cache(torch.tensor([1, 0]))
    assert torch.equal(held, before) and torch.equal(cache.layers[0].keys, before.flip(0))
