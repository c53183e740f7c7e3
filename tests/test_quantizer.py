"""Quantizing on load and in memory, against the float model."""

import copy
import gc
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import models
from tests.support.oracle import relative_error

each_family = pytest.mark.parametrize("family", models.FAMILIES)
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def changed(float_folder, tmp_path):
    """Loads the float Llama after `change` has had its way with the tensors."""

    def load_changed(change):
        folder = shutil.copytree(float_folder("llama"), tmp_path / "changed")
        tensors = load_file(float_folder("llama") / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=W8A8Config())

    return load_changed


@each_family
def test_every_kind_of_model_stays_close_to_float(family, load, device):
    model = load(family, device_map=device)
    assert all(layer.weight.dtype == torch.int8 for layer in models.int8_layers(model).values())
    assert 0 < relative_error(models.run(model, family), models.run(models.build(family), family)) < 0.03


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "llava"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("rotate", [True, False])
def test_sixteen_bit_models(family, dtype, rotate, load, device):
    model = load(family, rotate, dtype=dtype, device_map=device)
    assert model.dtype == dtype
    assert {layer.weight_scale.dtype for layer in models.int8_layers(model).values()} == {torch.float32}
    assert relative_error(models.run(model, family), models.run(models.build(family), family)) < 0.035


@each_family
def test_in_memory_equals_on_load(family, load):
    model = models.build(family)
    assert hf_w8a8.quantize(model, W8A8Config()) is model
    loaded = load(family)
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert model.config.quantization_config.to_dict() == loaded.config.quantization_config.to_dict()


@pytest.mark.parametrize("family", ["llama", "gpt2", "dinov2", "llava"])
def test_dequantize_gives_a_plain_float_model(family, load, tmp_path):
    model, original = load(family).dequantize(), models.build(family)
    assert [type(module) for module in model.modules()] == [type(module) for module in original.modules()]
    assert 0 < relative_error(models.run(model, family), models.run(original, family)) < 0.02
    model.save_pretrained(tmp_path)
    assert "quantiz" not in (tmp_path / "config.json").read_text()
    reloaded = type(model).from_pretrained(tmp_path)
    assert torch.equal(models.run(reloaded, family), models.run(model, family))
    assert models.int8_layers(hf_w8a8.quantize(model))


def test_to_dtype_keeps_the_model_right(load):
    model = load()
    before = {name: layer.weight_scale.clone() for name, layer in models.int8_layers(model).items()}
    model.to(torch.bfloat16)
    after = {name: layer.weight_scale for name, layer in models.int8_layers(model).items()}
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert relative_error(models.run(model), models.run(models.build())) < 0.03
    assert {parameter.dtype for parameter in model.dequantize().parameters()} == {torch.bfloat16}


def test_dequantize_to_another_dtype(load):
    model = load(dtype=torch.bfloat16).dequantize(torch.float32)
    assert models.run(model).dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cache_implementation": "static"}], ids=str)
def test_generate_follows_the_forward_pass(options, load, device):
    model = load(device_map=device)
    prompt = models.ids(2, 9).to(device)
    output = model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=False, **options)
    uncached = {"num_beams": options.get("num_beams", 1), "use_cache": False}
    assert torch.equal(output, model.generate(prompt, min_new_tokens=5, max_new_tokens=5, do_sample=False, **uncached))
    assert all(layer.weight.dtype == torch.int8 for layer in models.int8_layers(model).values())


def test_a_whole_model_compiles_as_one_graph(load, device):
    model, prompt = load(device_map=device), models.ids(2, 9).to(device)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert relative_error(compiled(prompt, use_cache=False).logits, model(prompt).logits) < 0.01


def test_footprint_and_device_map_count_int8_bytes(load, tmp_path):
    model = load()
    per_layer = (64 + 32 + 32 + 64 + 100 + 100) * (64 + 4) + 64 * (128 + 4) + 4 * (6 * 64 + 100)
    in_float = 4 * (2 * 96 * 64 + 5 * 64) + sum(buffer.nbytes for buffer in model.model.rotary_emb.buffers())
    assert model.get_memory_footprint() == 2 * per_layer + in_float

    # Room for the INT8 model and the one spare layer that accelerate asks for, but not for the float model.
    budget = {"cpu": model.get_memory_footprint() + per_layer + 1024}
    assert budget["cpu"] < models.build().get_memory_footprint()
    assert not any(parameter.is_meta for parameter in load(device_map="auto", max_memory=budget).parameters())
    budget = {"cpu": model.get_memory_footprint() - 1024}
    assert "disk" in load(device_map="auto", max_memory=budget, offload_folder=tmp_path).hf_device_map.values()


def test_float_weights_are_released_one_by_one(load, monkeypatch):
    from hf_w8a8.calibration import recipe

    seen, convert = [], recipe.convert

    def watched(layer, weight, *options):
        assert all(earlier.expired() for earlier in seen)
        seen.append(torch.multiprocessing.reductions.StorageWeakRef(weight.untyped_storage()))
        return convert(layer, weight, *options)

    monkeypatch.setattr(recipe, "convert", watched)
    load(dtype=torch.bfloat16)  # a cast, so that each tensor has a storage of its own
    assert len(seen) == 14


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_float_file_is_let_go(tmp_path):
    models.build().save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config())
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    assert models.int8_layers(model)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", [UP, "model.norm.weight"])
def test_non_finite_weights_are_named(name, bad, changed):
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinite"):
        changed(lambda tensors: tensors[name].view(-1)[5].fill_(bad))

    model = models.build()
    model.get_parameter(name).data.view(-1)[5] = bad
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinite"):
        hf_w8a8.quantize(model)
    assert not models.int8_layers(model)
    assert not hasattr(model.config, "quantization_config")


def test_a_misshapen_float_weight_is_named(changed):
    with pytest.raises(ValueError, match=rf"{UP} has shape \(50, 64\)"):
        changed(lambda tensors: tensors.update({UP: tensors[UP][:50].clone()}))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_codes_without_a_config_are_not_quantized_again(dtype, changed):
    with pytest.raises(ValueError, match=rf"another method \({UP} is {dtype}"):
        changed(lambda tensors: tensors.update({UP: tensors[UP].to(dtype)}))


def test_a_layer_that_the_checkpoint_lacks_is_initialised_in_float(float_folder):
    model = transformers.AutoModel.from_pretrained(float_folder("bert"), quantization_config=W8A8Config())
    assert hf_w8a8.summary(model).layers[-1].reason == "not in the checkpoint"
    assert 0.01 < model.pooler.dense.weight.std() < 0.03


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes", "unheard-of"])
def test_a_checkpoint_of_another_method_is_refused(method, float_folder, tmp_path):
    config_file = shutil.copytree(float_folder("llama"), tmp_path / "other") / "config.json"
    entry = {"quantization_config": {"quant_method": method}}
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | entry))
    with pytest.raises(ValueError, match=rf"another method \({method}\)"):
        AutoModelForCausalLM.from_pretrained(config_file.parent, quantization_config=W8A8Config())


def test_bin_files_and_state_dicts_quantize_too(load, tmp_path):
    original, expected = models.build(), models.run(load())
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    from_bin = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config())
    from_tensors = type(original).from_pretrained(
        None, config=original.config, state_dict=original.state_dict(), quantization_config=W8A8Config()
    )
    assert torch.equal(models.run(from_bin), expected)
    assert torch.equal(models.run(from_tensors), expected)


def test_one_config_serves_several_models_unchanged():
    config = W8A8Config()
    llama, bert = (hf_w8a8.quantize(models.build(family), config) for family in ("llama", "bert"))
    assert config.to_dict() == W8A8Config().to_dict()
    assert llama.config.quantization_config.to_dict()["ignore"] != bert.config.quantization_config.to_dict()["ignore"]


def test_quantize_refuses_what_it_cannot_do(load):
    with pytest.raises(ValueError, match="already quantized"):
        hf_w8a8.quantize(load())
    with pytest.raises(ValueError, match="meta device"):
        hf_w8a8.quantize(models.build().to("meta"))
    with pytest.raises(ValueError, match="float64"):
        hf_w8a8.quantize(models.build().double())
    with pytest.raises(TypeError, match="takes a model, not str"):
        hf_w8a8.quantize("gpt2")
    with pytest.raises(TypeError, match="takes a W8A8Config, not dict"):
        hf_w8a8.quantize(models.build(), {"rotate": False})


def test_a_plain_module_keeps_its_hooks():
    from accelerate.hooks import ModelHook, add_hook_to_module

    original = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64))
    model, calls, x = copy.deepcopy(original), [], torch.randn(4, 64)
    model[0].register_forward_hook(lambda *_: calls.append("hook"))
    add_hook_to_module(model[2], ModelHook())
    assert 0 < relative_error(hf_w8a8.quantize(model)(x), original(x)) < 0.03
    assert calls == ["hook"]
