"""An adapter means the same on a smoothed model as on the float one, also after a reload."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import hf_w8a8
from hf_w8a8.calibration import fold_metadata
from tests.support import models, opt
from tests.support.lora import adapt, assert_follows, config, gradient_error, logits, peft, snapshot, twins

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
load = transformers.AutoModelForCausalLM.from_pretrained
UNKNOWN = "does not say how. Quantize the float model again"


@pytest.mark.parametrize(
    ("family", "quantized", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"modules_to_not_convert": ["up_proj", "q_proj"]}, {"use_dora": True}),
        ("llama", {"activations": "static"}, {}),
        ("phi3", {"rotate": False}, {}),
        ("gemma3", {}, {}),
        ("gpt2", {}, {"lora_bias": True}),
    ],
    ids=str,
)
def test_a_reloaded_model_runs_trains_and_merges_the_float_models_adapter(family, quantized, options, device, tmp_path):
    ours, original = twins(family, device, calibrated=True, **quantized)
    ours.save_pretrained(tmp_path / "first", max_shard_size="60KB")
    load(tmp_path / "first").save_pretrained(tmp_path / "second")
    without, original = logits(original), adapt(original, **options)
    original.save_pretrained(tmp_path / "adapter")
    ours, again = (
        peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True).eval()
        for model in (ours, load(tmp_path / "second").to(device))
    )
    assert torch.equal(logits(again), logits(ours))
    assert_follows(logits(again), logits(original), without, share=0.25)
    assert gradient_error(again, original) < 1e-4
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert_follows(logits(load(tmp_path / "merged").to(device)), logits(original), without, share=0.25)


def test_the_all_int8_opt_learns_and_merges(device):
    ours, original = opt.quantized(device=device), opt.build().to(device)
    without = logits(original)
    ours, original = (adapt(each, target_modules=["out_proj", "fc2"]) for each in (ours, original))
    assert_follows(logits(ours), logits(original), without, share=0.4)
    assert gradient_error(ours, original) < 1e-4
    assert_follows(logits(merged := ours.merge_and_unload()), logits(original), without, share=0.4)
    assert hf_w8a8.summary(merged).fusion == "2 of 2"


def test_the_divisors_follow_into_a_class_without_the_head(tmp_path):
    ours, original = twins(calibrated=True)
    ours.save_pretrained(tmp_path)
    ids, ours = models.ids(2, 9), transformers.AutoModel.from_pretrained(tmp_path)
    without = original.model(ids)[0]
    assert_follows(adapt(ours)(ids)[0], adapt(original.model)(ids)[0], without)


def rewritten(folder, change):
    twins(calibrated=True)[0].save_pretrained(folder)
    with safe_open(file := folder / "model.safetensors", "pt") as opened:
        record = json.loads(opened.metadata()[fold_metadata.KEY])
    metadata = {} if change is None else {fold_metadata.KEY: json.dumps(record | change(record))}
    save_file({key: tensor.clone() for key, tensor in load_file(file).items()}, file, metadata)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        None,
        lambda record: {"modules": {f"{name}s": places for name, places in record["modules"].items()}},
        lambda record: {"vectors": ["AACAPw=="] * len(record["vectors"])},
    ],
    ids=["lost", "other names", "other widths"],
)
def test_without_a_fitting_record_the_model_runs_and_refuses_adapters(change, tmp_path):
    model = load(rewritten(tmp_path / "first", change))
    assert torch.equal(logits(model), logits(twins(calibrated=True)[0]))
    model.save_pretrained(tmp_path / "second")
    for each in (model, load(tmp_path / "second")):
        with pytest.raises(NotImplementedError, match=UNKNOWN):
            adapt(each)


@pytest.mark.parametrize("vectors", [[], ["?"], ["AAAAAA=="] * 99, None], ids=["none", "text", "zeros", "null"])
def test_a_damaged_record_is_named(vectors, tmp_path):
    with pytest.raises(ValueError, match=r"hf_w8a8_folds of .*model\.safetensors is damaged"):
        load(rewritten(tmp_path, lambda _: {"vectors": vectors}))


def test_a_record_too_large_for_the_header_is_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr(fold_metadata, "MAX_BYTES", 100)
    with pytest.warns(UserWarning, match="takes no adapters"):
        twins(calibrated=True)[0].save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=UNKNOWN):
        adapt(load(tmp_path))


@pytest.mark.parametrize("name", ["v2-gpt2-static", "v2-opt-all-int8"])
def test_a_released_checkpoint_has_no_record(name):
    with pytest.raises(NotImplementedError, match=UNKNOWN):
        adapt(load(Path(__file__).parents[1] / "checkpoint" / "released" / name))


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: config(bias="all"), "bias='none'"),
        (lambda: config(target_modules=["c_proj"], modules_to_save=["ln_2"]), "ln_2, which smoothing has rescaled"),
        (lambda: peft.LNTuningConfig(target_modules=["ln_1"]), "LN_TUNING"),
        (lambda: peft.PrefixTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"), "PREFIX_TUNING"),
    ],
)
def test_what_would_replace_a_smoothed_tensor_is_refused(made, message):
    model = twins("gpt2", calibrated=True)[0]
    before = snapshot(model)
    with pytest.raises(NotImplementedError, match=message):
        peft.get_peft_model(model, made())
    assert snapshot(model) == before
