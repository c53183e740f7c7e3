"""AdaLoRA, IA3, OFT, VeRA and OLoRA on a quantized model, against the same adapter on the float one."""

import pytest
import torch

import hf_w8a8
from tests.support import decoders, lora
from tests.support.lora import assert_follows, config, logits, peft, snapshot, twins
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Setting `save_embedding_layers`")
ALL = {"target_modules": "all-linear"}
METHODS = {
    "ADALORA": lambda: peft.AdaLoraConfig(**ALL, total_step=1, init_r=4),
    "IA3": lambda: peft.IA3Config(target_modules=".*(_proj|c_attn)", feedforward_modules=r".*mlp\.(down|c)_proj"),
    "OFT": lambda: peft.OFTConfig(**ALL, oft_block_size=4),
    "VERA": lambda: peft.VeraConfig(**ALL, r=8),
}


def adapted(model, method):
    return lora.disturb(
        peft.get_peft_model(model, METHODS[method]()), size=0.3 if method in ("ADALORA", "VERA") else 0.1
    ).eval()


@pytest.mark.parametrize("method", METHODS)
def test_an_adapter_of_the_float_model_gives_its_outputs_and_gradients(method, device, tmp_path):
    ours, original = twins("llama", device)
    without, original = logits(original), adapted(original, method)
    original.save_pretrained(tmp_path)
    ours = peft.PeftModel.from_pretrained(ours, tmp_path, is_trainable=True).eval()
    assert_follows(logits(ours), logits(original), without)
    assert lora.gradient_error(ours, original) < 1e-3
    with torch.no_grad():
        decoders.assert_same(decoders.generate(ours), decoders.generate(ours, use_cache=False))


@pytest.mark.parametrize(("family", "method"), [*(("llama", each) for each in METHODS), ("gpt2", "IA3")])
def test_a_merge_follows_the_adapter_and_is_undone_exactly(family, method):
    ours = twins(family)[0]
    without, ours = logits(ours), adapted(ours, method)
    expected, before = logits(ours), snapshot(ours)
    ours.merge_adapter()
    assert_follows(logits(ours), expected, without, share=0.3)
    ours.unmerge_adapter()
    assert snapshot(ours) == before
    merged = ours.merge_and_unload()
    assert_follows(logits(merged), expected, without, share=0.3)
    assert all(layer.quantized for layer in hf_w8a8.summary(merged).layers if "_proj" in layer.name)


@pytest.mark.parametrize("method", METHODS)
def test_a_calibrated_model_refuses_them_and_stays_as_it_was(method):
    before = snapshot(model := twins(calibrated=True)[0])
    with pytest.raises(NotImplementedError, match=f"{method} cannot adapt .* a calibration"):
        peft.get_peft_model(model, METHODS[method]())
    assert snapshot(model) == before


@pytest.mark.parametrize("calibrated", [False, True])
def test_olora_starts_at_the_model_and_loads_again(calibrated, tmp_path):
    ours, original = twins(calibrated=calibrated)
    expected, error = logits(original), relative_error(logits(ours), logits(original))
    ours = peft.get_peft_model(ours, config(init_lora_weights="OLoRA")).eval()
    assert relative_error(logits(ours), expected) < 3 * error
    with ours.disable_adapter():
        assert relative_error(logits(ours), expected) > 10 * error
    with torch.no_grad():
        for name, parameter in ours.named_parameters():
            if "lora_B" in name:
                parameter += 0.05 * torch.randn_like(parameter)
    ours.save_pretrained(tmp_path)
    assert torch.equal(logits(peft.PeftModel.from_pretrained(twins(calibrated=calibrated)[0], tmp_path)), logits(ours))
    assert_follows(logits(peft.PeftModel.from_pretrained(original, tmp_path)), logits(ours), expected, share=0.3)
