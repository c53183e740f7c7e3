"""Our classes under what takes any transformers model: other heads, PEFT and other quantizers."""

import pytest
import torch
import transformers as t
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from tests.support import internvl, lora
from tests.support.internlm import edited, load
from tests.support.lora import peft
from tests.support.oracle import relative_error

IDS = torch.tensor([[1, 9, 8, 7]])


@pytest.mark.parametrize(
    ("kind", "task", "head"),
    [
        ("internlm", t.AutoModelForSequenceClassification, "score"),
        ("internlm2", t.AutoModelForSequenceClassification, "score"),
        ("internlm2", t.AutoModelForTokenClassification, "score"),
        ("internlm2", t.AutoModelForQuestionAnswering, "qa_outputs"),
    ],
)
def test_another_head_reads_the_language_models_states(folder_of, kind, task, head, tmp_path):
    model = load(folder_of(kind), {}, task)
    expected = model.get_submodule(head)(load(folder_of(kind)).model(IDS)[0])
    expected = {"Sequence": expected[:, -1], "TokenCla": expected, "Question": expected[..., 0]}[task.__name__[12:20]]
    assert relative_error(model(IDS)[0], expected) < 0.1
    model.save_pretrained(tmp_path)
    assert torch.equal(load(tmp_path, None, task)(IDS)[0], model(IDS)[0])


def test_a_classifier_trains_under_peft(folder_of):
    model = load(folder_of("internlm2"), {}, t.AutoModelForSequenceClassification, num_labels=3)
    model = lora.adapt(model, task_type="SEQ_CLS")
    model(input_ids=IDS, labels=torch.tensor([2])).loss.backward()
    assert all(tensor.grad.any() for tensor in model.parameters() if tensor.requires_grad)


@pytest.mark.parametrize("int8", [None, {}])
@pytest.mark.parametrize("targets", ["all-linear", ["wo", "Plora_B"]], ids=str)
def test_a_partial_lora_may_be_a_target_beside_its_layer(folder_of, targets, int8, tmp_path):
    inputs = {"inputs_embeds": torch.randn(1, 4, 64), "im_mask": torch.tensor([[False, True, True, False]])}
    without = load(folder_of("vl"), int8)(**inputs).logits
    adapted = lora.adapt(load(folder_of("vl"), int8), task_type="CAUSAL_LM", target_modules=targets)
    adapted.save_pretrained(tmp_path)
    expected, again = adapted(**inputs).logits, peft.PeftModel.from_pretrained(load(folder_of("vl"), int8), tmp_path)
    assert torch.equal(again(**inputs).logits, expected)
    merged = again.merge_and_unload()
    lora.assert_follows(merged(**inputs).logits, expected, without, share=0.3)
    assert merged.state_dict().keys() == load(folder_of("vl"), int8).state_dict().keys()


@pytest.mark.parametrize("task", [None, "CAUSAL_LM", "FEATURE_EXTRACTION", "SEQ_2_SEQ_LM", "TOKEN_CLS"])
def test_internvl_takes_any_task_type(task, tmp_path):
    model = load(internvl.write(tmp_path / "model", "qwen2"), {})
    model.img_context_token_id = internvl.CONTEXT
    ids = torch.tensor([[1, 9, *[internvl.CONTEXT] * 12, 7]])
    inputs = {"pixel_values": internvl.tiles(), "input_ids": ids, "attention_mask": torch.ones_like(ids)}
    adapted = lora.adapt(model, task_type=task)
    outputs = adapted(**inputs, labels=ids)
    outputs.loss.backward()
    assert adapted.generate(**inputs, max_new_tokens=1, do_sample=False).item() == outputs.logits[0, -1].argmax()


def test_a_learnt_prefix_gets_its_gradient_through_fused_layers():
    options = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
    ours, original = (peft.get_peft_model(each, peft.PrefixTuningConfig(**options)).eval() for each in lora.twins())
    ours.prompt_encoder.load_state_dict(original.prompt_encoder.state_dict())
    assert relative_error(*(lora.gradients(each)[0] for each in (ours, original))) < 0.1


class OtherConfig(QuantizationConfigMixin):
    def __init__(self, **unused):
        self.quant_method = "other"


class OtherQuantizer(HfQuantizer):
    is_trainable = False

    def is_serializable(self):
        return True


def test_another_quantizers_tensors_are_its_own_business(folder_of, tmp_path, monkeypatch):
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "other", OtherQuantizer)
    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "other", OtherConfig)
    layer, entry = "model.layers.0.attention.wo", {"quantization_config": {"quant_method": "other"}}
    tensors = {f"{layer}.{name}": torch.ones(1) for name in ("SCB", "qweight", "weight.quant_state.nf4")}
    load(edited(folder_of("internlm2"), tmp_path / "fits", tensors | {f"{layer}.weight": None}, **entry))
    with pytest.raises(ValueError, match="no part of"):
        load(edited(folder_of("internlm2"), tmp_path / "other", {f"{layer}.Plora_A.weight": torch.ones(1)}, **entry))


@pytest.mark.parametrize("option", ["prefill_chunk_size", "prompt_lookup_num_tokens"])
def test_generate_refuses_what_would_misread_embeddings(folder_of, option):
    model = load(folder_of("vl"), {})
    for options in ({option: 2}, {"generation_config": t.GenerationConfig(**{option: 2})}):
        with pytest.raises(ValueError, match=option):
            model.generate(inputs_embeds=torch.randn(1, 4, 64), **options)
