"""The operations that only the encoder block uses, against float64."""

import itertools

import pytest
import torch

from hf_w8a8.ops import dispatch, reference
from tests.support.backends import each_dtype
from tests.support.blocks import assert_close, exact_norm, random_norm, random_part


@each_dtype
@pytest.mark.parametrize(("M", "N", "has_bias"), [(3, 100, True), (200, 384, False), (2500, 3200, True)])
def test_layer_scale_and_residual(ops, any_device, M, N, has_bias, dtype):
    if any_device == "cpu":
        M, N = min(M, 70), min(N, 130)
    codes, scales, _ = random_part(M, 320, False, dtype, any_device)
    part = random_part(N, 320, has_bias, dtype, any_device)
    factor, residual = torch.randn(N).to(any_device, dtype), torch.randn(M, N).to(any_device, dtype)
    expected = reference.matmul(codes.clamp_(min=-127), scales, *part, torch.float64) * factor + residual
    assert_close(ops.project(codes, scales, [part], dtype, addend=residual, factor=factor), expected.cpu())
    expected = reference.matmul(codes, scales, *part, torch.float64) * 0.22 + residual
    assert_close(ops.project(codes, scales, [part], dtype, addend=residual, factor=0.22), expected.cpu())


@each_dtype
@pytest.mark.parametrize("widths", [(96, 96), (100, 20), (3200, 3200), (8200, 8200), (4096, 1024)], ids=str)
def test_queries_and_keys_are_normed_across_all_heads(ops, any_device, widths, dtype):
    qkv = torch.randn(2, 3, widths[0] + 2 * widths[1]).to(any_device, dtype)
    norms = tuple(random_norm("rms", width, dtype, any_device) for width in widths)
    queries, keys, values = qkv.clone().split([*widths, widths[1]], -1)
    ops.norm_in_place(qkv, norms)
    assert_close(qkv[..., : sum(widths)], torch.cat([exact_norm(queries, norms[0]), exact_norm(keys, norms[1])], -1))
    assert torch.equal(qkv[..., sum(widths) :], values)


@each_dtype
@pytest.mark.parametrize(("heads", "size"), [(16, 80), (3, 12), (5, 64)])
def test_the_two_axis_rope_is_a_complex_product(ops, any_device, heads, size, dtype):
    qkv = torch.randn(7, 3 * heads * size).to(any_device, dtype)
    angles = (torch.rand(7, size // 2) * 7).repeat(1, 2)
    before = qkv.cpu().double().view(7, 3, heads, size)
    ops.apply_rope_(qkv, angles.cos().to(any_device), angles.sin().to(any_device))
    turns = torch.polar(torch.tensor(1.0).double(), angles.double())[:, None, None, : size // 2]
    pairs = torch.complex(*before[:, :2].chunk(2, -1)) * turns
    assert_close(qkv.view(before.shape), torch.cat([torch.cat([pairs.real, pairs.imag], -1), before[:, 2:]], 1))


@pytest.fixture
def attend(kernel_device):
    return dispatch.kernel_backend("kernels").kernels.attend_in_segments


def exact_attention(qkv, heads, scale, lengths):
    results = []
    for segment in qkv.double().split(lengths):
        queries, keys, values = segment.view(len(segment), 3, heads, qkv.shape[1] // 3 // heads).permute(1, 2, 0, 3)
        results.append(((queries @ keys.mT * scale).softmax(-1) @ values).transpose(0, 1).flatten(1))
    return torch.cat(results).cpu()


def bounds_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@each_dtype
@pytest.mark.parametrize(
    ("size", "lengths"),
    [(80, [64, 64, 16, 4, 0, 48, 1]), (80, [290, 5, 129]), (72, [65]), (12, [3, 70]), (128, [33, 64]), (64, [7] * 9)],
)
def test_each_token_attends_to_its_own_segment(attend, kernel_device, size, lengths, dtype):
    qkv = (torch.randn(sum(lengths), 6 * size) * 1.5).to(kernel_device, dtype)
    out = attend(qkv, 2, size**-0.5, bounds_of(lengths, kernel_device))
    assert_close(out, exact_attention(qkv, 2, size**-0.5, lengths), roundings=3 if dtype.itemsize == 2 else 10)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(6))
def test_random_segments_at_full_size(attend, seed):
    torch.manual_seed(seed)
    lengths = torch.randint(1, (70, 700, 7000)[seed % 3], ((900, 20, 3)[seed % 3],)).tolist()
    qkv = torch.randn(sum(lengths), 3840, device="cuda").to((torch.bfloat16, torch.float16)[seed % 2])
    assert_close(attend(qkv, 16, 0.3, bounds_of(lengths, "cuda")), exact_attention(qkv, 16, 0.3, lengths))


def test_a_segment_does_not_depend_on_its_neighbours(attend, kernel_device):
    qkv = torch.randn(100, 240).to(kernel_device, torch.float16)
    qkv[:21] = qkv[91:] = torch.nan
    together = attend(qkv, 1, 0.1, bounds_of([21, 70, 9], kernel_device))
    assert torch.equal(together[21:91], attend(qkv[21:91].clone(), 1, 0.1, bounds_of([70], kernel_device)))


@each_dtype
@pytest.mark.parametrize(("images", "length", "size"), [(3, 65, 64), (2, 197, 64), (1, 17, 16), (2, 130, 48)])
def test_without_bounds_each_image_is_a_segment(attend, kernel_device, images, length, size, dtype):
    qkv = torch.randn(images, length, 6 * size).to(kernel_device, dtype)
    expected = exact_attention(qkv.flatten(0, 1), 2, 0.2, [length] * images).unflatten(0, (images, length))
    assert_close(attend(qkv, 2, 0.2, None), expected, roundings=3 if dtype.itemsize == 2 else 10)
