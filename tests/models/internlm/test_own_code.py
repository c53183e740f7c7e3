"""A folder's own code runs once it is ported. Else our classes do, and say so."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModel, dynamic_module_utils

from hf_w8a8.fallback import log_once
from tests.support.internlm import edited, load, tokenizer_of

CONFIG = """
import transformers
class InternLM2Config(transformers.PreTrainedConfig):
    model_type = "internlm2"
"""
MODEL = """
import torch, transformers
from .c import InternLM2Config
class InternLM2ForCausalLM(transformers.PreTrainedModel):
    config_class = InternLM2Config
    def __init__(self, config):
        super().__init__(config)
        self.body = torch.nn.Linear(64, 64, bias=False)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.post_init()
    def length(self, past_key_values):
        return past_key_values.get_seq_length()
"""
TOKENIZER = """
from hf_w8a8.remote_code.internlm.tokenizer import InternLMTokenizer
class InternLM2Tokenizer(InternLMTokenizer):
    pass
"""
UNPORTED = MODEL.replace("past_key_values.get_seq_length()", "past_key_values[0][0].shape[2]")


@pytest.fixture
def write(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path.parent / "modules"))
    log_once.cache_clear()

    def with_code(model, tensors=None, **fields):
        folder = edited(
            folder_of("internlm2"), tmp_path / tmp_path.name, tensors, attn_implementation="eager", **fields
        )
        for name, text in {"c": CONFIG, "m": model, "t": TOKENIZER}.items():
            (folder / f"{name}.py").write_text(text)
        return folder

    return with_code


def is_own(item):
    return type(item).__module__.startswith("transformers_modules.")


def test_ported_code_runs_also_once_it_is_quantized_and_saved(write, tmp_path, caplog):
    folder = write(MODEL, {"body.weight": torch.eye(64)})
    model = load(folder, {})
    assert is_own(model) and is_own(tokenizer_of(folder)) and model.body.weight.dtype == torch.int8
    assert is_own(AutoConfig.from_pretrained(folder, trust_remote_code=True)) and "in place of" not in caplog.text
    model.save_pretrained(tmp_path / "saved")
    assert is_own(load(tmp_path / "saved"))


@pytest.mark.parametrize(
    ("code", "trust", "cause"),
    [
        (UNPORTED, True, "uses past_key_values[0][0]"),
        (MODEL.replace("self.post_init()", ""), True, "does not call post_init"),
        ("raise SystemExit", True, "does not define the model"),
        (MODEL + "raise SystemExit", None, "trust_remote_code is not set"),
    ],
    ids=range(4),
)
def test_other_code_is_replaced_with_one_word(write, code, trust, cause, caplog):
    folder = write(code)
    for _ in range(2):
        assert not is_own(AutoModel.from_pretrained(folder, trust_remote_code=trust))
    assert caplog.text.count(cause) == 1


def test_a_folder_without_code_loads_in_silence(write, caplog):
    for file in (folder := write(MODEL)).glob("*.py"):
        file.unlink()
    assert not is_own(load(folder)) and not is_own(tokenizer_of(folder)) and "in place of" not in caplog.text


@pytest.mark.parametrize("fields", [{}, {"architectures": ["InternLM2ForRewardModel"]}], ids=["tensors", "class"])
def test_what_our_classes_refuse_loads_as_it_would_without_them(write, fields):
    folder = write(UNPORTED, {"body.weight": torch.eye(64)}, **fields)
    assert torch.equal(load(folder).body.weight, torch.eye(64))
    shutil.move(folder / "m.py", folder / "gone")
    with pytest.raises((ValueError, OSError)):
        AutoModel.from_pretrained(folder)
