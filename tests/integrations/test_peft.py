import pytest
import torch

import hf_w8a8
from tests.support import models
from tests.support.oracle import relative_error

peft = pytest.importorskip("peft")


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def test_lora_runs_and_its_gradients_follow_the_float_model(load):
    gradients = []
    for model in (with_lora(load()), with_lora(models.build())):
        model(models.ids(2, 9), labels=models.ids(2, 9)).loss.backward()
        gradients.append([parameter.grad for parameter in model.parameters() if parameter.requires_grad])
    assert len(gradients[0]) == 12
    assert max(map(relative_error, *gradients)) < 0.06


@pytest.mark.parametrize("safe_merge", [True, False])
def test_a_merge_is_refused_and_loses_nothing(safe_merge, load):
    model = with_lora(load())
    before = models.run(model)
    with pytest.raises(NotImplementedError, match="dequantize"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(models.run(model), before)

    model.dequantize()
    assert relative_error(models.run(model.merge_and_unload(safe_merge=safe_merge)), before) < 0.03


def test_adapters_that_read_the_weight_are_refused(load):
    with pytest.raises(NotImplementedError, match="plain LoRA"):
        models.run(with_lora(load(modules_to_not_convert="down_proj"), use_dora=True))
    with pytest.raises(NotImplementedError, match="take LoRA adapters"):
        peft.get_peft_model(load(), peft.HRAConfig(target_modules=["q_proj"]))


def test_a_calibrated_model_refuses_adapters_also_after_a_reload(tmp_path):
    model = models.build()
    hf_w8a8.quantize(model, hf_w8a8.W8A8Config(calibration=hf_w8a8.calibrate(model))).save_pretrained(tmp_path)
    for each in (model, type(models.build()).from_pretrained(tmp_path)):
        with pytest.raises(NotImplementedError, match="takes no adapters"):
            with_lora(each)


def test_adapters_are_not_quantized_by_accident():
    with pytest.raises(ValueError, match="PEFT adapters"):
        hf_w8a8.quantize(with_lora(models.build()))
