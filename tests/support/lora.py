"""Adapters whose effect is far above the error of quantization, so that a lost or misread one shows."""

import copy

import pytest
import torch

import hf_w8a8
from tests.support import decoders, models
from tests.support.oracle import relative_error

peft = pytest.importorskip("peft")


def config(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, "lora_alpha": 8} | options)


@torch.no_grad()
def disturb(model, adapter="default", seed=1, size=0.05):
    """The same random values for any model of one shape, as if the adapter had been trained."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(model.named_parameters()):
        if adapter in name.split("."):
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


def assert_follows(actual, expected, without, share=0.2):
    """Far closer to the float model with the adapter than that is to the one `without`."""
    assert relative_error(actual, expected) < share * relative_error(without, expected)


def snapshot(model):
    """All that a refusal must leave as it was."""
    tensors = {name: (tensor.requires_grad, tensor.nan_to_num().tolist()) for name, tensor in _tensors(model)}
    return tensors, [(name, type(module)) for name, module in model.named_modules()]


def _tensors(model):
    return model.state_dict(keep_vars=True).items()
