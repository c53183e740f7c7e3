"""transformers' `pipeline`, given a folder."""

import pytest
import transformers as t

from hf_w8a8 import W8A8Config
from tests.support import commands, internlm, models


@pytest.mark.parametrize("is_saved", [False, True])
def test_chat(is_saved, device, tmp_path):
    folder = commands.saved(commands.chat_model(), tmp_path / "float")
    model = t.AutoModelForCausalLM.from_pretrained(folder, quantization_config=W8A8Config(), device_map=device)
    if is_saved:
        pipeline = t.pipeline("text-generation", commands.saved(model, tmp_path / "int8"), device=device)
    else:
        options = {"quantization_config": W8A8Config()}
        pipeline = t.pipeline("text-generation", str(folder), model_kwargs=options, device_map=device)
    (result,) = pipeline([{"role": "user", "content": "w1 w2"}], max_new_tokens=8, do_sample=False)
    assert len(models.int8_layers(pipeline.model)) == 14 and pipeline.model.device.type == device
    assert result["generated_text"][-1]["content"].strip() == commands.answer(model, "user w1 w2 assistant")


@pytest.mark.parametrize(
    ("task", "family"),
    [("text-classification", "bert_classifier"), ("image-classification", "vit")],
)
def test_classifiers(task, family, device, tmp_path):
    folder = commands.saved(models.build(family), tmp_path)
    t.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder) if family == "vit" else None
    inputs = [internlm.photo(seed=seed) for seed in range(2)] if family == "vit" else ["w1 w2 w3", "w4"]

    def scores(folder=folder, **options):
        pipeline = t.pipeline(task, str(folder), model_kwargs=dict(options), device=device)
        pipeline.save_pretrained(tmp_path / f"saved {len(options)} {folder.name}")
        rows = pipeline(inputs, batch_size=2, top_k=32, function_to_apply="none")
        return {(place, item["label"]): item["score"] for place, row in enumerate(rows) for item in row}

    actual, expected = scores(quantization_config=W8A8Config()), scores()
    assert actual != expected and actual == pytest.approx(expected, abs=0.01)
    assert scores(tmp_path / f"saved 1 {folder.name}") == actual
