"""The GEMMs on `mma.sync` against the torch definitions, on a GPU or emulated. The streaming one also rounds a row."""

import pytest
import torch
import torch.nn.functional as F

from hf_w8a8.ops import dispatch, reference
from hf_w8a8_kernels.architectures import ARCHITECTURES, Kind
from hf_w8a8_kernels.operands import Quantized, Unrounded, Weights
from tests.support import emulator
from tests.support.blocks import assert_close, exact_norm, random_norm, random_part
from tests.support.oracle import relative_error

EMULATED = [pytest.param(capability, marks=pytest.mark.compile) for capability in (86, 90)]


@pytest.fixture(params=[*EMULATED, pytest.param(None, marks=pytest.mark.gpu)])
def capability(request):
    return request.param


@pytest.fixture
def device(capability):
    return "cpu" if capability else "cuda"


@pytest.fixture
def kernels(capability, monkeypatch):
    return emulator.install(monkeypatch, capability) if capability else dispatch.kernels_for(torch.device("cuda:0"))


@pytest.mark.parametrize(
    "tile",
    dict.fromkeys(tile for each in ARCHITECTURES.values() for tile in each.tiles if tile.kind is Kind.MMA),
    ids=lambda tile: "-".join(map(str, tile[1:])),
)
def test_every_tile_equals_the_definition(kernels, capability, device, tile, monkeypatch):
    from hf_w8a8_kernels.gemm import plan

    if capability and tile not in ARCHITECTURES[capability].tiles:
        pytest.skip("is another architecture's")
    if tile.shared_bytes > plan.describe_gpu(0).shared_bytes:
        pytest.skip("needs more shared memory")
    monkeypatch.setattr(plan, "plan_gemm", plan.plan_gemm.__wrapped__)
    monkeypatch.setattr(plan, "choose_tile", lambda *shape, **options: tile)
    sizes = [(1, (8,), 16), (tile.m + 1, (tile.n - 3, 11), tile.k * tile.stages + 16)]
    for M, widths, K in sizes if capability else [*sizes, (2100, (520,), 4096)]:
        codes, scales, _ = random_part(M, K, False, torch.bfloat16, device)
        parts, addend = [random_part(N, K, True, torch.bfloat16, device) for N in widths], torch.randn(M, sum(widths))
        expected = torch.cat([reference.matmul(codes, scales, *part, torch.bfloat16) for part in parts], -1)
        addend = addend.to(expected)
        assert torch.equal(kernels.project(codes, scales, parts, torch.bfloat16, addend), expected + addend)


@pytest.mark.parametrize("M", [3, 20])
def test_a_gate_and_a_width_that_is_odd(kernels, device, M):
    codes, scales, _ = random_part(M, 1040, False, torch.bfloat16, device)
    part = random_part(2 * 67, 1040, True, torch.bfloat16, device)
    exact = reference.matmul(codes, scales, *part, torch.float32)
    assert torch.equal(kernels.project(codes, scales, [part], torch.float32), exact)
    gates, values = exact.cpu().double().chunk(2, -1)
    assert_close(
        kernels.project(codes, scales, [part], torch.bfloat16, gate="silu"), F.pad(F.silu(gates) * values, (0, 61)), 1
    )


def shown_codes(kernels, device, row):
    """A product with the identity gives the codes times their scale."""
    width = reference.stored_width(row.floats.shape[-1], True)
    identity = Weights(torch.eye(width, dtype=torch.int8, device=device), torch.ones(width, 1, device=device), None)
    return kernels.project_row(row, [identity], torch.float32).cpu()


@pytest.mark.parametrize(
    ("K", "kind", "divides", "dtype"),
    [
        (8, None, False, torch.bfloat16),
        (200, "layer", True, torch.bfloat16),
        (320, "rms_plus_one", False, torch.bfloat16),
        (4096, "rms", True, torch.bfloat16),
        (8192, "layer", True, torch.float16),
        (2880, None, True, torch.float16),
        (14336, None, False, torch.bfloat16),
        (3420, "rms", True, torch.bfloat16),
        (8256, "rms", False, torch.float16),
    ],
    ids=str,
)
def test_its_codes_are_those_of_the_definition(kernels, device, K, kind, divides, dtype):
    if device == "cpu" and (K > 2048 or dtype is torch.float16):
        pytest.skip("is not emulated")
    x, norm = (3 * torch.randn(1, K) + 1).to(device, dtype), kind and random_norm(kind, K, dtype, device)
    divisor = 0.5 + 4 * torch.rand(K) if divides else None
    codes, scale = reference.quantize_rows((exact_norm(x, norm) if norm else x.cpu()).to(dtype), True, divisor)
    row = Unrounded(x, norm, divisor.to(device) if divides else None)
    with kernels.steady_weights(divides):
        shown = shown_codes(kernels, device, row)
    torch.testing.assert_close(shown.abs().max() / 127, scale[0, 0], rtol=2e-3, atol=0)
    difference = (shown / shown.abs().max() * 127).round() - codes
    assert difference.abs().max() <= 1 and difference.abs().mean() < 0.02


@pytest.mark.parametrize(("K", "kind"), [(1288, "layer"), (384, "rms")])
def test_a_row_gets_the_same_bits_alone_among_few_and_among_many(kernels, device, K, kind):
    x, norm = (
        torch.randn(40 if device == "cpu" else 5000, K).to(device, torch.bfloat16),
        random_norm(kind, K, torch.bfloat16, device),
    )
    divisor = (0.5 + torch.rand(K)).to(device)
    many, few = (kernels.norm_quantize(rows, norm, True, True, divisor) for rows in (x, x[-2:]))
    assert all(torch.equal(among[-2:], alone) for among, alone in zip(many, few, strict=True))
    assert torch.equal(
        shown_codes(kernels, device, Unrounded(x[-1:], norm, divisor)), (few.codes * few.scales)[1:].cpu()
    )
    assert torch.equal(kernels.normalize(x, norm), many.floats)
    assert_close(many.floats, exact_norm(x, norm), 1)
    assert (many.codes - reference.quantize_rows(many.floats, True, divisor)[0]).abs().float().mean() < 0.002


def test_an_activation_comes_before_the_rounding(kernels, device):
    x = 3 * torch.randn(9, 520).to(device, torch.bfloat16)
    codes, scales, floats = kernels.activate_quantize(x, "gelu", False, True, True)
    assert_close(floats, F.gelu(x.cpu().double()), 1)
    expected = reference.quantize_rows(floats, True)
    assert (codes - expected[0]).abs().float().mean() < 0.002 and torch.allclose(scales, expected[1])


@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_zeros_stay_zeros_and_what_is_not_finite_spoils_the_row(kernels, device, value):
    x = torch.zeros(1, 320, dtype=torch.bfloat16, device=device)
    x[0, 77] = value
    shown = shown_codes(kernels, device, Unrounded(x, None, None))
    assert shown.isnan().all() if value else not shown.any()


@pytest.mark.parametrize("gate", [None, "silu"])
def test_it_has_the_epilogue_of_the_other_gemms(kernels, device, gate):
    x, parts = (
        torch.randn(1, 1, 1024).to(device, torch.bfloat16),
        [random_part(101, 1024, True, torch.bfloat16, device)] * 2,
    )
    addend = None if gate else torch.randn(1, 1, 202).to(x)
    expected = kernels.project(*reference.quantize_rows(x, True), parts, x.dtype, addend, gate)
    assert relative_error(kernels.project_row(Unrounded(x, None, None), parts, x.dtype, addend, gate), expected) < 5e-3


def random_stack(N, K, has_bias, device):
    codes, scales, bias = random_part(5 * N, K, has_bias, torch.bfloat16, device)
    return Weights(codes.view(5, N, K), scales.view(5, N, 1) / 20, bias.view(5, N) if has_bias else None)


@pytest.mark.parametrize(
    ("tokens", "top_k", "width", "middle", "has_bias"), [(1, 8, 1088, 64, False), (2, 2, 64, 2200, True)]
)
def test_each_pair_goes_through_its_own_expert(kernels, device, tokens, top_k, width, middle, has_bias):
    up, down = (
        random_stack(2 * middle, width, has_bias, device),
        random_stack(width, middle + -middle % 64, has_bias, device),
    )
    rows = Quantized(*reference.quantize_rows(torch.randn(tokens, width).to(device, torch.bfloat16), True))
    index = torch.randint(5, (tokens, top_k), device=device)
    index[0, 0] = 5  # of another rank
    out = kernels.through_experts(rows, index, up, "silu", down, torch.bfloat16)
    for pair, expert in list(enumerate(index.flatten().tolist()))[1:]:
        own_up, own_down = ([None if each is None else each[expert] for each in stack] for stack in (up, down))
        own_rows = (each[pair // top_k, None] for each in rows[:2])
        gates, values = reference.matmul(*own_rows, *own_up, torch.float32).chunk(2, -1)
        rounded = reference.quantize_rows((F.silu(gates) * values).bfloat16(), True)
        assert_close(out.flatten(0, 1)[pair, None], reference.matmul(*rounded, *own_down, torch.float64).cpu(), 2)
