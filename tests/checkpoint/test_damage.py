"""A damaged checkpoint fails with its cause."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_w8a8 import W8A8Config
from tests.support import models

LAYER = "model.layers.1.self_attn.q_proj"
WEIGHT, SCALE, BIAS = (f"{LAYER}.{name}" for name in ("weight", "weight_scale", "bias"))


@pytest.fixture
def saved(load, tmp_path):
    load("tied_qwen2").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({SCALE: None}, f"{SCALE} is missing"),
        ({WEIGHT: None}, f"{WEIGHT} is missing"),
        ({BIAS: None}, f"{BIAS} is missing"),
        ({WEIGHT: None, SCALE: None}, f"{WEIGHT} is missing"),
        ({SCALE: torch.ones(64)}, rf"{SCALE} should be float32 of shape \(64, 1\)"),
        ({SCALE: torch.ones(1, 1)}, rf"{SCALE} should be float32 of shape \(64, 1\)"),
        ({SCALE: torch.ones(64, 1).half()}, f"{SCALE} should be float32"),
        ({SCALE: torch.full((64, 1), torch.nan)}, f"{SCALE} holds NaN"),
        ({WEIGHT: torch.ones(64, 64)}, f"{WEIGHT} has a scale, so it should be int8"),
        ({WEIGHT: torch.ones(64, 128, dtype=torch.int8)}, rf"{WEIGHT} has shape \(64, 128\)"),
    ],
)
def test_damaged_tensors(changes, cause, saved):
    file = saved / "model.safetensors"
    tensors = load_file(file) | changes
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(ValueError, match=cause):
        AutoModelForCausalLM.from_pretrained(saved)


@pytest.mark.parametrize("kept", [0, 100, -100])
@pytest.mark.parametrize("quantized", [True, False])
def test_a_truncated_file(kept, quantized, load, tmp_path):
    (load() if quantized else models.build()).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(OSError, match=r"model\.safetensors\. It may be truncated"):
        AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config())


@pytest.mark.parametrize(
    ("marker", "cause"),
    [
        ({"format_version": 5, "rotate": True, "later": 1}, "format version 5.*Upgrade hf_w8a8"),
        ({"format_version": 1}, "damaged"),
        ({"rotate": True}, "damaged"),
        (None, "damaged"),
    ],
)
def test_a_newer_or_damaged_format_entry(marker, cause, saved):
    config = json.loads((saved / "config.json").read_text())
    config["quantization_config"]["hf_w8a8"] = marker
    (saved / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        AutoModelForCausalLM.from_pretrained(saved)


def test_a_quantized_config_over_float_files(load, float_folder):
    with pytest.raises(ValueError, match="hold no INT8 layer"):
        AutoModelForCausalLM.from_pretrained(float_folder("llama"), config=load().config)
