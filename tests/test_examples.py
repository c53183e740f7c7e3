import re

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_w8a8
from benchmarks.quality import GPT2, plant_outliers
from tests.support import commands, decoders, internlm, internvl
from tests.support.processes import python


@pytest.mark.real_weights
def test_generate_then_again_from_the_saved_model(tmp_path):
    first = python("examples/generate.py", "--save", tmp_path)
    assert "210 of 211 layers in INT8" in first
    assert "Paris" in first
    assert python("examples/generate.py", "--model", tmp_path) == first


@pytest.mark.real_weights
def test_calibrate(tmp_path):
    (tmp_path / "text.txt").write_text(
        "\ufeffThe river rose in spring, and the town moved uphill.\r\n\r\n" * 12, "utf-8"
    )
    folder = tmp_path / "with outliers"
    plant_outliers(AutoModelForCausalLM.from_pretrained(GPT2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    printed = python("examples/calibrate.py", tmp_path / "text.txt", "--model", folder, "--save", tmp_path / "model")
    default, calibrated = (float(line.split()[-1]) for line in printed.splitlines() if line.startswith("KL"))
    assert 0 < calibrated < 0.002 and 0 < default < 0.002 and calibrated != default
    assert '"calibration": true' in (tmp_path / "model" / "config.json").read_text()


@pytest.mark.subprocess
def test_finetune(tmp_path):
    pytest.importorskip("peft")
    (tmp_path / "text.txt").write_text("\ufeff" + "The river rose in spring.\r\n" * 12, "utf-8")
    options = "--model", internlm.write(tmp_path / "model", "internlm2"), "--steps", "12", "--window", "32"
    printed = python("examples/finetune.py", tmp_path / "text.txt", tmp_path / "out", *options)
    before, trained, merged = map(float, re.findall(r"Held-out loss, \w+: (\S+)", printed))
    assert trained < 0.95 * before and merged == pytest.approx(trained, rel=0.01)
    assert (tmp_path / "out" / "adapter" / "adapter_model.safetensors").exists()
    assert hf_w8a8.summary(internlm.load(tmp_path / "out" / "merged")).fusion == "2 of 2"


@pytest.mark.subprocess
@pytest.mark.parametrize("method", ["sft", "dpo", "grpo"])
def test_align(method, tmp_path):
    pytest.importorskip("trl")
    model = decoders.build()
    model.generation_config.eos_token_id = 2
    python(
        "examples/align.py",
        method,
        tmp_path / "out",
        "--model",
        commands.saved(model, tmp_path / "model"),
        "--steps",
        3,
    )
    adapter = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert all(tensor.isfinite().all() and tensor.any() for tensor in adapter.values())


@pytest.mark.real_weights
def test_encode():
    assert 0.998 < float(python("examples/encode.py").split()[-1]) < 1


@pytest.mark.subprocess
def test_embed_images(tmp_path):
    paths = [tmp_path / "wide.png", tmp_path / "square.jpg"]
    internlm.photo(130, 60).save(paths[0])
    internlm.photo(50, 50).save(paths[1])
    folder, result = internvl.write(tmp_path / "model", "qwen2"), tmp_path / "embeddings.safetensors"
    printed = python("examples/embed_images.py", *paths, "--model", folder, "--save", result)
    assert "14 of 14 layers in INT8" in printed and f"{paths[1]}: rows 12 to 16 of 16 x 64" in printed
    assert [load_file(result)[str(path)].shape for path in paths] == [(12, 64), (4, 64)]
