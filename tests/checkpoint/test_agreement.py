"""The layers decide what is saved, and the files what is loaded, whatever a config says."""

import copy
import io
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM as LM

from hf_w8a8 import W8A8Config, calibrate, export, quantize, summary
from tests.support import decoders, lora, models
from tests.support.models import run
from tests.support.oracle import relative_error
from tests.support.processes import ROOT

PLAIN = W8A8Config(rotate=False)
RELEASED = ROOT / "tests/checkpoint/released"


def llama(seed=0):
    torch.manual_seed(seed)
    return LM.from_config(transformers.LlamaConfig(**models.DECODER | {"intermediate_size": 128})).eval()


def calibrated(model, alpha=0.7, **options):
    return quantize(model, W8A8Config(calibration=calibrate(model, [models.text()], alpha), **options))


def reloaded(model, folder, **options):
    model.save_pretrained(folder, **options)
    return type(model).from_pretrained(folder)


@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("llama", {"model.layers": True}),
        ("llama", {"model": False}),
        ("llama", {"model.layers.1.mlp": True, "model.layers.0": True}),
        ("llama", {"model.layers.0.self_attn": True, "model.layers.1": False}),
        ("tied_qwen2", {"lm_head": True}),
        ("mixtral", {"model.layers.0": True}),
        ("llava", {"model.vision_tower": True}),
    ],
)
def test_a_model_saves_the_parts_that_were_quantized(family, parts, tmp_path):
    model = models.build(family)
    for name, rotate in parts.items():
        quantize(model.get_submodule(name), W8A8Config(rotate=rotate))
    again = reloaded(model, tmp_path)
    assert models.int8_layers(again).keys() == models.int8_layers(model).keys()
    assert relative_error(run(again, family), run(model, family)) < 1e-6


def test_parts_that_no_checkpoint_describes_are_refused_before_anything_is_written(tmp_path):
    model = models.build()  # its MLP's width is no multiple of 64
    quantize(model.model.layers[0]), quantize(model.model.layers[1], PLAIN)
    with pytest.raises(ValueError, match="same options"):
        model.save_pretrained(tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_a_part_of_a_calibrated_model_saves_alone_with_its_folds(tmp_path):
    part = calibrated(llama()).model
    again = reloaded(part, tmp_path)
    assert torch.equal(run(again), run(part))
    assert relative_error(again.dequantize().layers[0].input_layernorm.weight, torch.ones(64)) < 1e-6


def test_models_on_one_config_each_save_their_own(tmp_path):
    config = llama().config
    rotated, plain, in_float = (transformers.LlamaForCausalLM(config).eval() for _ in range(3))
    quantize(rotated), quantize(plain, PLAIN)
    for name, model in enumerate((rotated, in_float, plain)):
        assert torch.equal(run(reloaded(model, tmp_path / str(name))), run(model))
    plain.dequantize()
    assert torch.equal(run(reloaded(rotated, tmp_path / "later")), run(rotated))


def test_a_state_dict_that_is_passed_is_the_one_saved(tmp_path):
    other = quantize(llama(1))
    assert torch.equal(run(reloaded(quantize(llama()), tmp_path, state_dict=other.state_dict())), run(other))


@pytest.mark.parametrize("sizes", [("1GB", "30KB"), ("30KB", "1GB")])
@pytest.mark.parametrize("kinds", [(PLAIN, W8A8Config()), (None, PLAIN), (PLAIN, None), (PLAIN, PLAIN)])
def test_a_save_replaces_the_one_before(kinds, sizes, tmp_path):
    for seed, (config, size) in enumerate(zip(kinds, sizes, strict=True)):
        model = quantize(llama(seed), config) if config else llama(seed)
        again = reloaded(model, tmp_path, max_shard_size=size)
    assert relative_error(run(again), run(model)) < 1e-6
    assert (tmp_path / "model.safetensors").exists() != (tmp_path / "model.safetensors.index.json").exists()


def test_a_folder_that_holds_two_saves_is_refused_unless_they_are_equal(tmp_path):
    model = quantize(llama())
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")

    def load_beside(older):
        older.save_pretrained(tmp_path / "single")
        shutil.copy(tmp_path / "single/model.safetensors", tmp_path / "shards")
        return LM.from_pretrained(tmp_path / "shards")

    assert torch.equal(run(load_beside(model)), run(model))
    with pytest.raises(ValueError, match="two saves"):
        load_beside(quantize(llama(1)))


def test_weights_beside_the_config_of_another_scheme_are_refused(tmp_path):
    quantize(llama()).save_pretrained(tmp_path / "rotated")
    quantize(llama(), PLAIN).save_pretrained(tmp_path / "plain")
    shutil.copy(tmp_path / "plain/config.json", tmp_path / "rotated")
    with pytest.raises(ValueError, match="rotated in blocks of 64, but the config says dynamic, not rotated"):
        LM.from_pretrained(tmp_path / "rotated")


def test_a_model_cannot_save_over_the_files_that_it_reads(tmp_path):
    quantize(llama()).save_pretrained(tmp_path)
    model = LM.from_pretrained(tmp_path, device_map={"model": "disk", "lm_head": "cpu"})
    with pytest.raises(ValueError, match="another folder"):
        model.save_pretrained(tmp_path)


@pytest.mark.parametrize("released", [False, True])
def test_the_files_win_over_a_config_that_is_passed(released, tmp_path):
    folder = RELEASED / "v1-llama-rotated" if released else tmp_path
    if not released:
        calibrated(llama(), activations="static").save_pretrained(folder)
    ids, in_float = {"input_ids": torch.tensor([[3, 4, 5]])}, transformers.AutoConfig.from_pretrained(folder)
    del in_float.quantization_config
    plain = quantize(LM.from_config(copy.deepcopy(in_float)), PLAIN).config
    for options in ({"config": plain}, {"config": in_float, "quantization_config": W8A8Config()}):
        assert torch.equal(LM.from_pretrained(folder, **options)(**ids)[0], LM.from_pretrained(folder)(**ids)[0])
    with pytest.raises(ValueError, match="holds INT8 codes"):
        LM.from_pretrained(folder, config=in_float)


def test_another_tools_config_does_not_hand_rotated_files_to_its_loader(tmp_path):
    pytest.importorskip("compressed_tensors")
    quantize(llama()).save_pretrained(tmp_path)
    config = quantize(llama(), PLAIN).config
    config.quantization_config = {name: value for name, value in config.quantization_config if name != "hf_w8a8"}
    with pytest.raises(ValueError, match="of another checkpoint"):
        LM.from_pretrained(tmp_path, config=config)


def test_codes_in_a_state_dict_do_not_fill_a_float_model():
    state, model = quantize(llama(1)).state_dict(), llama()
    with pytest.raises(ValueError, match="holds INT8 codes"):
        type(model).from_pretrained(None, config=model.config, state_dict=state)
    with pytest.raises(TypeError, match="cannot take INT8 codes"):
        model.load_state_dict(state, strict=False)
    assert torch.equal(run(model), run(llama()))


def through_torch(state, _):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state, folder):
    save_file(state, folder / "state")
    return load_file(folder / "state")


KINDS = {
    "float": lambda model: model,
    "rotated": quantize,
    "plain": lambda model: quantize(model, PLAIN),
    "static": lambda model: calibrated(model, activations="static"),
}


@pytest.mark.parametrize("carry", [through_torch, through_safetensors])
@pytest.mark.parametrize("target", list(KINDS)[1:])
def test_load_state_dict_takes_its_own_scheme_and_else_changes_nothing(target, carry, tmp_path):
    model = KINDS[target](llama())
    before = lora.snapshot(model)
    for kind in KINDS.keys() - {target}:
        source = llama()
        source.model.embed_tokens.weight.data *= 2  # the first to be copied
        with pytest.raises((TypeError, ValueError)):
            model.load_state_dict(carry(KINDS[kind](source).state_dict(), tmp_path), strict=False)
        assert lora.snapshot(model) == before
    other = KINDS[target](llama(1))
    model.load_state_dict(carry(other.state_dict(), tmp_path))
    assert torch.equal(run(model), run(other))


@pytest.mark.parametrize("name", ["model.layers", "model.layers.0", "model.layers.0.mlp.up_proj"])
def test_a_part_checks_its_state_dict_too(name):
    model, other = llama(), llama(1)
    quantize(model.model.layers), quantize(other.model.layers, PLAIN)
    before = run(model)
    with pytest.raises(ValueError, match="rotated in another way"):
        model.get_submodule(name).load_state_dict(other.get_submodule(name).state_dict())
    assert torch.equal(run(model), before)


def test_a_checkpoint_loads_shard_by_shard(tmp_path):
    model, other = quantize(llama()), quantize(llama(1))
    other.save_pretrained(tmp_path, max_shard_size="8KB")
    for file in tmp_path.glob("*.safetensors"):
        model.load_state_dict(load_file(file), strict=False)
    assert torch.equal(run(model), run(other))


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3"])
@pytest.mark.parametrize("way", ["in memory", "reloaded", "through a state dict"])
def test_dequantizing_gives_the_original_channels(family, way, tmp_path):
    original = decoders.build(family)
    model = calibrated(copy.deepcopy(original), modules_to_not_convert="layers.0.mlp")
    if way == "through a state dict":
        state, model = (
            model.state_dict(),
            calibrated(copy.deepcopy(original), 0.3, modules_to_not_convert="layers.0.mlp"),
        )
        model.load_state_dict(state)
    restored = (reloaded(model, tmp_path) if way == "reloaded" else model).dequantize()
    for name, tensor in original.named_parameters():
        assert relative_error(restored.get_parameter(name), tensor) < 0.03, name


def test_an_adapter_stays_right_as_its_model_is_dequantized():
    ours, original = map(lora.adapt, lora.twins(calibrated=True))
    lora.logits(ours)
    ours.dequantize()
    assert relative_error(lora.logits(ours), lora.logits(original)) < 0.03


def test_a_refused_dequantization_changes_nothing():
    model = LM.from_pretrained(RELEASED / "v2-opt-all-int8")
    before = lora.snapshot(model)
    for dtype, message in ((torch.float64, "not torch.float64"), (None, "does not say how")):
        with pytest.raises(ValueError, match=message):
            model.dequantize(dtype)
        assert lora.snapshot(model) == before


def test_a_passed_config_changes_only_the_options_that_it_names(tmp_path):
    quantize(llama(), W8A8Config(kv_cache="int8", fuse=False)).save_pretrained(tmp_path)
    assigned = W8A8Config()
    assigned.fuse = True
    for passed, expected in (
        (W8A8Config(), (False, "INT8")),
        (assigned, (True, "INT8")),
        (W8A8Config(kv_cache=None), (False, "float")),
        (W8A8Config(fuse=True).to_dict(), (True, "INT8")),
    ):
        found = summary(LM.from_pretrained(tmp_path, quantization_config=passed))
        assert (found.fusion == "2 of 2", found.kv_cache) == expected


def engines_that_load(folder):
    """The first thing that each does with the entry, as vLLM 0.36 and SGLang 1.0 do it."""
    entry = json.loads((folder / "config.json").read_bytes())["quantization_config"]
    arguments = pytest.importorskip("compressed_tensors.quantization").QuantizationArgs
    try:
        arguments.model_validate(entry["config_groups"]["group_0"]["weights"])
    except ValueError as error:
        assert "hf_w8a8.export" in str(error)
        return set()
    return {"vLLM", "SGLang"} if isinstance(entry.get("quant_algo", ""), str) else {"vLLM"}


@pytest.mark.filterwarnings("ignore:This export is rotated")
@pytest.mark.parametrize(
    ("family", "rotate", "saved", "exported"),
    [
        ("llama", False, {"vLLM", "SGLang"}, {"vLLM", "SGLang"}),
        ("llama", True, set(), {"vLLM"}),
        ("mixtral", False, set(), {"vLLM", "SGLang"}),
        ("mixtral", True, set(), None),
        ("llava", False, set(), {"vLLM"}),
    ],
)
def test_an_engine_that_would_misread_a_folder_fails_on_it(family, rotate, saved, exported, tmp_path):
    model = quantize(llama() if family == "llama" else models.build(family), W8A8Config(rotate=rotate))
    model.save_pretrained(tmp_path / "saved")
    assert engines_that_load(tmp_path / "saved") == saved
    if exported:
        export(model, tmp_path / "exported")
        assert engines_that_load(tmp_path / "exported") == exported
