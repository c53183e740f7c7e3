import copy
import pickle

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_w8a8.layers.linear import convert, restore
from hf_w8a8.ops import linear as operation
from hf_w8a8.ops.reference import MAX_WIDTH
from tests.support.oracle import relative_error


def pair(K=100, N=48, device="cpu", dtype=torch.float32, rotate=True):
    original = nn.Linear(K, N, device=device, dtype=dtype)
    return original, convert(copy.deepcopy(original), original.weight, rotate)


@pytest.mark.parametrize("K", [576, 3420, 3584, 4304])
def test_any_width_is_rotated_and_comes_back(K, device):
    original, layer = pair(K, device=device)
    x = torch.randn(2, 3, K, device=device)
    assert layer.weight.shape == (48, -(-K // 64) * 64)
    assert relative_error(layer(x), original(x)) < 0.015
    restore(layer, torch.float32)
    assert type(layer) is nn.Linear
    assert relative_error(layer.weight, original.weight) < 0.012


def test_rotation_tames_outlier_channels(device):
    x = torch.randn(64, 512, device=device)
    x[:, [3, 200]] *= 80
    errors = {}
    for rotate in (True, False):
        original, layer = pair(512, device=device, rotate=rotate)
        errors[rotate] = relative_error(layer(x), original(x))
    assert errors[True] < errors[False] / 2.5


def test_conv1d_is_transposed_both_ways():
    original, x = Conv1D(nf=30, nx=100), torch.randn(4, 100)
    layer = convert(copy.deepcopy(original), original.weight, rotate=False)
    assert layer.weight.shape == (30, 100)
    assert relative_error(layer(x), original(x)) < 0.015
    restore(layer, torch.float32)
    assert type(layer) is Conv1D
    assert relative_error(layer(x), original(x)) < 0.01


@pytest.mark.parametrize("shape", [(100,), (0, 100), (2, 0, 100), (2, 3, 4, 100)])
def test_leading_dimensions_are_kept(shape, device):
    with torch.no_grad():
        assert pair(device=device)[1](torch.randn(shape, device=device)).shape == (*shape[:-1], 48)


@pytest.mark.parametrize("cast", ["half", "bfloat16", "type"])
def test_casting_leaves_codes_and_scales_alone(cast):
    _, layer = pair()
    weight, scale = layer.weight.clone(), layer.weight_scale.clone()
    layer.type(torch.float16) if cast == "type" else getattr(layer, cast)()
    torch.testing.assert_close((layer.weight, layer.weight_scale), (weight, scale), rtol=0, atol=0)
    assert layer.bias.element_size() == 2


def test_float_weights_cannot_be_loaded_into_codes():
    original, layer = pair(64)
    with pytest.raises(TypeError, match="dequantize"):
        layer.load_state_dict(original.state_dict(), strict=False)


def test_copies_and_pickles_run_the_same():
    layer, x = pair()[1], torch.randn(3, 100)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    assert torch.equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


@torch.no_grad()
def test_bad_input_names_its_cause(device):
    _, layer = pair(device=device)
    x = torch.randn(2, 100, device=device)
    with pytest.raises(ValueError, match="100 features, but the input has 128"):
        layer(torch.randn(2, 128, device=device))
    with pytest.raises(TypeError, match=r"not torch\.int8"):
        layer(x.to(torch.int8))
    with pytest.raises(RuntimeError, match="its weight is on meta"):
        copy.deepcopy(layer).to("meta")(x)
    layer.weight_scale = layer.weight_scale[:5]
    with pytest.raises(TypeError, match=r"scale of shape \(48, 1\)"):
        layer(x)


def test_a_width_whose_sum_could_wrap_is_refused():
    K = MAX_WIDTH + 64
    with pytest.raises(ValueError, match="at most 131072"):
        operation.linear(torch.ones(1, K), torch.ones(1, K, dtype=torch.int8), torch.ones(1, 1), None, True)


def test_autocast_sets_the_dtype_as_for_a_float_layer(device):
    (original, layer), x = pair(device=device), torch.randn(5, 100, device=device)
    with torch.autocast(device, torch.bfloat16):
        out = layer(x)
        assert out.dtype == original(x).dtype == torch.bfloat16
    assert torch.equal(out, layer(x.bfloat16()))


def test_gradients_are_those_of_the_float_layer(device):
    gradients = []
    upstream = torch.randn(2, 5, 48, device=device)
    for module in pair(device=device):
        x = torch.ones(2, 5, 100, device=device, requires_grad=True)
        gradients.append(torch.autograd.grad(module(x), (x, module.bias), upstream))
    assert relative_error(gradients[1][0], gradients[0][0]) < 0.012
    assert relative_error(gradients[1][1], gradients[0][1]) < 1e-6


def test_the_operator_keeps_torchs_rules(device):
    _, layer = pair(device=device)
    x = torch.randn(3, 100, device=device, requires_grad=True)
    torch.library.opcheck(torch.ops.hf_w8a8.linear.default, (x, layer.weight, layer.weight_scale, layer.bias, True))


@torch.no_grad()
def test_compiles_as_one_graph_for_any_number_of_rows(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    torch.compiler.reset()
    _, layer = pair(1024, 1024, device, torch.bfloat16)
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, fullgraph=True, backend=counter)
    for M in (1, 16, 17, 64, 65, 300):
        x = torch.randn(M, 1024, device=device, dtype=torch.bfloat16)
        assert torch.equal(compiled(x), layer(x))
    assert counter.frame_count == 2  # one row, then any number


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_tracing_records_the_product():
    _, layer = pair()
    traced, x = torch.jit.trace(layer, torch.randn(2, 100)), torch.randn(2, 100)
    assert torch.equal(traced(x), layer(x))
