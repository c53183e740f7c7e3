import json

import pytest
from torch import nn
from transformers import AutoModelForCausalLM

from hf_w8a8 import W8A8Config, quantize


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"rotat": False}, TypeError, "no option 'rotat'. Did you mean 'rotate'"),
        ({"Rotate": False}, TypeError, "Did you mean 'rotate'"),
        ({"bits": 4}, TypeError, "no option 'bits'"),
        ({"quant_method": "awq"}, TypeError, "no option 'quant_method'"),
        ({"activations": "per-tensor"}, ValueError, "'dynamic' or 'static'"),
        ({"calibration": ["a text"]}, TypeError, r"what calibrate\(\) returns"),
        ({"rotate": "false"}, TypeError, "True or False"),
        ({"modules_to_not_convert": [nn.Linear]}, TypeError, "module names"),
        ({"modules_to_not_convert": ["*.mlp"]}, ValueError, "no valid name or pattern.*regular expressions"),
        ({"llm_int8_skip_modules": ["mlp"]}, TypeError, "Did you mean 'modules_to_not_convert'"),
    ],
)
def test_bad_options_name_their_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        W8A8Config(**arguments)


def test_the_class_in_place_of_a_config_is_refused(load, float_folder, tmp_path):
    load("llama").save_pretrained(tmp_path)
    for folder in (tmp_path, float_folder("llama")):
        with pytest.raises(TypeError, match="with the parentheses"):
            AutoModelForCausalLM.from_pretrained(folder, quantization_config=W8A8Config)


def test_a_misspelt_attribute_is_caught_when_the_config_is_used():
    config = W8A8Config()
    config.rotation = False
    with pytest.raises(TypeError, match="no option 'rotation'"):
        quantize(nn.Linear(8, 8), config)


@pytest.mark.parametrize("names", ["mlp", ("mlp",), {"mlp"}, [" mlp\r\n", ""]])
def test_names_as_people_write_them(names):
    assert W8A8Config(names).modules_to_not_convert == ["mlp"]


def test_activations_in_any_letter_case():
    assert W8A8Config(activations=" Static\n") == W8A8Config(activations="static") != W8A8Config()


def test_options_survive_json():
    config = W8A8Config(["mlp"], rotate=False)
    assert W8A8Config.from_dict(json.loads(config.to_json_string())) == config != W8A8Config()
