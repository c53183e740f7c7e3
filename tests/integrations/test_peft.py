"""Adapters load, switch and train on a quantized model as on the float one, or are refused before anything changes."""

import copy
import pickle

import pytest
import torch
import transformers

import hf_w8a8
from tests.support import decoders, lora, models, towers
from tests.support.lora import adapt, assert_follows, config, disturb, gradients, logits, peft, snapshot, twins
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out",
    "ignore:Setting `save_embedding_layers`",
    "ignore:Already found a `peft_config`",
    "ignore:`gradient_checkpointing:FutureWarning",
)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"use_dora": True}),
        ("llama", {"use_rslora": True, "target_modules": ["embed_tokens", "lm_head", "down_proj"]}),
        ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "o_proj", "norm", "lm_head"]}),
        ("gpt2", {"bias": "all"}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_proj"]}),
    ],
    ids=str,
)
def test_an_adapter_of_the_float_model_gives_its_outputs_and_gradients(family, options, device, tmp_path):
    ours, original = twins(family, device)
    without, original = logits(original), adapt(original, **options)
    original.save_pretrained(tmp_path / "float")
    ours = peft.PeftModel.from_pretrained(ours, tmp_path / "float", is_trainable=True).eval()
    assert_follows(logits(ours), logits(original), without)
    assert len(gradients(ours)) >= 8 and lora.gradient_error(ours, original) < 1e-4

    ours.save_pretrained(tmp_path / "int8")
    back = peft.PeftModel.from_pretrained(decoders.build(family).to(device), tmp_path / "int8")
    assert torch.equal(logits(back), logits(original))


@pytest.mark.parametrize("options", [{}, {"init_lora_weights": "Gaussian"}, {"use_dora": True}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_new_adapter_changes_nothing(options, dtype):
    model = twins(fuse=False)[0].to(dtype)
    before = logits(model)
    assert relative_error(logits(peft.get_peft_model(model, config(**options))), before) < 1e-5


@pytest.mark.parametrize("initialiser", ["orthogonal", "nora"])
def test_initialisers_that_leave_the_weight_alone_start_as_on_the_float_model(initialiser):
    states = []
    for model in twins():
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config(init_lora_weights=initialiser))
        states.append(peft.get_peft_model_state_dict(model))
    torch.testing.assert_close(*states)


def test_transformers_own_methods_load_switch_and_save(tmp_path):
    ours, original = twins(fuse=False)
    without, expected = logits(ours), {}
    for seed, name in enumerate(("first", "second")):
        original.add_adapter(config(use_rslora=name == "second"), name)
        expected[name] = logits(disturb(original, name, seed))
        original.save_pretrained(tmp_path / name)
        ours.load_adapter(tmp_path / name, name)
    for name in ("second", "first"):
        ours.set_adapter(name)
        assert_follows(logits(ours), expected[name], without)
    ours.disable_adapters()
    assert torch.equal(logits(ours), without)
    ours.enable_adapters()
    ours.save_pretrained(tmp_path / "ours")
    again = twins(fuse=False)[0]
    again.load_adapter(tmp_path / "ours")
    assert torch.equal(logits(again), logits(ours))


@pytest.mark.parametrize("base", ["float", "int8"])
def test_an_adapters_folder_loads_with_its_base_model(base, tmp_path):
    ours, original = twins()
    (ours if base == "int8" else original).save_pretrained(tmp_path / "base")
    ours.name_or_path = str(tmp_path / "base")
    ours = adapt(ours)
    ours.save_pretrained(tmp_path / "adapter")
    options = {} if base == "int8" else {"quantization_config": hf_w8a8.W8A8Config()}
    for auto in (transformers.AutoModelForCausalLM, peft.AutoPeftModel):
        assert torch.equal(logits(auto.from_pretrained(tmp_path / "adapter", **options)), logits(ours))


def test_each_sequence_of_a_batch_takes_its_own_adapter():
    model = adapt(twins(calibrated=True, fuse=False)[0])
    with model.disable_adapter():
        without = logits(model)
    expected = torch.stack([logits(model)[0], without[1]])
    assert relative_error(logits(model, adapter_names=["default", "__base__"]), expected) < 0.015
    assert relative_error(without, expected) > 0.1


def final_loss(model, folder, **options):
    samples = [{"input_ids": ids, "labels": ids} for ids in models.ids(4, 12)]
    schedule = {"learning_rate": 5e-3, "max_steps": 12, "logging_steps": 4, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder, **schedule, use_cpu=model.device.type == "cpu", disable_tqdm=True, **options
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]


@pytest.mark.parametrize("own_methods", [False, True])
def test_the_trainer_reaches_the_float_models_loss(own_methods, device, tmp_path):
    losses = []
    for model in twins(device=device):
        ids = models.ids(4, 12).to(device)
        first = model(ids, labels=ids).loss.item()
        torch.manual_seed(0)
        if own_methods:
            model.add_adapter(config())
        else:
            model = peft.get_peft_model(model, config(task_type="CAUSAL_LM"))
        losses.append(final_loss(model, tmp_path, gradient_checkpointing=True, bf16=own_methods))
    assert losses[1] < 0.7 * first and losses[0] == pytest.approx(losses[1], rel=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_checkpointing_changes_no_gradient(reentrant, training, device):
    """A reentrant checkpoint's first pass has no gradients, and the fused block must not take it for inference."""
    model = adapt(twins(device=device)[0], layers_to_transform=[0], target_modules=["v_proj", "up_proj"])
    expected = gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model.train(training)), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_prepared_for_kbit_training_under_autocast(dtype, device):
    ours, original = (adapt(peft.prepare_model_for_kbit_training(each.to(dtype))) for each in twins(device=device))
    assert {layer.weight.dtype for layer in models.int8_layers(ours).values()} == {torch.int8}
    assert lora.gradient_error(ours.train(), original, autocast=True) < 0.03


@pytest.mark.parametrize("family", ["clip", "intern_vit", "qwen2_5_vl"])
def test_an_image_tower_learns_and_merges(family, device):
    ours, original = towers.pair(family, device)[0], towers.build(family).to(device)
    inputs, results = towers.inputs(original), []
    without = original(**inputs)[0]
    for model in (ours := adapt(ours), adapt(original)):
        (out := model(**inputs)[0]).sin().sum().backward()
        results.append((out, torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None])))
    assert_follows(results[0][0], results[1][0], without)
    assert relative_error(results[0][1], results[1][1]) < 0.1
    with torch.no_grad():
        assert_follows(ours.merge_and_unload()(**inputs)[0], results[1][0], without)


def test_an_adapted_model_can_be_copied_and_pickled():
    model = adapt(twins(calibrated=True)[0], use_dora=True)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), logits(model))
        assert_follows(logits(each.merge_and_unload()), logits(model), logits(twins()[1]))


REFUSED = {
    "pissa": lambda: config(init_lora_weights="pissa"),
    "pissa_niter_4": lambda: config(init_lora_weights="pissa_niter_4"),
    "loftq": lambda: loftq(),
    "mica": lambda: config(init_lora_weights="mica"),
    "lora_ga": lambda: config(init_lora_weights="lora_ga"),
    "alora_invocation_tokens": lambda: config(alora_invocation_tokens=[3], task_type="CAUSAL_LM"),
    "kasa_config": lambda: config(kasa_config=peft.KasaConfig()),
    "target_parameters": lambda: config(target_modules=["q_proj"], target_parameters=["up_proj.weight"]),
    "HRA": lambda: peft.HRAConfig(target_modules=["q_proj"]),
}


def loftq():
    made = config()
    made.init_lora_weights = "loftq"  # the constructor asks for scipy
    return made


@pytest.mark.parametrize("name", REFUSED)
def test_what_needs_the_float_weight_is_refused_by_name_and_changes_nothing(name, tmp_path):
    model = twins(modules_to_not_convert=["layers.0"])[0]  # PEFT would reach those layers first
    before = snapshot(model)
    for add in (lambda: peft.get_peft_model(model, REFUSED[name]()), lambda: model.add_adapter(REFUSED[name]())):
        with pytest.raises(NotImplementedError, match=f"layers.1.*{name}|{name}.*layers.1"):
            add()
        assert snapshot(model) == before
    model.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").exists()

    model.add_adapter(config(), "plain")
    if name != "kasa_config":  # PEFT itself refuses that beside another adapter
        with pytest.raises(NotImplementedError):
            model.add_adapter(REFUSED[name](), "other")
        assert list(model.peft_config) == ["plain"]


def test_layers_that_stay_float_take_any_method():
    ours, original = twins(modules_to_not_convert=["q_proj"])
    without = logits(original)
    ours, original = (adapt(each, target_modules=["q_proj"], init_lora_weights="pissa") for each in (ours, original))
    assert_follows(logits(ours), logits(original), without)


def test_a_layer_that_is_wrapped_by_hand_is_checked_too():
    layer = twins()[0].model.layers[0].mlp.up_proj
    with pytest.raises(NotImplementedError, match="pissa"):
        peft.tuners.lora.Linear(layer, "default", config(init_lora_weights="pissa"), r=2)
    with pytest.raises(NotImplementedError, match="take LoRA, "):
        peft.tuners.hra.HRALinear(layer, "default", peft.HRAConfig())


def test_adapters_are_not_quantized_by_accident():
    with pytest.raises(ValueError, match="PEFT adapters"):
        hf_w8a8.quantize(lora.adapt(models.build()))
