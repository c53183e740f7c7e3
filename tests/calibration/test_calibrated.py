"""A calibration on every kind of model: smoothing changes nothing, and the quantized model is one and the same."""

import copy
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import hf_w8a8
from benchmarks.quality import plant_outliers
from hf_w8a8 import W8A8Config, calibrate, quantize
from hf_w8a8.calibration.recipe import recipe_for
from hf_w8a8.layers.experts import is_experts
from hf_w8a8.layers.linear import as_rows
from tests.support import decoders, internlm, internvl, models, opt, towers
from tests.support.oracle import relative_error

pytestmark = pytest.mark.usefixtures("without_gradients")
SCHEMES = {
    "dynamic": {},
    "static": {"activations": "static"},
    "static_plain": {"activations": "static", "rotate": False},
}


def smoothed(model, calibration):
    """A float copy with the divisors that are folded, and hooks for the others. And how many norms and layers fold."""
    model, config = copy.deepcopy(model), W8A8Config(calibration=calibration)
    recipe, folds = recipe_for(model, config, (), model.get_parameter), 0
    for name, parameter in model.named_parameters():
        if recipe.changes(name):
            parameter.data = recipe.adjusted(model, name, parameter.data)
    for key, divisor in calibration._section("dynamic-rotated").items():
        layer = model.get_submodule(key.rpartition(".")[0])
        folds += key.endswith("output_divisor") and "Plora" not in key
        if key.endswith("input_divisor") and layer is not getattr(model, "lm_head", None):
            (layer.gate_up_proj.data if is_experts(layer) else as_rows(layer, layer.weight.data)).mul_(divisor)
            layer.register_forward_pre_hook(lambda _, args, divisor=divisor: (args[0] / divisor, *args[1:]))
    return model, folds


def check_smoothing(model, inputs, run=None):
    run = run or (lambda each: each(**inputs)[0])
    calibration = calibrate(model, [inputs], alpha=0.7)
    changed, folds = smoothed(model, calibration)
    assert relative_error(run(changed), run(model)) < 2e-5
    for options in SCHEMES.values():
        ours, plain = decoders.pair(model=copy.deepcopy(model), calibration=calibration, **options)
        assert re.match(r"(\d+) of \1\b", hf_w8a8.summary(ours).fusion)
        assert relative_error(run(ours), run(plain)) < 0.015
        assert relative_error(run(ours), run(model)) < 0.12
    return folds


# In each block: two norms, the values, and the MLP's first layer, where each is exact. Experts have neither of the
# MLP's, and one of Qwen3-MoE's two blocks has a plain MLP.
FOLDS = {"gemma": 2, "gemma2": 2, "gemma3": 2, "starcoder2": 3, "gpt2": 3, "mixtral": 2, "qwen3_moe": 3}
ALL_EXPERTS = {"num_experts_per_tok": 4}  # so that no rounding sends a token to another one


@pytest.mark.parametrize("family", [*decoders.FUSED, "gpt2"])
def test_decoders(family):
    model = decoders.build(family, **ALL_EXPERTS if family == "mixtral" else {})
    folds = check_smoothing(model, decoders.prompt(model, padded=False))
    assert folds >= 8 if hasattr(model.config, "vision_config") else folds == 2 * FOLDS.get(family, 4)


@pytest.mark.parametrize(("variant", "folds"), [("pre_norm", 4), ("post_norm", 2), ("gelu", 3)])
def test_opt(variant, folds):
    assert check_smoothing(opt.build(variant), models.text()) == 2 * folds


@pytest.mark.parametrize("family", towers.TOWERS)
def test_towers(family):
    tower = towers.build(family)
    inputs = towers.inputs(tower)
    folds = check_smoothing(tower, inputs, lambda each: towers.tensors_of(each(**inputs)))
    assert folds >= 6 or family in ("qwen2_vl", "qwen3_vl", "qwen3_5", "gemma4", "gemma4_clipped")  # no file has theirs


@pytest.mark.parametrize("kind", ["internlm", "internlm2", "vl"])
def test_internlm(kind, tmp_path):
    model = transformers.AutoModel.from_pretrained(internlm.write(tmp_path / kind, kind), dtype=torch.float32)
    inputs, kept = models.text(), None
    if kind == "vl":  # the low-rank branches read and add to smoothed channels
        inputs["im_mask"] = torch.arange(9).expand(2, 9) < 5
        kept = ["vit", "vision_proj"]
    changed, folds = smoothed(model, calibration := calibrate(model, [inputs], 0.7, modules_to_not_convert=kept))
    expected = model(**inputs).logits
    assert folds == 8 and relative_error(changed(**inputs).logits, expected) < 2e-5
    for options in SCHEMES.values():
        ours = internlm.load(tmp_path / kind, {"modules_to_not_convert": kept, "calibration": calibration, **options})
        assert relative_error(ours(**inputs).logits, expected) < 0.08


def test_the_tower_of_a_calibrated_checkpoint_loads_alone(tmp_path):
    folder = internvl.write(tmp_path / "float", "qwen2")
    model, pixels = transformers.AutoModel.from_pretrained(folder, dtype=torch.float32), internvl.tiles()
    model.forward = lambda **batch: model.extract_feature(**batch)
    calibration = calibrate(model, [{"pixel_values": pixels}], modules_to_not_convert="language_model")
    del model.forward
    quantize(model, W8A8Config("language_model", calibration=calibration, activations="static"))
    model.save_pretrained(tmp_path / "int8")
    alone = hf_w8a8.load_vision_tower(tmp_path / "int8", dtype=torch.float32)
    assert (
        relative_error(alone(pixel_values=pixels).embeddings.flatten(), model.extract_feature(pixels).flatten()) < 1e-5
    )


@pytest.mark.parametrize("scheme", ["dynamic", "static_plain"])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_on_load_in_memory_and_reloaded_are_one_model(family, scheme, float_folder, device, tmp_path):
    auto, _, inputs = models.FAMILIES[family]
    original = models.build(family).to(device)
    expected = models.run(original, family)
    calibrate(original, [inputs()], alpha=0.5).save(tmp_path / "calibration.safetensors")
    assert torch.equal(models.run(original, family), expected)

    config = W8A8Config(calibration=tmp_path / "calibration.safetensors", **SCHEMES[scheme])
    loaded = auto.from_pretrained(float_folder(family), quantization_config=config, device_map=device)
    output = models.run(loaded, family)
    assert 0 < relative_error(output, expected) < 0.05
    assert torch.equal(models.run(quantize(original, config), family), output)

    loaded.save_pretrained(tmp_path / "saved")
    (tmp_path / "calibration.safetensors").unlink()
    again, info = auto.from_pretrained(tmp_path / "saved", device_map=device, output_loading_info=True)
    assert not any(info.values()) and torch.equal(models.run(again, family), output)
    assert relative_error(models.run(again.dequantize(), family), expected) < 0.04


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", ["llama", "gemma3", "starcoder2"])
def test_calibrated_models_decode_in_graphs(family, scheme, kernel_device):
    model = decoders.build(family)
    ours, plain = decoders.pair(
        model=model, device=kernel_device, calibration=calibrate(model, alpha=0.5), **SCHEMES[scheme]
    )
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain), tolerance=0.04)
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_outlier_channels_cost_nothing_once_calibrated(family, dtype):
    def error(model, calibrated):
        expected = models.run(model)
        model.to(dtype)
        return relative_error(
            models.run(quantize(model, W8A8Config(smooth=False, calibration=calibrate(model) if calibrated else None))),
            expected,
        )

    without_outliers = error(decoders.build(family), False)
    assert error(plant_outliers(decoders.build(family)), True) < 1.2 * without_outliers
    assert error(plant_outliers(decoders.build(family)), False) > 3 * without_outliers


def test_alpha_is_smoothquants():
    layer, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randn(100, 64) * torch.logspace(0, 1, 64)
    expected = x.abs().amax(0) ** 0.8 / layer[0].weight.abs().amax(0) ** 0.2
    quantize(layer, W8A8Config(calibration=calibrate(layer, x.split(30), alpha=0.8)))
    torch.testing.assert_close(layer[0].input_divisor, expected / expected.median())


def test_folded_only_leaves_no_layer_dividing_its_input():
    def divisors(**options):
        model = decoders.build("gpt2")
        expected, config = models.run(model), W8A8Config(calibration=calibrate(model, alpha=0.5, **options))
        gain = model.transformer.h[0].ln_1.weight.clone()
        assert relative_error(models.run(quantize(model, config)), expected) < 0.05
        assert not torch.equal(model.transformer.h[0].ln_1.weight, gain)
        return sum(name.endswith("input_divisor") for name in model.state_dict())

    assert (divisors(), divisors(folded_only=True)) == (2, 0)


def test_auto_leaves_a_layer_alone_where_smoothing_harms():
    """Whole numbers up to 127 round without any error, until they are divided."""
    layer, x = torch.nn.Sequential(torch.nn.Linear(64, 32)), torch.randint(-50, 50, (100, 64)).float()
    layer[0].weight.copy_(torch.randint(-50, 50, (32, 64)))
    x[:, 0] = layer[0].weight[:, 1] = 127
    quantize(layer, W8A8Config(calibration=calibrate(layer, [x]), rotate=False))
    assert not hasattr(layer[0], "input_divisor")


def test_auto_leaves_a_static_range_room_for_inputs_that_it_has_not_seen():
    """With heavy tails, the strongest smoothing fits the samples best, and saturates on other inputs."""
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(256, 64))
    seen, unseen = torch.randn(2, 1000, 256) ** 3 * torch.logspace(0, 2, 256)

    def error(alpha, x):
        config = W8A8Config(calibration=calibrate(layer, [seen], alpha), **SCHEMES["static_plain"])
        return relative_error(quantize(copy.deepcopy(layer), config)(x), layer(x))

    assert error(0.9, seen) < error("auto", seen)
    assert error("auto", unseen) < 0.8 * error(0.9, unseen)


@pytest.mark.parametrize("kept", ["gate_proj", "up_proj", "down_proj", "v_proj"])
@pytest.mark.filterwarnings("ignore:.*matches no module")
@pytest.mark.parametrize("family", ["llama", "dinov2"])
def test_a_float_layer_among_smoothed_ones_takes_its_share(family, kept, float_folder):
    original = models.build(family)
    config = W8A8Config(kept, calibration=calibrate(original, [models.FAMILIES[family].inputs()], alpha=1))
    model = models.FAMILIES[family].auto.from_pretrained(float_folder(family), quantization_config=config)
    assert relative_error(models.run(model, family), models.run(original, family)) < 0.04
    assert torch.equal(models.run(model, family), models.run(quantize(original, config), family))


def test_an_int8_head_takes_its_divisor_also_when_tied(float_folder):
    original = models.build("tied_qwen2")
    config = W8A8Config(quantize_lm_head=True, activations="static", calibration=calibrate(original, alpha=0.5))
    model = transformers.AutoModelForCausalLM.from_pretrained(float_folder("tied_qwen2"), quantization_config=config)
    assert hasattr(model.lm_head, "input_divisor") and relative_error(models.run(model), models.run(original)) < 0.06


@pytest.fixture
def saved(tmp_path):
    model = models.build("gpt2")
    quantize(model, W8A8Config(calibration=calibrate(model, alpha=0.5), activations="static")).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_divisor", None, "1 of its 2 `input_divisor`"),
        ("input_divisor", torch.ones(3), "should be float32 of shape"),
        ("input_scale", None, "input_scale is missing"),
        ("input_scale", torch.zeros(1), "must be positive and finite"),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, value, message, saved):
    tensors = load_file(saved / "model.safetensors") | {f"transformer.h.0.mlp.c_proj.{name}": value}
    save_file({key: item.clone() for key, item in tensors.items() if item is not None}, saved / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(saved)
