"""In training, a plain adapter is one operation with its layer. The reference is PEFT's code, which evaluation runs."""

import copy

import pytest
import torch
from torch import nn

import hf_w8a8
from tests.support.lora import config, disturb, peft
from tests.support.oracle import relative_error


def adapted(device, **options):
    model = hf_w8a8.quantize(nn.Sequential(nn.Linear(200, 72, device=device)))
    model = peft.get_peft_model(model, config(target_modules=["0"], **options))
    return disturb(model).base_model.model[0]


def step(layer, x, autocast=False):
    """The result and all gradients, and the last operation."""
    x = x.clone().requires_grad_()
    torch.manual_seed(1)
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = layer(x)
    trained = [each for each in layer.parameters() if each.requires_grad]
    values = out.detach(), *torch.autograd.grad(out.float().square().sum(), [x, *trained])
    return values, out.grad_fn.name()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_it_gives_pefts_results_and_gradients(autocast, dropout, device):
    layer, x = adapted(device, lora_dropout=dropout, bias="all").train(), torch.randn(3, 7, 200, device=device)
    if autocast and dropout:  # the same seed drops other values in another dtype
        layer.lora_dropout.eval()
    ours, last = step(layer, x, autocast)
    layer.training = False
    theirs, other = step(layer, x, autocast)
    assert last == "_DifferentiableBackward" != other and len(ours) == 5
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.dtype == expected.dtype and relative_error(actual, expected) < (0.01 if autocast else 1e-5)


def test_a_second_derivative_is_pefts():
    layer, x, results = adapted("cpu"), torch.randn(5, 200, requires_grad=True), []
    trained = [x, layer.lora_A.default.weight, layer.lora_B.default.weight]
    for layer.training in (True, False):
        first = torch.autograd.grad(layer(x).square().sum(), trained, create_graph=True)
        results.append(torch.autograd.grad(sum(each.square().sum() for each in first), trained))
    assert max(map(relative_error, *results)) < 1e-5


@pytest.mark.parametrize("part", ["base_layer", "lora_A.default", "lora_B.default"])
@pytest.mark.parametrize("kind", ["forward", "full_backward"])
def test_a_hook_on_a_part_sees_what_peft_shows_it(part, kind):
    layer, shapes = adapted("cpu").train(), []
    register = getattr(layer.get_submodule(part), f"register_{kind}_hook")
    register(lambda module, inputs, outputs: shapes.append(inputs[0].shape[:2]))
    step(layer, torch.randn(3, 7, 200))
    assert shapes == [(3, 7)]


def test_a_float32_adapter_keeps_its_precision_without_autocast():
    layer, x = adapted("cpu").train(), torch.randn(3, 7, 200, dtype=torch.bfloat16)
    torch.testing.assert_close(step(layer, x)[0], step(copy.deepcopy(layer).eval(), x)[0], rtol=0, atol=0)


def test_a_patch_of_pefts_layer_is_not_skipped(monkeypatch):
    layer, x = adapted("cpu").train(), torch.randn(2, 200)
    monkeypatch.setattr(peft.tuners.lora.Linear, "forward", lambda self, x: x)
    assert layer(x) is x
