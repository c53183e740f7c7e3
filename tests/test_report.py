import pytest
import torch

import hf_w8a8
from tests.support import models


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_bytes_are_those_of_the_two_models(family, load):
    model = load(family, dtype=torch.bfloat16)
    original = type(model).from_pretrained(model.name_or_path, dtype=torch.bfloat16)
    result = hf_w8a8.summary(model)
    assert result.bytes_before == original.get_memory_footprint()
    assert result.bytes_after == model.get_memory_footprint()


def test_the_table_groups_layers_and_names_the_path(load, device):
    lines = str(hf_w8a8.summary(load(device_map=device))).splitlines()
    assert lines[0].startswith("LlamaForCausalLM: 14 of 15 layers in INT8")
    assert len(lines) == 1 + 7 + 1 + 4 + (device == "cuda")
    assert "2 x model.layers.*.self_attn.q_proj" in lines[1]
    assert ("INT8   cpu: " if device == "cpu" else "INT8   cuda:0: kernels for sm_") in lines[1]
    assert lines[8].endswith("float  output head")
    graphs = "none (the kernels do not run on cpu)" if device == "cpu" else "captured on first use"
    assert lines[9] == "Smoothing: 14 of 14 INT8 modules, from random tokens"
    assert lines[10:13] == ["Fused blocks: 2 of 2", "KV cache: float", f"CUDA graphs: {graphs}"]


def test_a_float_model_has_a_summary_too():
    result = hf_w8a8.summary(models.build())
    assert result.bytes_before == result.bytes_after
    assert {layer.reason for layer in result.layers} == {"not quantized"}
