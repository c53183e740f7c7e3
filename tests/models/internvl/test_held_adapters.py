"""Checkpoints that hold PEFT's LoRA layers unmerged, as the authors' training code saves them."""

import json

import pytest
import torch
import transformers as t
from safetensors.torch import load_file

import hf_w8a8
from tests.models.internvl.test_loading import run
from tests.support import converting, lora
from tests.support.internlm import edited, load
from tests.support.lora import peft
from tests.support.oracle import relative_error

TARGETS = {
    "use_llm_lora": ("language_model", ["wqkv", "wo", "w1", "w2", "w3", "q_proj", "k_proj", "down_proj"]),
    "use_backbone_lora": ("vision_model", ["attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"]),
}


def trained(folder, target, fields, **changes):
    """The checkpoint, and what PEFT computes from it."""
    model = load(folder)
    for name, modules in map(TARGETS.get, fields):
        setattr(model, name, peft.get_peft_model(getattr(model, name), lora.config(target_modules=modules)))
    tensors = {name: each.clone() for name, each in lora.disturb(model, size=0.1).state_dict().items()}
    tensors = dict.fromkeys(load_file(folder / "model.safetensors")) | tensors | changes
    return edited(folder, target, tensors, **dict.fromkeys(fields, 4)), run(model.eval())


@pytest.mark.parametrize(
    ("kind", "fields"), [("internlm2", ["use_llm_lora"]), ("qwen2", list(TARGETS)), ("llama", ["use_backbone_lora"])]
)
def test_they_are_merged_as_they_load(folder_of, kind, fields, tmp_path):
    folder, expected = trained(folder_of(kind), tmp_path / "trained", fields)
    model, info = load(folder, output_loading_info=True)
    assert not any(info.values())
    assert relative_error(run(model), expected) < 1e-5 < 0.05 < relative_error(run(load(folder_of(kind))), expected)

    model.save_pretrained(tmp_path / "merged")
    assert not any(map(json.loads((tmp_path / "merged/config.json").read_text()).get, TARGETS))
    assert torch.equal(run(load(folder, {})), run(load(tmp_path / "merged", {})))


def test_the_command_converts_them(folder_of, tmp_path):
    folder, _ = trained(folder_of("internlm2"), tmp_path / "trained", list(TARGETS))
    converting.quantize(folder, tmp_path / "int8")
    converting.assert_as_on_load(folder, tmp_path / "int8", hf_w8a8.W8A8Config(), t.AutoModel)


def test_they_can_be_offloaded(folder_of, tmp_path):
    folder, expected = trained(folder_of("internlm2"), tmp_path / "trained", list(TARGETS))
    places = {"vision_model": "disk", "mlp1": "cpu", "language_model": "disk"}
    assert relative_error(run(load(folder, device_map=places, offload_folder=tmp_path)), expected) < 1e-5


@pytest.mark.parametrize(("half", "message"), [(None, r"holds .*wo\.lora_B"), (torch.ones(3, 3), "does not fit it")])
def test_a_damaged_adapter_is_refused(folder_of, half, message, tmp_path):
    key = "language_model.base_model.model.model.layers.0.attention.wo.lora_A.default.weight"
    with pytest.raises(ValueError, match=message):
        load(trained(folder_of("internlm2"), tmp_path / "trained", ["use_llm_lora"], **{key: half})[0])
