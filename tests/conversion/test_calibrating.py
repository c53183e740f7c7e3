"""Calibration from the files against `calibrate` on the model in memory."""

import pytest
import torch
import transformers as t

from hf_w8a8 import W8A8Config, calibrate
from hf_w8a8.layers.folds import folds_of
from tests.support import internlm, models
from tests.support.converting import assert_as_on_load, quantize, refusal
from tests.support.oracle import relative_error

TEXT = " ".join(str(number * 7 % 90) for number in range(150)) + "\n3 4 5"


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "text.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n")
    return file


@pytest.mark.parametrize(
    ("family", "flags", "options"),
    [
        ("llama", ["--no-rotate"], {"rotate": False}),
        (
            "gpt2",
            ["--quantize-lm-head", "--activations", "Static"],
            {"quantize_lm_head": True, "activations": "static"},
        ),
        ("opt", ["--no-rotate", "--activations", "static"], {"rotate": False, "activations": "static"}),
        ("mixtral", [], {}),
        ("split_qkv", [], {}),
    ],
)
def test_text(family, flags, options, source_of, text, tmp_path):
    source, auto = source_of(family), models.FAMILIES[family].auto
    quantize(source, tmp_path / "out", "--calibration-text", text, "--device=cpu", "--max-shard-size=50KB", *flags)
    config = W8A8Config(calibration=calibrate(auto.from_pretrained(source), TEXT), **options)
    converted, on_load = assert_as_on_load(source, tmp_path / "out", config, auto)
    folds = [[folds_of(module) for module in model.modules()] for model in (converted, on_load)]  # adapters need them
    torch.testing.assert_close(*folds, rtol=0, atol=0)
    assert family != "llama" or any(folds[0])


def test_a_tower_that_text_cannot_reach_must_be_named(text, tmp_path):
    source = internlm.write(tmp_path / "float", "vl")
    arguments = source, tmp_path / "out", "--calibration-text", text, "--device=cpu"
    assert "never reached" in refusal(*arguments) and "--keep-float" in refusal(*arguments)
    quantize(*arguments, "--keep-float", "vit,vision_proj")
    calibration = calibrate(internlm.load(source), TEXT, modules_to_not_convert=["vit", "vision_proj"])
    assert_as_on_load(source, tmp_path / "out", W8A8Config(["vit", "vision_proj"], calibration=calibration))


def test_saved_calibrations(source_of, tmp_path):
    source, model = source_of("llama"), models.build("llama")
    calibrate(model, models.ids(2, 30)).save(tmp_path / "ours.safetensors")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)}
    torch.save({name: torch.rand(layer.in_features) for name, layer in layers.items()}, tmp_path / "ranges.pt")
    for file in (tmp_path / "ours.safetensors", tmp_path / "ranges.pt"):
        quantize(source, tmp_path / file.stem, "--calibration", file)
        assert_as_on_load(source, tmp_path / file.stem, W8A8Config(calibration=file))

    with torch.no_grad():
        model.model.layers[1].mlp.up_proj.weight.mul_(2)
    model.save_pretrained(source)
    assert "of another model" in refusal(source, tmp_path / "out", "--calibration", tmp_path / "ours.safetensors")


@pytest.mark.gpu
def test_calibrating_on_a_gpu(source_of, text, tmp_path):
    source = source_of("llama")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    quantize(source, tmp_path / "out", "--calibration-text", text)
    assert torch.cuda.max_memory_allocated() > before
    converted = t.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert converted.config.quantization_config.calibration
    assert relative_error(models.run(converted), models.run(models.build("llama"))) < 0.03
