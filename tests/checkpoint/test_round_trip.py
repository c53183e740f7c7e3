from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import hub, models
from tests.support.oracle import relative_error
from tests.support.processes import python

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("family", models.FAMILIES)
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_reload_is_bit_identical(family, shard_size, load, device, tmp_path):
    model = load(family, dtype=torch.bfloat16, device_map=device)
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    assert (tmp_path / "model.safetensors.index.json").exists() == (shard_size == "20KB")

    auto = models.FAMILIES[family].auto
    reloaded, info = auto.from_pretrained(tmp_path, device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(models.run(reloaded, family), models.run(model, family))
    assert hf_w8a8.summary(reloaded) == hf_w8a8.summary(model)


@pytest.mark.parametrize("family", ["llama", "gpt2", "dinov2", "llava", "split_qkv"])
def test_a_model_quantized_in_memory_survives_two_saves(family, tmp_path):
    model = reloaded = hf_w8a8.quantize(models.build(family), W8A8Config(rotate=False))
    for folder in ("first", "second"):
        reloaded.save_pretrained(tmp_path / folder)
        reloaded = type(model).from_pretrained(tmp_path / folder)
    assert torch.equal(models.run(reloaded, family), models.run(model, family))


def test_tensors_on_disk(load, tmp_path):
    load("tied_qwen2", dtype=torch.bfloat16).save_pretrained(tmp_path)
    stored = {name: (t.dtype, tuple(t.shape)) for name, t in load_file(tmp_path / "model.safetensors").items()}
    assert stored["model.layers.0.mlp.down_proj.weight"] == (torch.int8, (64, 128))
    assert stored["model.layers.0.mlp.down_proj.weight_scale"] == (torch.float32, (64, 1))
    assert stored["model.layers.0.self_attn.q_proj.bias"] == (torch.bfloat16, (64,))
    assert "lm_head.weight" not in stored


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_saved_on_one_device_and_loaded_on_another(source, target, load, tmp_path):
    model = load(device_map=source)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=target)
    assert relative_error(models.run(reloaded), models.run(model)) < 0.005


@pytest.mark.parametrize("family", ["llama", "llava", "t5"])
def test_reload_in_another_dtype(family, load, float_folder, tmp_path):
    load(family).save_pretrained(tmp_path)
    auto = models.FAMILIES[family].auto
    model = auto.from_pretrained(tmp_path, dtype=torch.float16)
    expected = load(family, dtype=torch.float16).state_dict()
    assert {k: v.dtype for k, v in model.state_dict().items()} == {k: v.dtype for k, v in expected.items()}
    assert relative_error(models.run(model, family), models.run(models.build(family), family)) < 0.03


def test_reload_under_another_class(load, tmp_path):
    model = load(modules_to_not_convert=["layers.0.mlp"])
    model.save_pretrained(tmp_path)
    base = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(models.run(base), models.run(model.model))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert torch.equal(models.run(classifier.model), models.run(model.model))
    assert classifier.score.weight.dtype == torch.float32


def test_a_class_that_reads_a_saved_int8_weight_gets_it_in_float(load, tmp_path):
    class Reader(transformers.LlamaForCausalLM):
        def projection(self):
            return self.model.layers[0].mlp.up_proj.weight

    load().save_pretrained(tmp_path)
    model = Reader.from_pretrained(tmp_path)
    assert relative_error(model.projection(), models.build().model.layers[0].mlp.up_proj.weight) < 0.01
    assert len(models.int8_layers(model)) == 13


@pytest.mark.parametrize("skipped", [[], ["vision_model"]])
def test_a_tower_loads_alone_from_the_whole_checkpoint(skipped, tmp_path):
    config = transformers.CLIPConfig(text_config=models.TEXT, vision_config=models.IMAGES)
    model = hf_w8a8.quantize(transformers.CLIPModel(config).eval(), W8A8Config(skipped))
    model.save_pretrained(tmp_path)
    tower = transformers.CLIPVisionModel.from_pretrained(tmp_path)
    assert torch.equal(models.run(tower, "vit"), model.vision_model(**models.image())[0])


def test_a_part_that_is_saved_alone_reloads(load, tmp_path):
    part = load("llava").model.language_model
    part.save_pretrained(tmp_path)
    assert torch.equal(models.run(transformers.AutoModel.from_pretrained(tmp_path)), models.run(part))


def test_saved_options_win_over_passed_ones(load, tmp_path, recwarn):
    model = load(rotate=False)
    model.save_pretrained(tmp_path)
    reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config())
    assert torch.equal(models.run(reloaded), models.run(model))
    assert not [warning for warning in recwarn if "quantiz" in str(warning.message)]
    with pytest.warns(UserWarning, match="options it was saved with apply"):
        reloaded = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config("mlp"))
    assert torch.equal(models.run(reloaded), models.run(model))


@pytest.mark.parametrize(("family", "offloaded"), [("llama", "model.layers.1"), ("gpt2", "transformer.h.1")])
def test_a_saved_model_can_be_offloaded_to_disk(family, offloaded, load, device, tmp_path):
    model = load(family, device_map=device, fuse=False)  # an offloaded layer runs unfused, which rounds otherwise
    model.save_pretrained(tmp_path / "saved")
    base, stack, _ = offloaded.split(".")
    resident = [f"{base}.{name}" for name, _ in model.base_model.named_children() if name != stack]
    placement = dict.fromkeys([*resident, f"{base}.{stack}.0", "lm_head"], 0 if device == "cuda" else device)
    reloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "saved", device_map=placement | {offloaded: "disk"}, offload_folder=tmp_path / "offload"
    )
    assert torch.equal(models.run(reloaded, family), models.run(model, family))
    assert hf_w8a8.summary(reloaded).layers[-2].path.endswith("offloaded")
    with pytest.raises(ValueError, match="offloaded"):
        reloaded.dequantize()


@pytest.mark.subprocess
def test_push_to_hub_and_load_from_it(float_folder, tmp_path):
    code = """
import sys, torch, hf_w8a8
from transformers import AutoModelForCausalLM
from tests.support import models
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=hf_w8a8.W8A8Config())
model.push_to_hub("team/model", max_shard_size="60KB")
print(torch.equal(models.run(AutoModelForCausalLM.from_pretrained("team/model")), models.run(model)))
"""
    with hub.serve() as server:
        isolated = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "stand-in"}
        online = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        assert python("-c", code, float_folder("llama"), **isolated, **online).strip() == "True"
    assert {"README.md", "config.json", "model.safetensors.index.json"} < server.files.keys()
    assert b'"hf_w8a8"' in server.files["config.json"]
    assert b"from_pretrained('team/model'" in server.files["README.md"]


@pytest.mark.parametrize(
    "name",
    [
        "v1-llama-rotated",
        "v1-gpt2-plain",
        "v1-dinov2-rotated",
        "v2-gpt2-static",
        "v2-opt-all-int8",
        "v3-qwen3-moe",
        "v4-qwen3-moe-smoothed",
        "v4-llama-folded",
    ],
)
def test_released_checkpoints_still_open(name, device):
    """These folders are never written again. A new format version adds its own."""
    folder = RELEASED / name
    model_class = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, info = model_class.from_pretrained(folder, device_map=device, output_loading_info=True)
    assert not any(info.values())
    inputs = load_file(folder / "expected.safetensors", device=device)
    quantized, of_float_model = inputs.pop("output"), inputs.pop("float_output")
    with torch.no_grad():
        output = model(**inputs)[0]
    assert relative_error(output, quantized) < 0.004
    assert relative_error(output, of_float_model) < 0.03


def test_experts_whose_scales_were_saved_without_their_last_axis(load, tmp_path):
    """As hf_w8a8 0.1 wrote them on transformers 5.21 and 5.22."""
    model, file = load("mixtral"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert {tensor.ndim for name, tensor in tensors.items() if ".experts." in name and "divisor" not in name} == {2}
    save_file({name: tensor.squeeze() if ".experts." in name else tensor for name, tensor in tensors.items()}, file)
    assert torch.equal(models.run(AutoModelForCausalLM.from_pretrained(tmp_path)), models.run(model))
