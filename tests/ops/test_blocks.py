"""The operations of a fused block, on every backend, against float64."""

import math

import numpy as np
import pytest
import torch

from hf_w8a8.ops import dispatch, reference
from hf_w8a8.ops.blocks import values_of
from hf_w8a8_kernels.operands import ClampedGate, HeadLayout, LowRank, Rope
from tests.support import oracle
from tests.support.backends import each_dtype
from tests.support.blocks import assert_close, exact_norm, random_norm, random_part


def assert_are_codes_of(codes, scales, floats, rotate):
    exact_codes, exact_scales = oracle.unrounded_codes(floats, rotate)
    np.testing.assert_allclose(oracle.as_float64(scales), exact_scales, rtol=1e-5)
    assert np.abs(oracle.as_float64(codes) - exact_codes).max() <= 0.501


def rows(M, K, dtype, device):
    return ((torch.randn(M, K) + 0.5) * torch.logspace(-1, 1, M)[:, None]).to(device, dtype)


@each_dtype
@pytest.mark.parametrize("kind", ["rms", "rms_plus_one", "layer"])
@pytest.mark.parametrize(("M", "K", "rotate"), [(37, 100, True), (5, 576, False), (2, 4096, True), (2, 16400, True)])
def test_norms(ops, any_device, M, K, rotate, kind, dtype):
    x, norm = rows(M, K, dtype, any_device), random_norm(kind, K, dtype, any_device)
    codes, scales, floats = ops.norm_quantize(x, norm, rotate, keep_floats=True)
    assert_close(floats, exact_norm(x, norm))
    assert_are_codes_of(codes, scales, floats, rotate)

    residual = rows(M, K, dtype, any_device)
    assert_close(ops.norm_add(x, norm, residual), exact_norm(x, norm) + residual.cpu().double())


EXACT_ACTIVATIONS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * torch.special.ndtr(x),
    "gelu_tanh": lambda x: x / 2 * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()),
    "gelu_quick": lambda x: x / (1 + (-1.702 * x).exp()),
    "relu": lambda x: (x + x.abs()) / 2,
    "relu2": lambda x: x * (x + x.abs()) / 2,
}


@each_dtype
@pytest.mark.parametrize(
    ("function", "gated", "M", "K"),
    [
        ("silu", True, 2, 14336),
        ("silu", True, 37, 100),
        ("gelu", False, 5, 576),
        ("gelu_tanh", True, 2, 18944),
        ("gelu_quick", False, 3, 4304),
        ("relu", True, 3, 300),
        ("relu2", False, 3, 300),
    ],
)
def test_activations(ops, any_device, function, gated, M, K, dtype):
    x = rows(M, K * (1 + gated), dtype, any_device)
    x[0, :2] = torch.tensor([-300, 200 if function == "relu2" else 300])  # the exponential overflows
    codes, scales, floats = ops.activate_quantize(x, function, gated, True, keep_floats=True)
    exact = x.cpu().double()
    assert_close(floats, EXACT_ACTIVATIONS[function](exact[:, :K]) * (exact[:, K:] if gated else 1))
    assert_are_codes_of(codes, scales, floats, True)
    assert all(map(torch.equal, ops.activate_quantize(x, function, gated, True)[:2], (codes, scales)))


def test_the_gelu_is_exact_to_float32_over_its_whole_range(ops, any_device):
    x = torch.cat([torch.linspace(-12, 12, 4090), torch.tensor([-6e4, -300, -40, 40, 300, 6e4])])[None]
    floats = ops.activate_quantize(x.to(any_device), "gelu", False, True, keep_floats=True)[2]
    torch.testing.assert_close(floats.cpu().double(), EXACT_ACTIVATIONS["gelu"](x.double()), rtol=3e-7, atol=1e-6)


def test_a_nan_stays_in_its_row(ops, any_device):
    x, norm = rows(5, 128, torch.float16, any_device), random_norm("rms", 128, torch.float16, any_device)
    x[2, 7] = torch.nan
    activated = [ops.activate_quantize(x, function, True, True) for function in EXACT_ACTIVATIONS]
    for _, scales, _ in (ops.norm_quantize(x, norm, True), *activated):
        assert scales.isnan().flatten().tolist() == [False, False, True, False, False]


@pytest.mark.parametrize("M", [1, 33, 200, 2500])
@pytest.mark.parametrize(
    ("widths", "has_bias", "has_addend"),
    [((1152, 192, 192), True, False), ((100, 100), False, True), ((1344, 1344), False, False), ((1800,), True, True)],
)
def test_merged_products_equal_separate_ones_bit_for_bit(ops, any_device, M, widths, has_bias, has_addend):
    if any_device == "cpu":
        M, widths = min(M, 70), [width // 4 for width in widths]
    dtype, K = torch.float16, 320
    codes, scales, _ = random_part(M, K, False, dtype, any_device)
    codes.clamp_(min=-127)
    parts = [random_part(N, K, has_bias, dtype, any_device) for N in widths]
    addend = torch.randn(M, sum(widths)).to(any_device, dtype) if has_addend else None
    expected = torch.cat([reference.matmul(codes, scales, *part, dtype) for part in parts], -1)
    assert torch.equal(ops.project(codes, scales, parts, dtype, addend), expected + addend if has_addend else expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("function", "M", "widths", "has_bias"),
    [
        ("silu", 2300, (1088, 1088), True),
        ("silu", 2300, (2176,), True),
        ("gelu_tanh", 4100, (2880, 2880), False),
        ("gelu", 130, (2112, 2112), False),
        ("silu", 1100, (1344, 1344), False),
        ("silu", 1030, (3420, 3420), True),
        ("silu", 6400, (3420, 3420), True),
        ("silu", 2300, (2 * 1001,), True),
        ("gelu_quick", 9000, (65, 65), False),
        ("silu", 500, (2944, 2944), False),
        ("silu", 1, (14336, 14336), False),
        ("gelu", 3, (2 * 1001,), True),
        ("relu", 500, (1088, 1088), True),
        ("relu2", 2, (1088, 1088), False),
        ("gelu_tanh", 8, (65, 65), True),
        ("silu", 9, (3420, 3420), True),
        ("gelu", 40, (2 * 1001,), False),
    ],
)
def test_the_gemms_in_cuda_apply_a_gate(function, M, widths, has_bias):
    from hf_w8a8_kernels.gemm.plan import project

    if torch.cuda.get_device_capability()[0] == 10:
        pytest.skip("its GEMM is Triton's")
    codes, scales, _ = random_part(M, 320, False, torch.bfloat16, "cuda")
    parts = [random_part(N, 320, has_bias, torch.bfloat16, "cuda") for N in widths]
    gate, up = (
        torch.cat([reference.matmul(codes, scales, *part, torch.float64) for part in parts], -1).cpu().chunk(2, -1)
    )
    out = project(codes, scales, parts, torch.bfloat16, gate=function)
    padded = torch.nn.functional.pad(EXACT_ACTIVATIONS[function](gate) * up, (0, -up.shape[1] % 64))
    assert_close(out, padded, roundings=1)
    assert not out[:, up.shape[1] :].any()
    divisor = 1 + 9 * torch.rand(up.shape[1])
    out = project(codes, scales, parts, torch.bfloat16, gate=function, divisor=divisor.cuda())
    assert_close(out[:, : len(divisor)], padded[:, : len(divisor)] / divisor, roundings=1)


def check_low_rank(ops, device, dtype, shape, K, N, rank, span, has_gaps, gate):
    count = 2 if gate else 1
    x, base = torch.randn(*shape, K).to(device, dtype), torch.randn(*shape, count * N).to(device, dtype)
    downs = [(torch.randn(rank, K) / K**0.5).to(device, dtype) for _ in range(count)]
    ups = [(torch.randn(N, rank) / rank**0.5).to(device, dtype) for _ in range(count)]
    branches = list(map(LowRank, downs, ups, (2.0, 0.5), (0, N)))
    is_image = torch.zeros(math.prod(shape), 1, dtype=torch.bool)
    is_image[span] = torch.rand(span.stop - span.start, 1) < (0.6 if has_gaps else 2)
    added = torch.cat([scaling * x.double() @ down.double().T @ up.double().T for down, up, scaling, _ in branches], -1)
    expected = base.cpu().double() + added.cpu() * is_image.view(*shape, 1)
    x.view(-1, K)[~is_image[:, 0]] = math.nan  # text rows must not be read into the result

    out = ops.add_low_rank(base.clone(), x, branches, span, ~is_image[span].to(device) if has_gaps else None, gate)
    if gate:
        expected = EXACT_ACTIVATIONS[gate](expected[..., :N]) * expected[..., N:]
    else:
        assert torch.equal(out.flatten(0, 1)[~is_image[:, 0]], base.flatten(0, 1)[~is_image[:, 0]])
    assert_close(out, expected, roundings=4)


@each_dtype
@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize(
    ("K", "N", "rank", "span", "has_gaps"),
    [(64, 96, 256, slice(3, 70), True), (101, 50, 8, slice(69, 70), False), (192, 130, 20, slice(0, 74), False)],
)
def test_low_rank_branches_act_on_their_rows_alone(ops, any_device, K, N, rank, span, has_gaps, gate, dtype):
    check_low_rank(ops, any_device, dtype, (2, 37), K, N, rank, span, has_gaps, gate)


@pytest.mark.gpu
@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize(("shape", "span"), [((1, 1379), slice(140, 1365)), ((3, 2100), slice(5, 6290))])
def test_low_rank_branches_at_full_size(shape, span, gate):
    ops = dispatch.backend_for(torch.device("cuda", 0)).blocks
    check_low_rank(ops, "cuda", torch.bfloat16, shape, 4096, 1536, 256, span, shape[0] > 1, gate)


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 3), (4, 1)])
def test_interleaved_heads_rotate_as_those_in_blocks_do(ops, any_device, heads, kv_heads):
    queries, keys, values = (torch.randn(2, 5, kv_heads, count * 16) for count in (heads // kv_heads, 1, 1))
    in_blocks = torch.cat([part.flatten(2) for part in (queries, keys, values)], 2).to(any_device)
    in_groups = torch.cat([queries, keys, values], 3).flatten(2).to(any_device)
    rope = Rope(*(torch.randn(1, 5, 16).to(any_device) for _ in range(2)))
    cases = (in_groups, HeadLayout(heads, kv_heads, True)), (in_blocks, HeadLayout(heads, kv_heads))
    assert torch.equal(*(ops.queries_and_keys(*case, rope, None) for case in cases))
    assert all(torch.equal(values_of(*case).cpu(), values.transpose(1, 2)) for case in cases)


@each_dtype
@pytest.mark.parametrize("pairs", [None, "halves", "neighbours", "neighbours_compact", "halves_compact"])
@pytest.mark.parametrize(
    ("size", "rope_dim", "kind", "angle_batch"),
    [(128, 128, None, 1), (96, 72, None, 2), (256, 256, "rms_plus_one", 2), (12, 6, "rms", 1)],
)
def test_rope_is_a_complex_product(ops, any_device, size, rope_dim, kind, angle_batch, pairs, dtype):
    qkv, half = torch.randn(2, 19, 5 * size).to(any_device, dtype), rope_dim // 2
    angles = torch.rand(angle_batch, 19, half) * 7
    cos, sin = (1.2 * angles.cos()).to(dtype), (1.2 * angles.sin()).to(dtype)
    spread = (each.repeat_interleave(2, -1) if pairs == "neighbours" else each.repeat(1, 1, 2) for each in (cos, sin))
    rope = pairs and Rope(
        *(each.to(any_device) for each in ((cos, sin) if pairs == "halves_compact" else spread)), pairs
    )
    norms = kind and tuple(random_norm(kind, size, dtype, any_device) for _ in "qk")
    out = ops.queries_and_keys(qkv, HeadLayout(3, 1), rope, norms)

    heads = qkv.cpu().double().view(2, 19, 5, size)[:, :, :4].clone()
    if kind:
        heads = torch.cat([exact_norm(heads[:, :, :3], norms[0]), exact_norm(heads[:, :, 3:], norms[1])], 2)
    if pairs:
        channels = torch.arange(rope_dim)
        real, imaginary = channels.view(2, half) if pairs.startswith("halves") else channels.view(half, 2).T
        rotated = (
            torch.complex(heads[..., real], heads[..., imaginary])
            * torch.complex(cos.double(), sin.double())[:, :, None]
        )
        heads[..., real], heads[..., imaginary] = rotated.real, rotated.imag
    assert_close(out, heads)


@pytest.mark.parametrize(("M", "K"), [(3, 2100), (70, 2048)])
def test_float32_adapters_on_some_of_three_merged_layers(ops, any_device, M, K):
    x, base = torch.randn(M, K).to(any_device, torch.float16), torch.randn(M, 336).to(any_device, torch.float16)
    for columns in (((0, 160), (160, 48), (208, 128)), ((0, 160), (208, 128))):
        downs, ups = (
            torch.randn(3, 8, K, device=any_device) / K**0.5,
            [torch.randn(N, 8).to(any_device) for _, N in columns],
        )
        branches = list(map(LowRank, downs, ups, (2.0, 0.5, -1.0), (first for first, _ in columns)))
        expected = base.double()
        for down, up, scaling, first in branches:
            expected[:, first : first + len(up)] += scaling * x.double() @ down.double().T @ up.double().T
        assert oracle.relative_error(ops.add_low_rank(base.clone(), x, branches, slice(0, M), None), expected) < 1e-3


@pytest.mark.parametrize("size", [64, 72])
def test_rope_on_two_axes_rotates_each_half_by_itself(ops, any_device, size):
    qkv, (cos, sin) = torch.randn(1, 5, 3, size), torch.randn(2, 1, 5, size)
    out = ops.queries_and_keys(
        qkv.flatten(2).to(any_device),
        HeadLayout(1, 1),
        Rope(cos.to(any_device), sin.clone().to(any_device), "quarters"),
        None,
    )
    a, b, c, d = qkv[:, :, :2].double().chunk(4, -1)
    assert_close(out, qkv[:, :, :2].double() * cos[:, :, None] + torch.cat([-b, a, -d, c], -1) * sin[:, :, None])


@pytest.mark.parametrize(
    "layout",
    [
        HeadLayout(4, 2, gated=True),
        HeadLayout(4, 2, value_eps=0.03),
        HeadLayout(2, 1, kv_parts=1, value_eps=0.03),
        HeadLayout(3, 1, kv_parts=0),
    ],
    ids=["gated", "normed values", "keys as values", "queries alone"],
)
def test_heads_are_found_in_each_layout(ops, any_device, layout):
    (queries, gates), kv = (
        torch.randn(2, 2, 7, layout.heads, 32),
        torch.randn(2, 7, layout.kv_parts, layout.kv_heads, 32),
    )
    qkv = torch.cat([(torch.cat([queries, gates], -1) if layout.gated else queries).flatten(2), kv.flatten(2)], 2)
    norms = tuple(random_norm("rms", 32, torch.float32, any_device) for _ in "qk")
    expected = [
        exact_norm(queries, norms[0]),
        *(exact_norm(kv[:, :, 0], norms[1]) for _ in range(min(layout.kv_parts, 1))),
    ]
    expected += [exact_norm(kv[:, :, -1], norms[0]._replace(weight=torch.ones(32)))] if layout.value_eps else []
    assert_close(ops.queries_and_keys(qkv.to(any_device), layout, None, norms), torch.cat(expected, 2))


@each_dtype
def test_a_clamped_gate_cuts_off_both_inputs_and_keeps_a_nan(ops, any_device, dtype):
    x = (4 * torch.randn(4, 200)).to(dtype)
    x[3, 6] = torch.nan
    rows = ops.activate_quantize(x.to(any_device), ClampedGate(1.702, 3.0), True, True, True)
    gate, up = x.double()[:3, ::2].clamp(max=3), x.double()[:3, 1::2].clamp(-3, 3)
    assert_close(rows.floats[:3], (up + 1) * gate / (1 + (-1.702 * gate).exp()))
    assert rows.scales.isnan().flatten().tolist() == [False, False, False, True]


@each_dtype
@pytest.mark.parametrize("function", ["sigmoid", "gelu_tanh"])
def test_values_and_their_gates_may_lie_among_others(ops, any_device, function, dtype):
    x, gates = (
        torch.randn(2, 3, 5, 96).to(any_device, dtype)[:, :, 2],
        torch.randn(2, 3, 7, 32).to(any_device, dtype)[:, :, 1::2],
    )
    rows, exact = ops.gate_quantize(x, gates, function, True, True), gates.cpu().double().flatten(2)
    activated = exact.sigmoid() if function == "sigmoid" else torch.nn.functional.gelu(exact, approximate="tanh")
    assert_close(rows.floats, x.cpu().double() * activated)
    assert torch.equal(rows.codes, ops.quantize_rows(rows.floats, True)[0])
