"""Adapters whose effect is far above the error of quantization, so that a lost or misread one shows."""

import contextlib
import copy
import functools

import pytest
import torch

import hf_w8a8
from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.folds import folds_of
from hf_w8a8.layers.linear import W8A8Linear
from tests.support import decoders, models, oracle
from tests.support.oracle import relative_error

peft = pytest.importorskip("peft")


def config(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "lora_alpha": 8} | options)


@torch.no_grad()
def disturb(model, adapter="default", seed=1, size=0.05):
    """The same random values for any model of one shape, as if the adapter had been trained."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if adapter in name.split(".") and "ranknum" not in name:  # AdaLoRA does not save that
            noise = size * torch.randn(parameter.shape, generator=generator).to(parameter)
            parameter.copy_(noise if "lora_A" in name or "lora_B" in name else parameter + noise)
    return model


def adapt(model, size=0.05, **options):
    return disturb(peft.get_peft_model(model, config(**options)), size=size).eval()


def twins(family="llama", device="cpu", calibrated=False, **options):
    """A quantized decoder and the float one, which may be passed in place of its family's name."""
    original = (decoders.build(family) if isinstance(family, str) else family).to(device)
    calibration = hf_w8a8.calibrate(original, [models.text()], alpha=0.7) if calibrated else None
    return hf_w8a8.quantize(copy.deepcopy(original), hf_w8a8.W8A8Config(calibration=calibration, **options)), original


@torch.no_grad()
def logits(model, **options):
    return model(input_ids=models.ids(2, 9).to(model.device), **options).logits


def gradients(model, autocast=False):
    ids = models.ids(2, 9).to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model(input_ids=ids, labels=ids).loss
    model.zero_grad()
    loss.backward()
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def gradient_error(ours, original, autocast=False):
    """The largest among the adapter's tensors, against the float model given the same rounding.

    That model gets the weights that our codes stand for, and each of its layers the output that ours gave. Gradients
    then come from PEFT and autograd alone.
    """
    floats, seen = copy.deepcopy(original), {}
    with contextlib.ExitStack() as hooks:
        for name, module in ours.named_modules():
            if isinstance(module, W8A8Linear | W8A8Experts):
                twin = floats.get_submodule(name)
                _take_weights(twin, module)
                hooks.enter_context(module.register_forward_hook(functools.partial(_note_output, seen, name)))
                twin.register_forward_hook(lambda _, __, out, name=name: out + (seen[name] - out).detach())
            elif isinstance(module, Int8Attention):
                hooks.enter_context(
                    module.out_proj.register_forward_pre_hook(functools.partial(_note_input, seen, name))
                )
                twin = floats.get_submodule(name).out_proj
                twin.register_forward_pre_hook(lambda _, x, name=name: x[0] + (seen[name] - x[0]).detach())
        actual = gradients(ours, autocast)
    errors = [relative_error(*pair) for pair in zip(actual, gradients(floats), strict=True)]
    assert errors
    return max(errors)


def _folds(layer):
    return [1.0 if side is None else side.to(layer.weight.device) for side in folds_of(layer) or (None, None)]


def _note_output(seen, name, module, inputs, output):
    seen[name] = output.detach().float() * (_folds(module)[1] if isinstance(module, W8A8Linear) else 1)


def _note_input(seen, name, wrapper, inputs):
    seen[name] = inputs[0].detach().float() * _folds(getattr(wrapper, "base_layer", wrapper))[0]


def _rows(codes, scales, width, rotate):
    values = codes.flatten(0, -2).double() * scales.flatten(0, -2)
    values = torch.from_numpy(oracle.rotated(oracle.as_float64(values))).to(codes.device) if rotate else values
    return values[:, :width].unflatten(0, codes.shape[:-1])


@torch.no_grad()
def _take_weights(twin, module):
    if isinstance(module, W8A8Experts):
        for name, (_, _, width) in module.stack_shapes.items():
            rows = _rows(getattr(module, name), getattr(module, f"{name}_scale"), width, module.rotate)
            rows = rows if name == "down_proj" else rows / getattr(module, "input_divisor", 1)
            getattr(twin, name).copy_(rows.mT if twin.is_transposed else rows)
        return
    inputs, outputs = _folds(module)
    rows = _rows(module.weight, module.weight_scale, module.in_features, module.rotate)
    columns = (rows / getattr(module, "input_divisor", 1) / inputs).T * outputs
    twin.weight.copy_(columns.T if isinstance(twin, torch.nn.Linear) else columns)


def assert_follows(actual, expected, without, share=0.2):
    """Far closer to the float model with the adapter than that is to the one `without`."""
    assert relative_error(actual, expected) < share * relative_error(without, expected)


def snapshot(model):
    """All that a refusal must leave as it was."""
    tensors = {name: (tensor.requires_grad, tensor.nan_to_num().tolist()) for name, tensor in _tensors(model)}
    return tensors, [(name, type(module)) for name, module in model.named_modules()]


def _tensors(model):
    return model.state_dict(keep_vars=True).items()
