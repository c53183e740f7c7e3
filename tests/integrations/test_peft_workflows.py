"""Adapters beside the other things that people do with a model."""

import pytest
import torch
import transformers

import hf_w8a8
from tests.support import decoders, models
from tests.support.lora import adapt, assert_follows, config, logits, peft, twins
from tests.support.oracle import relative_error


def test_a_trainer_resumes_to_the_same_adapter(tmp_path):
    def train(**options):
        torch.manual_seed(0)
        model = peft.get_peft_model(twins(calibrated=True)[0], config(task_type="CAUSAL_LM"))
        schedule = {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 5e-3}
        arguments = transformers.TrainingArguments(tmp_path, **schedule, use_cpu=True, disable_tqdm=True)
        samples = [{"input_ids": ids, "labels": ids} for ids in models.ids(8, 12)]
        transformers.Trainer(model, arguments, train_dataset=samples).train(**options)
        return peft.get_peft_model_state_dict(model)

    whole = train()
    assert all(tensor.any() for tensor in whole.values())
    torch.testing.assert_close(train(resume_from_checkpoint=tmp_path / "checkpoint-2"), whole)


@pytest.mark.filterwarnings("ignore:.*tie")
def test_a_new_classifier_trains_in_float_beside_the_adapter(tmp_path):
    decoders.build().save_pretrained(tmp_path / "base")
    auto, pair = transformers.AutoModelForSequenceClassification, []
    for quantization in (hf_w8a8.W8A8Config(), None):
        model = auto.from_pretrained(tmp_path / "base", quantization_config=quantization, pad_token_id=0)
        model.score.weight.data = torch.linspace(-1, 1, model.score.weight.numel()).sin().view_as(model.score.weight)
        without = logits(model)
        pair.append(adapt(model, task_type="SEQ_CLS"))
    assert_follows(logits(pair[0]), expected := logits(pair[1]), without)
    pair[0].merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_follows(logits(auto.from_pretrained(tmp_path / "merged")), expected, without)


@pytest.mark.parametrize("on_load", [False, True])
def test_adapters_run_beside_offloaded_layers(on_load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # with a relative path, PEFT's own way of offloading writes over the checkpoint
    options = hf_w8a8.W8A8Config("layers.1.mlp")
    (original := twins()[1]).save_pretrained("base")
    ours = hf_w8a8.quantize(original, options)
    if not on_load:
        ours.save_pretrained("base")
    (ours := adapt(ours)).save_pretrained("adapter")
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places["model.layers.1"], stored = "disk", (tmp_path / "base/model.safetensors").read_bytes()

    def load():
        auto = transformers.AutoModelForCausalLM
        return auto.from_pretrained("base", device_map=places, offload_folder="offload", quantization_config=options)

    for refused in (config(use_dora=True), config(modules_to_save=["post_attention_layernorm"])):
        with pytest.raises(NotImplementedError, match="is offloaded"):
            peft.get_peft_model(load(), refused)
    (model := load()).load_adapter("adapter")
    for each in (model, peft.PeftModel.from_pretrained(load(), "adapter", device_map="auto", offload_folder="other")):
        assert relative_error(logits(each), logits(ours)) < 1e-5
        assert each.hf_device_map == places
    assert (tmp_path / "base/model.safetensors").read_bytes() == stored

    model = peft.get_peft_model(load(), config())
    model(torch.tensor([[5, 6, 7]])).logits.sum().backward()
    assert all(tensor.grad.any() for name, tensor in model.named_parameters() if "lora_B" in name)
