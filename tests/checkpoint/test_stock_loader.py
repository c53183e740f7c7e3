"""Without `import hf_w8a8`, a saved model is right or fails loudly."""

import copy

import pytest
import torch
import transformers

from hf_w8a8 import W8A8Config, calibrate, quantize
from hf_w8a8.checkpoint.format import NEEDS_US
from tests.support import models, opt
from tests.support.oracle import relative_error
from tests.support.processes import without
from tests.support.stock import load_elsewhere


def save_all(load, folder, families):
    cases = {}
    for family in families:
        for rotate in (True, False):
            load(family, rotate).save_pretrained(folder / f"{family} {rotate}")
            auto, _, inputs = models.FAMILIES[family]
            cases[f"{family} {rotate}"] = auto.__name__, str(folder / f"{family} {rotate}"), inputs()
    return cases


@pytest.mark.subprocess
def test_with_the_compressed_tensors_library(load, tmp_path):
    pytest.importorskip("compressed_tensors")
    results = load_elsewhere(save_all(load, tmp_path, models.FAMILIES), tmp_path)
    for name, result in results.items():
        family = name.split()[0]
        if isinstance(result, str):
            assert NEEDS_US in result, name
        else:
            assert relative_error(torch.tensor(result), models.run(models.build(family), family)) < 0.04, name
    loaded = {name for name, result in results.items() if not isinstance(result, str)}
    assert {"llama False", "tied_qwen2 False", "bert False"} <= loaded
    assert not any(name.endswith("True") or name.startswith(("gpt2", "mixtral")) for name in loaded)


@pytest.mark.subprocess
def test_calibrated_models_with_the_library(tmp_path):
    pytest.importorskip("compressed_tensors")
    originals = {family: models.build(family) for family in ("llama", "gpt2")} | {"opt": opt.build()}
    cases, expected, inputs = {}, {}, {"input_ids": opt.SAMPLES[0, :, :16]}
    for family, original in originals.items():
        calibration = calibrate(original, opt.SAMPLES[..., :16], 0.5)
        for activations in ("dynamic", "static"):
            config = W8A8Config(rotate=False, activations=activations, calibration=calibration)
            model, name = quantize(copy.deepcopy(original), config), f"{family} {activations}"
            model.save_pretrained(tmp_path / name)
            cases[name], expected[name] = ("AutoModelForCausalLM", str(tmp_path / name), inputs), model(**inputs)[0]
    results = load_elsewhere(cases, tmp_path)
    loaded = {name for name, result in results.items() if not isinstance(result, str)}
    assert loaded == {"llama dynamic", "llama static", "opt dynamic"}
    assert all(relative_error(torch.tensor(results[name]), expected[name]) < 0.04 for name in loaded)
    assert all(NEEDS_US in results[name] for name in results.keys() - loaded)


@pytest.mark.subprocess
def test_under_another_class_with_the_library(load, float_folder, tmp_path):
    pytest.importorskip("compressed_tensors")
    config = W8A8Config("layers.0.mlp", rotate=False)
    transformers.AutoModel.from_pretrained(float_folder("tied_qwen2"), quantization_config=config).save_pretrained(
        tmp_path / "base"
    )
    load("tied_qwen2", False, "layers.0.mlp").save_pretrained(tmp_path / "whole")
    cases = {
        "base": ("AutoModel", str(tmp_path / "whole"), models.text()),
        "whole": ("AutoModelForCausalLM", str(tmp_path / "base"), models.text()),
    }
    results, original = load_elsewhere(cases, tmp_path), models.build("tied_qwen2")
    assert relative_error(torch.tensor(results["base"]), models.run(original.model)) < 0.04
    assert relative_error(torch.tensor(results["whole"]), models.run(original)) < 0.04


@pytest.mark.subprocess
def test_without_the_library(load, tmp_path):
    results = load_elsewhere(save_all(load, tmp_path, ["llama", "gpt2"]), tmp_path, without("compressed_tensors"))
    assert [result.split(":")[0] for result in results.values()] == ["ImportError"] * 4


def test_the_library_reads_our_description_of_the_rotation(load):
    transform = pytest.importorskip("compressed_tensors.transform")
    entry = load().config.quantization_config.to_dict()
    (scheme,) = transform.TransformConfig.model_validate(entry["transform_config"]).config_groups.values()
    assert (scheme.type, scheme.head_dim, scheme.randomize) == ("hadamard", 64, False)


def test_checkpoints_of_others_still_reach_the_stock_quantizer(load):
    pytest.importorskip("compressed_tensors")
    entry = load(rotate=False).config.quantization_config.to_dict()
    del entry["hf_w8a8"]
    merged = transformers.quantizers.AutoHfQuantizer.merge_quantization_configs(entry, None)
    assert type(merged) is transformers.CompressedTensorsConfig
