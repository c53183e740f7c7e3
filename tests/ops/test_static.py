"""Divisors, static scales and the operations that read and write codes, on every backend, against float64."""

import numpy as np
import pytest
import torch

from hf_w8a8.ops import dispatch, int8_attention, reference
from hf_w8a8.ops.linear import linear
from tests.support import oracle
from tests.support.backends import each_dtype
from tests.support.blocks import assert_close, random_norm, random_part
from tests.support.interpreter import INTERPRETED


def assert_rounds(codes, exact):
    assert codes.dtype == torch.int8
    assert np.abs(oracle.as_float64(codes) - np.clip(exact, -127, 127)).max() <= 0.502


@each_dtype
@pytest.mark.parametrize(("divides", "is_static"), [(True, False), (False, True), (True, True)])
@pytest.mark.parametrize(
    ("M", "K", "rotate"), [(37, 100, True), (5, 576, False), (3 if INTERPRETED else 65, 4200, True), (2, 16400, True)]
)
def test_every_quantizing_kernel_divides_and_saturates(ops, any_device, M, K, rotate, divides, is_static, dtype):
    x, norm = torch.randn(M, K).to(any_device, dtype), random_norm("layer", K, dtype, any_device)
    # A GPU's division may be two bits off. With divisors of 8 bits, no quotient lies that close to a tie.
    divisor = torch.randn(K).exp().bfloat16().float().to(any_device) if divides else None
    calibrated = divisor, torch.tensor([0.01], device=any_device) if is_static else None
    for codes, scales, floats in (
        (*ops.quantize_rows(x, rotate, *calibrated), x),
        ops.norm_quantize(x, norm, rotate, True, *calibrated),
        ops.activate_quantize(x, "gelu", False, rotate, True, *calibrated),
    ):
        exact, exact_scales = oracle.unrounded_codes(
            (floats.float() / divisor).to(dtype) if divides else floats, rotate
        )
        if is_static:
            exact, exact_scales = exact * exact_scales / 0.01, np.full_like(exact_scales, 0.01)
            assert np.abs(exact).max() > 128
        np.testing.assert_allclose(oracle.as_float64(scales), exact_scales, rtol=1e-5)
        assert_rounds(codes, exact)


@pytest.mark.parametrize("rotate", [False, True])
def test_huge_values_saturate_and_a_nan_spoils_its_row_alone(any_device, rotate):
    x = torch.zeros(4, 64)
    x[:, 0] = torch.tensor([1e30, -1e30, torch.nan, 1])
    weight, scale = torch.eye(64, dtype=torch.int8).to(any_device), torch.ones(64, 1, device=any_device)
    out = linear(x.to(any_device), weight, scale, None, rotate, None, torch.tensor([0.125], device=any_device))
    assert out[[0, 1, 3], 0].tolist() == [127 / 8, -127 / 8, 1 / 8 if rotate else 1]
    assert out[2].isnan().all()


@pytest.mark.parametrize(("M", "K"), [(1, 64), (3, 100), (37, 203)])
def test_a_minus_sign_on_the_scale_lets_codes_reach_minus_128(ops, any_device, M, K):
    x, step = torch.randint(-200, 200, (M, K)) / 8, torch.tensor([-1 / 8], device=any_device)
    weight = torch.randint(-128, 128, (45, K), dtype=torch.int8)
    x[:, :2], weight[0, :2] = -100, -128
    expected = (x.double() * 8).clamp(-128, 127)
    codes, scales = ops.quantize_rows(x.to(any_device), False, None, step)
    assert torch.equal(codes.cpu().double(), expected) and scales.unique().tolist() == [1 / 8]
    out = linear(x.to(any_device), weight.to(any_device), torch.ones(45, 1, device=any_device), None, False, None, step)
    assert torch.equal(out.cpu().double(), expected @ weight.double().T / 8)


@pytest.mark.parametrize("M", [1, 33, 200, 2500])
@pytest.mark.parametrize(("widths", "relu"), [((1152, 1152, 1152), False), ((100, 60), False), ((1800,), True)])
def test_products_that_read_one_scale_and_write_codes(ops, any_device, M, widths, relu):
    if any_device == "cpu":
        M, widths = min(M, 70), [width // 4 for width in widths]
    codes, scale = (
        random_part(M, 320, False, None, any_device)[0].clamp_(min=-127),
        torch.tensor([0.004]).to(any_device),
    )
    parts = [random_part(N, 320, True, torch.float32, any_device) for N in widths]
    out_scales = [torch.tensor([0.02 * (index + 1)], device=any_device) for index in range(len(parts))]
    floats = [oracle.product(codes, scale, *part) for part in parts]
    exact = np.concatenate([part / float(each) for part, each in zip(floats, out_scales, strict=True)], 1)
    assert exact.max() > 128
    assert_rounds(
        ops.project_to_codes(codes, scale, parts, torch.float32, out_scales, relu), exact.clip(0 if relu else None)
    )
    assert_close(ops.project(codes, scale, parts, torch.float32), torch.tensor(np.concatenate(floats, 1)))


def attention_case(device, heads, tokens, length, size, mask_kind):
    """The arguments of `attend_codes` up to the scaling, and the result of unrounded softmax attention."""
    queries = (
        torch.randint(-127, 128, (2, tokens, 3 * heads, size), dtype=torch.int8)
        .to(device)[:, :, :heads]
        .transpose(1, 2)
    )
    keys, values = torch.randint(-127, 128, (2, 2, heads, length + 3, size), dtype=torch.int8).to(device)[
        :, :, :, :length
    ]
    seen = torch.ones(2, 1, tokens, length, dtype=torch.bool).tril(length - tokens)
    if mask_kind is not None:
        seen[0, :, :, : length // 2] = False
    added = torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)
    mask = {None: None, "bool": seen, "float": (added := added + (mask_kind == "float") * torch.randn_like(added))}[
        mask_kind
    ]
    scores = queries.cpu().double() @ keys.cpu().double().mT * 0.02 * 0.03 * size**-0.5 + added
    exact = (scores.softmax(-1).nan_to_num() @ values.cpu().double() * 0.5).transpose(1, 2).flatten(2)
    scales = [torch.tensor([scale], device=device) for scale in (0.02, 0.03, 0.5)]
    return (queries, (keys, values), mask if mask is None else mask.to(device), scales, size**-0.5), exact


def check_attention(attend, device, *case):
    arguments, exact = attention_case(device, *case)
    floats = attend(*arguments, torch.float32)
    assert (floats.cpu() - exact).abs().max() < 0.5 * 0.5  # half a step of the values
    assert_rounds(attend(*arguments, torch.tensor([0.3], device=device)), oracle.as_float64(floats) / 0.3)
    return arguments, floats


each_mask = pytest.mark.parametrize("mask_kind", [None, "bool", "float"])


@each_mask
@pytest.mark.parametrize(
    ("tokens", "length", "size"), [(1, 1, 64), (1, 301, 128), (7, 7, 16), (133, 133, 80), (70, 205, 32)]
)
def test_attention_on_codes(any_device, tokens, length, size, mask_kind):
    kernels = dispatch.backend_for(torch.device(any_device, 0 if any_device == "cuda" else None)).kernels
    check_attention(
        kernels.attend_codes if kernels else int8_attention.attend_codes, any_device, 2, tokens, length, size, mask_kind
    )


@pytest.mark.gpu
@each_mask
@pytest.mark.parametrize(("tokens", "length", "size"), [(1, 2047, 128), (517, 517, 128), (300, 1500, 64)])
def test_the_attention_kernel_at_full_size_is_the_definition(tokens, length, size, mask_kind):
    attend = dispatch.backend_for(torch.device("cuda", 0)).kernels.attend_codes
    arguments, floats = check_attention(attend, "cuda", 5, tokens, length, size, mask_kind)
    assert oracle.relative_error(floats, int8_attention.attend_codes(*arguments, torch.float32)) < 1e-4


def test_a_weight_takes_in_its_factors_and_gives_them_back():
    weight, factors = torch.randn(30, 100), torch.rand(100) + 0.5
    codes, scales = reference.quantize_weight(weight, True, factors)
    assert_rounds(codes, oracle.unrounded_codes(weight.double() * factors, True)[0])
    assert (
        oracle.relative_error(reference.dequantize_weight(codes, scales, 100, True, torch.float32, factors), weight)
        < 0.012
    )
