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


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
def test_on_offloaded_layers_an_adapter_runs_or_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # PEFT writes its copy of an offloaded file under the working directory
    ours = twins(calibrated=True)[0]
    ours.save_pretrained(tmp_path / "base")
    (ours := adapt(ours)).save_pretrained(tmp_path / "adapter")
    places = dict.fromkeys(("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"), "cpu")
    places["model.layers.1"], folder = "disk", {"offload_folder": tmp_path / "offload"}

    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map=places, **folder)

    with pytest.raises(NotImplementedError, match="DoRA adapter: it is offloaded"):
        peft.get_peft_model(load(), config(use_dora=True))
    (model := load()).load_adapter(tmp_path / "adapter")
    for each in (model, peft.get_peft_model(load(), config())):
        with pytest.raises(RuntimeError, match="has no weights, since its layer is offloaded"):
            logits(each)
    wrapped = {f"base_model.model.{name}": place for name, place in places.items()}
    model = peft.PeftModel.from_pretrained(load(), tmp_path / "adapter", device_map=wrapped, **folder)
    assert relative_error(logits(model), logits(ours)) < 1e-5
