"""What only a GPU can show. tests/ops/test_backends.py holds the kernels' arithmetic."""

import random
import threading

import pytest
import torch
from torch import nn

from hf_w8a8.layers.linear import convert
from hf_w8a8.ops import reference
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8.ops.linear import linear
from tests.ops.test_backends import operands
from tests.support.oracle import relative_error

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def int8_layer(K, N, device="cuda"):
    layer = nn.Linear(K, N, device=device, dtype=torch.bfloat16)
    return convert(layer, layer.weight, rotate=True)


def rows(M, K):
    return torch.randn(M, K, device="cuda", dtype=torch.bfloat16)


def test_layers_run_on_the_kernels():
    assert str(backend_for(torch.device("cuda:0"))).startswith("kernels for sm_")


@pytest.mark.parametrize(("N", "K"), [(4096, 4096), (11008, 3456), (3420, 1168), (1000, 3420), (4096, 11008)])
def test_every_tile_equals_the_definition_at_real_sizes(N, K):
    from hf_w8a8_kernels.gemm.plan import matmul

    for M in (1, 7, 17, 64, 65, 129, 250, 511, 513, 1000, 1100, 1500, 4097):
        arguments = operands(M, N, K, "cuda", torch.bfloat16)
        expected = reference.matmul(*arguments, torch.bfloat16)
        for _ in range(3):  # a race would not show every time
            torch.full_like(expected, torch.nan)  # the allocator hands this block to the kernel next
            assert torch.equal(matmul(*arguments, torch.bfloat16), expected), M


@pytest.mark.parametrize("seed", range(24))
def test_odd_merged_products_equal_the_definition(seed):
    from hf_w8a8_kernels.gemm.plan import project

    pick = random.Random(seed).choice
    dtype, has_addend = [torch.bfloat16, torch.float16, torch.float32][seed % 3], seed % 2 == 0
    for _ in range(4):
        M, K = pick([1, 2, 5, 8, 65, 127, 257, 640, 1153, 2177]), pick([16, 112, 144, 1040, 2064, 4160])
        widths = pick([(1,), (17,), (1001,), (5000,), (64, 8), (1024, 320, 330), (4096, 1024, 1024), (34001,)])
        parts = [operands(1, N, K, "cuda", dtype)[2:] for N in widths]
        codes, scales = operands(M, 1, K, "cuda")[:2]
        addend = torch.randn(M, sum(widths), device="cuda", dtype=dtype) if has_addend else None
        expected = torch.cat([reference.matmul(codes, scales, *part, dtype) for part in parts], -1)
        expected = expected + addend if has_addend else expected
        torch.full_like(expected, torch.nan)
        assert torch.equal(project(codes, scales, parts, dtype, addend), expected), (M, K, widths)


@pytest.mark.parametrize("M", [2049, 2300, 3400])
@pytest.mark.parametrize("one_scale", [False, True])
def test_a_product_that_ends_in_smaller_tiles_equals_the_definition(M, one_scale):
    from hf_w8a8_kernels.gemm import plan as gemm

    codes, scales, *part = operands(M, 4096, 4096, "cuda", torch.bfloat16)
    addend, scales = rows(M, 4096), scales[:1].expand(M, 1) if one_scale else scales
    expected = reference.matmul(codes, scales, *part, torch.bfloat16) + addend
    assert torch.equal(
        gemm.project(codes, scales[0] if one_scale else scales, [part], torch.bfloat16, addend), expected
    )


@pytest.mark.parametrize("M", [5, 300, 4096])
def test_without_nvrtc_the_product_is_the_same(M, monkeypatch):
    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.gemm import plan as gemm

    monkeypatch.setattr(gemm, "plan_gemm", gemm.plan_gemm.__wrapped__)
    monkeypatch.setattr(tiles, "has_nvrtc", lambda capability: False)
    arguments = operands(M, 1000, 1168, "cuda")
    assert torch.equal(gemm.matmul(*arguments, torch.float16), reference.matmul(*arguments, torch.float16))


@pytest.mark.parametrize(
    ("M", "N", "K"),
    [(32769, 65536, 16), (32, 2**26 + 16, 64), (2**19 + 3, 16, 4096), (2, 2**19 + 16, 4096), (70, 2**19 + 16, 4096)],
    ids=["output", "decode output", "input", "decode weight", "weight"],
)
def test_more_than_2_to_the_31_elements(M, N, K):
    if torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() < 14 * 2**30:
        pytest.skip("needs 14 GiB of GPU memory")
    x, weight = rows(M, K), torch.randint(-128, 128, (N, K), dtype=torch.int8, device="cuda")
    weight_scale = torch.rand(N, 1, device="cuda")
    out = linear(x, weight, weight_scale, None, rotate=False)
    corner = reference.matmul(*reference.quantize_rows(x[-2:], False), weight[-16:], weight_scale[-16:], None, x.dtype)
    assert torch.equal(out[-2:, -16:], corner)


@pytest.mark.parametrize("M", [1, 40, 300, 3000])
def test_a_captured_chain_replays_on_new_input(M):
    """Each kernel starts before the last has ended, so a missing wait would show against a synchronized run."""
    chain = nn.Sequential(*(int8_layer(1024, 1024) for _ in range(8)))
    x = rows(M, 1024)
    chain(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(x)
    for _ in range(10):
        expected = x.normal_()
        for layer in chain:
            torch.cuda.synchronize()
            expected = layer(expected)
        graph.replay()
        assert torch.equal(out, expected)
        assert torch.equal(chain(x), expected)


def test_a_weight_that_was_just_written_is_read_whole():
    """The streaming GEMM starts on its weights before the kernel ahead of it has ended."""
    layer, x = int8_layer(4096, 4096), rows(1, 4096)
    layer.bias.zero_()
    expected, results = layer(x), []
    for _ in range(100):
        layer.weight.neg_()
        results.append(layer(x))
    assert torch.equal(torch.stack(results), torch.stack([-expected, expected] * 50))


@pytest.mark.parametrize("M", [1, 200])
def test_another_thread_on_another_stream(M):
    layer, x, results = int8_layer(512, 512), rows(M, 512), []
    expected = layer(x)
    torch.cuda.synchronize()

    def work():
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a launch on the wrong stream would overtake the copy
            results.append(layer(x.clone()).cpu())

    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert torch.equal(results[0], expected.cpu())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("M", [1, 200])
def test_a_layer_on_that_of_two_gpus_which_is_not_current(M):
    layer, x = int8_layer(512, 512), rows(M, 512)
    expected = layer(x)
    assert torch.equal(layer.to("cuda:1")(x.to("cuda:1")).to("cuda:0"), expected)


def test_the_cpu_gives_the_same_answer():
    original = nn.Linear(3420, 1280, dtype=torch.bfloat16)
    weight, x = original.weight, rows(100, 3420)
    layer = convert(original, weight, rotate=True)
    on_cpu = layer(x.cpu())
    assert torch.equal(reference.quantize_weight(weight.cuda(), True)[0].cpu(), layer.weight)
    assert relative_error(layer.cuda()(x), on_cpu) < 5e-4
