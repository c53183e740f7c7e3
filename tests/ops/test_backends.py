"""What every backend must do. Under TRITON_INTERPRET=1 the same tests run on the interpreted kernels."""

import os
import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hf_w8a8.ops import cpu, reference
from hf_w8a8.ops.dispatch import in_two_steps
from tests.support import oracle

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter's bfloat16 products are garbage, with no error.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
ON_THE_CPU = ["torch", "onednn", *cpu.instruction_sets()]
ROUTES = ["interpreted"] if INTERPRETED else [*ON_THE_CPU, pytest.param("triton", marks=pytest.mark.gpu)]

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_scheme = pytest.mark.parametrize("rotate", [True, False], ids=["rotated", "plain"])


def on(device, quantize_rows, matmul, linear=None):
    linear = linear or in_two_steps(quantize_rows, matmul)
    return SimpleNamespace(device=device, quantize_rows=quantize_rows, matmul=matmul, linear=linear)


@pytest.fixture(autouse=True)
def several_threads():
    """The CPU's kernels divide their work among them."""
    before = torch.get_num_threads()
    torch.set_num_threads(max(before, 2))
    yield
    torch.set_num_threads(before)


@pytest.fixture(params=ROUTES)
def backend(request, monkeypatch):
    if request.param == "torch":
        return on("cpu", reference.quantize_rows, reference.matmul)
    if request.param == "onednn":
        # Without VNNI torch computes the same product slowly, which still tests our side of the call.
        return on("cpu", reference.quantize_rows, cpu.matmul_onednn)
    if request.param in ON_THE_CPU:
        blocks = cpu.X86Blocks(request.param)
        return on("cpu", blocks.quantize_rows, blocks.matmul)

    from hf_w8a8_kernels.gemm import linear
    from hf_w8a8_kernels.gemm import plan as gemm
    from hf_w8a8_kernels.quantize import rows as quantize
    from tests.support import interpreter

    if INTERPRETED:
        interpreter.install(monkeypatch)
    return on("cpu" if INTERPRETED else "cuda", quantize.quantize_rows, gemm.matmul, linear.linear)


def operands(M, N, K, device, bias_dtype=torch.float32):
    """Codes over their whole range. Other projects' weights hold -128."""
    tensors = (
        torch.randint(-127, 128, (M, K), dtype=torch.int8),
        torch.rand(M, 1) / 100,
        torch.randint(-128, 128, (N, K), dtype=torch.int8),
        torch.rand(N, 1) / 100,
    )
    return *(tensor.to(device) for tensor in tensors), bias_dtype and torch.randn(N).to(device, bias_dtype)


def layer(backend, x, weight, rotate):
    quantized = (tensor.to(backend.device) for tensor in reference.quantize_weight(weight, rotate))
    return backend.linear(x.to(backend.device), *quantized, None, rotate).cpu()


@each_dtype
@each_scheme
@pytest.mark.parametrize(("M", "K"), [(1, 1), (70, 33), (9, 576), (3, 3420), (2, 11008), (2, 16384 + 80)])
def test_codes_are_the_nearest_integers(backend, M, K, rotate, dtype):
    x = (torch.randn(M, K) * torch.logspace(-2, 2, M)[:, None]).to(dtype)
    codes, scales = backend.quantize_rows(x.to(backend.device), rotate)

    exact_codes, exact_scales = oracle.unrounded_codes(x, rotate)
    assert (codes.dtype, scales.dtype) == (torch.int8, torch.float32)
    np.testing.assert_allclose(oracle.as_float64(scales), exact_scales, rtol=2e-6)
    assert np.abs(oracle.as_float64(codes) - exact_codes).max() < 0.5005


@each_dtype
@each_scheme
def test_quantize_equals_its_definition(backend, rotate, dtype):
    # Sums of small integers are exact in any order, and these give many ties to round.
    x = torch.randint(-254, 255, (2, 19, 200)).to(dtype)
    actual = backend.quantize_rows(x.to(backend.device), rotate)
    for ours, defined in zip(actual, reference.quantize_rows(x, rotate), strict=True):
        assert torch.equal(ours.cpu(), defined)


@each_scheme
def test_strided_and_unaligned_input(backend, rotate):
    wide = torch.randn(6, 2, 257, device=backend.device).half()
    for x in (wide[:, 0, :128], wide[:, 1, 1::2], wide[:, 0].T, wide.flatten()[1:257].view(2, 128)):
        expected = backend.quantize_rows(x.clone(memory_format=torch.contiguous_format), rotate)
        actual = backend.quantize_rows(x, rotate)
        assert all(map(torch.equal, actual, expected))
        assert all(tensor.is_contiguous() for tensor in actual)


@pytest.mark.parametrize("seed", range(16))
def test_product_of_random_shapes(backend, seed):
    pick = random.Random(seed).choice
    M, N = pick([1, 2, 15, 16, 17, 64, 65, 131, 260]), pick([1, 7, 48, 100, 272])
    K, dtype = pick([1, 16, 33, 64, 100, 576, 1168]), pick(DTYPES)
    arguments = operands(M, N, K, backend.device, pick([None, torch.float32, dtype]))
    out = backend.matmul(*arguments, dtype)

    tolerance = 2 * torch.finfo(dtype).eps
    np.testing.assert_allclose(oracle.as_float64(out), oracle.product(*arguments), rtol=tolerance, atol=2e-6)
    on_cpu = (None if tensor is None else tensor.cpu() for tensor in arguments)
    assert torch.equal(out.cpu(), reference.matmul(*on_cpu, dtype))


@pytest.mark.parametrize("M", [2, 80])
def test_extreme_codes_neither_saturate_nor_round(backend, M):
    K = 4096
    codes = torch.tensor([[127], [-127]], dtype=torch.int8).repeat(M // 2, K)
    weight = torch.tensor([[127], [-128]], dtype=torch.int8).repeat(8, K)
    # The sum climbs past 2**24 and comes back, so any loss on the way shows in a small result.
    weight[:, K // 2 :] = -weight[:, K // 2 :].clamp_min(-127)
    codes[:, 0] = 126
    tensors = (codes, torch.ones(M, 1), weight, torch.ones(16, 1))
    out = backend.matmul(*(tensor.to(backend.device) for tensor in tensors), None, torch.float32)
    assert torch.equal(out.cpu().long(), codes.long() @ weight.long().T)


@pytest.mark.parametrize("M", [3, 70])
def test_unaligned_weight(backend, M):
    codes, scales, weight, *rest = operands(M, 32, 64, backend.device)
    shifted = torch.cat([weight.new_zeros(1), weight.flatten()])[1:].view_as(weight)
    results = [backend.matmul(codes, scales, w, *rest, torch.float32) for w in (weight, shifted)]
    assert torch.equal(*results)


@pytest.mark.parametrize("M", [1, 70])
def test_the_result_is_no_view(backend, M):
    """Autograd would refuse an in-place activation or residual add after the layer."""
    _, _, *part = operands(M, 32, 64, backend.device)
    assert backend.linear(torch.randn(1, M, 64, device=backend.device), *part, True)._base is None


@pytest.mark.parametrize(("M", "N", "K"), [(0, 8, 64), (8, 0, 64), (8, 8, 0), (0, 0, 0)])
def test_empty_sides(backend, M, N, K):
    _, _, weight, weight_scale, bias = operands(M, N, K, backend.device)
    codes, scales = backend.quantize_rows(torch.randn(M, K, device=backend.device), True)
    assert torch.equal(backend.matmul(codes, scales, weight, weight_scale, bias, torch.float32), bias.expand(M, N))
    x = torch.randn(M, K, device=backend.device)
    assert torch.equal(backend.linear(x, weight, weight_scale, bias, True), bias.expand(M, N))


@each_scheme
@pytest.mark.parametrize("shape", [(1, 33), (3, 7, 100), (130, 576)])
def test_the_whole_layer_equals_its_two_steps(backend, shape, rotate):
    x = torch.randn(shape, device=backend.device).half()
    weights = operands(1, 50, reference.stored_width(shape[-1], rotate), backend.device)[2:]
    expected = backend.matmul(*backend.quantize_rows(x, rotate), *weights, x.dtype)
    assert torch.equal(backend.linear(x, *weights, rotate), expected)


@each_scheme
def test_zero_tokens_and_zero_channels_give_zeros(backend, rotate):
    x, weight = torch.randn(3, 100), torch.randn(5, 100)
    x[1], weight[2] = 0, 0
    out = layer(backend, x, weight, rotate)
    assert not out[1].any()
    assert not out[:, 2].any()
    assert out.count_nonzero() == 8


@each_scheme
@pytest.mark.parametrize(("value", "dtype"), [(1e-38, torch.float32), (6e4, torch.float16), (6e-8, torch.float16)])
def test_tiny_and_huge_rows_stay_finite(backend, rotate, value, dtype):
    x, weight = torch.full((2, 128), value, dtype=dtype), torch.randn(16, 128) / 100
    expected = x.double() @ weight.double().T
    error = (layer(backend, x, weight, rotate) - expected).abs().max()
    assert error < 0.03 * expected.abs().max() + 1e-7


@each_dtype
@each_scheme
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_bad_value_gives_nan_in_its_token_alone(backend, bad, rotate, dtype):
    x, weight = torch.randn(5, 100).to(dtype), torch.randn(16, 100)
    clean = layer(backend, x, weight, rotate)
    x[2, 70] = bad
    out = layer(backend, x, weight, rotate)
    assert out[2].isnan().all()
    assert torch.equal(out[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])


@each_dtype
@each_scheme
def test_a_row_does_not_depend_on_its_neighbours(backend, rotate, dtype):
    if INTERPRETED and rotate:
        pytest.skip("the interpreter's float product is NumPy's, whose order of summing depends on the row")
    x, weight = torch.randn(150, 192).to(dtype), torch.randn(48, 192) / 10
    x[1::2, 5] = 3000
    together = layer(backend, x, weight, rotate)
    for rows in (slice(0, 1), slice(7, 8), slice(3, 20), slice(80, 145)):
        assert torch.equal(layer(backend, x[rows], weight, rotate), together[rows])
