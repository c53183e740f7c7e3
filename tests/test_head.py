"""`quantize_lm_head`, and the options that a saved model can be loaded with."""

import json

import pytest
import torch

import hf_w8a8
from hf_w8a8 import W8A8Config
from hf_w8a8.layers.linear import W8A8Linear
from tests.support import decoders, models, oracle


@pytest.mark.parametrize("family", ["llama", "tied_qwen2", "gpt2", "bert", "t5", "llava", "whisper"])
@pytest.mark.parametrize("in_memory", [False, True])
def test_an_int8_head_is_close_and_reloads(family, in_memory, float_folder, device, tmp_path):
    auto, config = models.FAMILIES[family].auto, W8A8Config(quantize_lm_head=True)
    exact = auto.from_pretrained(float_folder(family), device_map=device)
    if in_memory:
        model = hf_w8a8.quantize(auto.from_pretrained(float_folder(family), device_map=device), config)
    else:
        model = auto.from_pretrained(float_folder(family), quantization_config=config, device_map=device)
    model.save_pretrained(tmp_path)
    reloaded = auto.from_pretrained(tmp_path, device_map=device)
    for each in (model, reloaded):
        each.tie_weights()
        assert isinstance(each.get_output_embeddings(), W8A8Linear)
        assert torch.equal(each.get_input_embeddings().weight, exact.get_input_embeddings().weight)
    assert oracle.relative_error(models.run(model, family), models.run(exact, family)) < 0.03
    assert torch.equal(models.run(reloaded, family), models.run(model, family))
    assert oracle.relative_error(models.run(reloaded.dequantize(), family), models.run(exact, family)) < 0.03


def test_generating_with_a_tied_int8_head(device):
    ours, plain = decoders.pair("gemma3", device, quantize_lm_head=True)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain))


def test_an_int8_head_is_not_resized():
    model, _ = decoders.pair(quantize_lm_head=True)
    with pytest.raises(NotImplementedError, match="cannot be resized"):
        model.resize_token_embeddings(100)
    assert len(model.get_input_embeddings().weight) == 96


def test_options_without_effect_say_so():
    with pytest.warns(UserWarning, match="quantize_lm_head has no effect: there is no linear output head"):
        hf_w8a8.quantize(models.build("dinov2"), W8A8Config(quantize_lm_head=True))
    with pytest.warns(UserWarning, match="has no effect on T5ForConditionalGeneration: it is an encoder-decoder"):
        hf_w8a8.quantize(models.build("t5"), W8A8Config(kv_cache="int8"))


@pytest.mark.filterwarnings("error")
def test_run_time_options_are_saved_and_can_be_changed_on_loading(tmp_path):
    decoders.pair(rotate=False, kv_cache=" INT8")[0].save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["hf_w8a8"]
    assert saved == {
        "format_version": 4,
        "folded": True,
        "modules_to_not_convert": [],
        "rotate": False,
        "kv_cache": "int8",
    }

    def loaded(**passed):
        result = hf_w8a8.summary(models.FAMILIES["llama"].auto.from_pretrained(tmp_path, **passed))
        return result.fusion[:6], result.kv_cache

    assert loaded() == ("2 of 2", "INT8")
    assert loaded(quantization_config=W8A8Config(fuse=False)) == ("0 of 2", "INT8")


@pytest.mark.parametrize("options", [{"kv_cache": "fp8"}, {"kv_cache": True}, {"fuse": "no"}, {"quantize_lm_head": 1}])
def test_bad_values_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        W8A8Config(**options)
