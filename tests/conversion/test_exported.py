"""`quantize --format compressed-tensors` against `export` of a model that was quantized on load."""

import json

import pytest
import transformers as t

from hf_w8a8 import W8A8Config, calibrate, export
from tests.support.converting import assert_same_tensors, invoke, refusal, stored

TEXT = " ".join(str(number * 7 % 90) for number in range(150))


@pytest.mark.filterwarnings("ignore:This export is rotated")
@pytest.mark.parametrize(
    ("family", "flags", "options"),
    [
        ("tied_qwen2", [], {"rotate": False}),
        ("mixtral", [], {"rotate": False}),
        ("falcon", ["--calibration-text"], {"rotate": False}),
        ("llama", ["--activations=static", "--calibration-text"], {"rotate": False, "activations": "static"}),
        ("llama", ["--rotate", "--keep-float=down_proj"], {"modules_to_not_convert": ["down_proj"]}),
    ],
)
def test_the_same_files(family, flags, options, source_of, tmp_path):
    source, out, expected = source_of(family), tmp_path / "out", tmp_path / "expected"
    if is_calibrated := "--calibration-text" in flags:
        (text := tmp_path / "text.txt").write_text(TEXT)
        flags = [*flags, text]
        calibration = calibrate(t.AutoModelForCausalLM.from_pretrained(source), TEXT, folded_only=True)
        options = options | {"calibration": calibration}
    done = invoke(source, out, "--format", "Compressed-Tensors", "--device=cpu", "--json", *flags)
    assert json.loads(done.stdout)["format"] == "compressed-tensors"
    assert ("Add --calibration-text" in done.stderr) == (not is_calibrated and "--rotate" not in flags)

    export(t.AutoModelForCausalLM.from_pretrained(source, quantization_config=W8A8Config(**options)), expected)
    assert_same_tensors(stored(out), stored(expected))
    assert json.loads((out / "config.json").read_text()) == json.loads((expected / "config.json").read_text())
    card = (out / "README.md").read_text()
    assert "vLLM" in card and ("SGLang fails" in card) == ("--rotate" in flags)


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_refusal_comes_before_any_weight_is_read(calibrated, source_of, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_w8a8.conversion.source.Source.read", lambda *_: pytest.fail("Weights were read."))
    (text := tmp_path / "text.txt").write_text(TEXT)
    flags = ["--format=compressed-tensors", "--rotate", *["--calibration-text", text] * calibrated]
    message = refusal(source_of("tied_qwen2"), tmp_path / "out", *flags)
    assert "without bias" in message and "--no-rotate" in message and not (tmp_path / "out").exists()
