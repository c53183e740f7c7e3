"""Other tools' compressed-tensors checkpoints run on our layers with their own codes, or are refused by name."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModel, AutoModelForCausalLM, CompressedTensorsConfig

import hf_w8a8
from hf_w8a8 import W8A8Config
from hf_w8a8.checkpoint.format import NEEDS_US
from hf_w8a8.layers.rotated import rotate_in_blocks
from tests.support import decoders, foreign, models
from tests.support.foreign import BY_CHANNEL, DYNAMIC, STATIC, group, transform
from tests.support.oracle import relative_error

REFERENCE = Path(__file__).parents[3] / "shared" / "reference"
WIDE = {"intermediate_size": 256}
ALL_EXPERTS = {"num_experts_per_tok": 4}  # so that no rounding sends a token to another one
DOWN = "model.layers.1.mlp.down_proj"


def load(folder, auto=AutoModelForCausalLM, config=None, **options):
    config = config or W8A8Config()
    model, info = auto.from_pretrained(folder, quantization_config=config, output_loading_info=True, **options)
    assert auto is AutoModel or not any(info.values())
    return model


@torch.no_grad()
def run(model):
    return model(**decoders.prompt(model, padded=False))[0]


def reference_case(name):
    if not (folder := REFERENCE / f"compressed-tensors-{name}").exists():
        pytest.skip(f"needs {folder}, which the compressed-tensors library wrote")
    model, expected = load(folder), load_file(folder / "expected.safetensors")
    with torch.no_grad():
        logits = model(expected["input_ids"]).logits
    held, stored = model.state_dict(), load_file(folder / "model.safetensors")
    assert sum(tensor.dtype == torch.int8 for tensor in held.values()) == 14
    assert all(torch.equal(tensor, stored[name]) for name, tensor in held.items())
    return logits, expected["logits"], expected["float_logits"]


def test_the_static_reference_has_the_logits_of_the_library():
    ours, theirs, _ = reference_case("static")
    assert relative_error(ours, theirs) < 1e-3


def test_the_dynamic_reference_is_as_close_to_float_as_the_library():
    ours, theirs, exact = reference_case("dynamic")
    assert relative_error(ours, exact) < 1.15 * relative_error(theirs, exact)


def test_the_hadamard_reference_is_close_to_float():
    ours, _, exact = reference_case("hadamard")
    assert relative_error(ours, exact) < 0.04


def test_a_rotated_checkpoint_needs_no_config_and_the_stock_loader_is_refused(tmp_path):
    foreign.write(decoders.build("llama", **WIDE), tmp_path, block=64, turned=".*_proj")
    assert torch.equal(run(AutoModelForCausalLM.from_pretrained(tmp_path)), run(load(tmp_path)))
    pytest.importorskip("compressed_tensors")
    with pytest.raises(ValueError, match="would skip this checkpoint's rotation"):
        load(tmp_path, config=CompressedTensorsConfig())


def test_the_key_of_2024(tmp_path):
    foreign.write(decoders.build("llama", **WIDE), tmp_path)
    expected, config = run(load(tmp_path)), json.loads((tmp_path / "config.json").read_text())
    config["compression_config"] = config.pop("quantization_config")
    (tmp_path / "config.json").write_text(json.dumps(config))
    for model in (load(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path)):
        model.save_pretrained(tmp_path / "ours")
        assert torch.equal(run(model), expected) and torch.equal(run(load(tmp_path / "ours")), expected)


CASES = {
    "dynamic": ("llama", WIDE, {}),
    "static": ("llama", WIDE, {"static": 0.06}),
    "per tensor": ("llama", WIDE, {"per_tensor": True}),
    "bf16 scales": ("llama", WIDE, {"static": 0.06, "scale_dtype": torch.bfloat16}),
    "bias": ("qwen2", {}, {}),
    "head": ("llama", WIDE, {"layers": foreign.LINEAR + "|lm_head"}),
    "our rotation": ("llama", WIDE, {"block": 64, "turned": ".*_proj"}),
    "our rotation in part": ("llama", WIDE, {"block": 64, "turned": ".*down_proj"}),
    "blocks of 16": ("llama", WIDE, {"block": 16, "turned": ".*_proj", "static": 0.04}),
    "whole rows": ("llama", WIDE, {"turned": ".*(down|o)_proj"}),
    "experts": ("qwen3_moe", {}, {"scale_dtype": torch.bfloat16}),
    "experts per tensor": ("mixtral", ALL_EXPERTS, {"per_tensor": True}),
    "rotated experts": ("mixtral", WIDE | ALL_EXPERTS, {"block": 64, "turned": r".*(_proj|\.w\d)"}),
    "renamed": ("llava", {}, {"block": 32, "turned": "language_model.*o_proj", "scale_dtype": torch.float16}),
}
V3 = {"static", "bf16 scales", "our rotation in part", "blocks of 16", "whole rows", "renamed"}


@pytest.mark.parametrize("case", CASES)
def test_it_loads_with_the_same_codes_and_saves_in_our_format(case, device, tmp_path):
    family, sizes, options = CASES[case]
    original = decoders.build(family, **sizes)
    stored = foreign.write(original, tmp_path / "theirs", **options)
    assert any(tensor.min() == -128 for tensor in stored.values())
    model = load(tmp_path / "theirs", type(original), device_map=device)
    logits = run(model)
    assert relative_error(logits, run(original)) < 0.1  # a lost rotation or scale gives about 1
    assert type(model.config.quantization_config) is W8A8Config

    model.save_pretrained(tmp_path / "ours")
    saved = load_file(tmp_path / "ours" / "model.safetensors")
    assert saved.keys() == {key for key in stored if "had_input" not in key}
    for key, tensor in saved.items():
        assert tensor.dtype == (torch.float32 if key.endswith("_scale") else stored[key].dtype)
        assert (tensor == stored[key]).all(), key
    entry = foreign.read_entry(tmp_path / "ours")
    assert entry["hf_w8a8"]["format_version"] == 4 and entry["hf_w8a8"].get("imported", False) == (case in V3)
    assert entry["quantization_status"] == NEEDS_US or "turned" not in options

    reloaded, info = type(original).from_pretrained(tmp_path / "ours", device_map=device, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(run(reloaded), logits)
    assert reloaded.config.quantization_config.to_dict() == model.config.quantization_config.to_dict()
    assert relative_error(run(reloaded.dequantize()), run(original)) < 0.07
    assert reloaded.state_dict().keys() == original.state_dict().keys()


@pytest.mark.parametrize("fuse", [True, False])
def test_static_codes_reach_minus_128(fuse, device, tmp_path):
    """At a scale that saturates often, against float layers that round their inputs."""
    original = decoders.build("llama", num_hidden_layers=1)
    stored = foreign.write(original, tmp_path, static=0.005)
    model = load(tmp_path, config=W8A8Config(fuse=fuse), device_map=device)

    def simulate(lowest, step):
        simulated = copy.deepcopy(original).double()
        for name in models.int8_layers(model):
            layer = simulated.get_submodule(name)
            layer.weight.data = stored[f"{name}.weight"] * stored[f"{name}.weight_scale"].double()
            layer.register_forward_pre_hook(lambda _, x: (x[0] / step).round().clamp(lowest, 127) * step)
        return run(simulated)

    assert relative_error(run(model), simulate(-128, 0.005)) < relative_error(run(model), simulate(-127, 0.005)) / 4
    model.load_state_dict({key: 2 * t if "input_scale" in key else t for key, t in model.state_dict().items()})
    assert relative_error(run(model), simulate(-128, 0.01)) < 0.003


@pytest.mark.parametrize("options", [{}, {"static": 0.06}, {"block": 64, "turned": ".*down_proj"}])
def test_it_stays_int8_and_takes_the_fast_paths(options, device, tmp_path):
    foreign.write(decoders.build("llama", **WIDE).bfloat16(), tmp_path, **options)
    model = load(tmp_path, config=W8A8Config(kv_cache="int8"), device_map=device)
    before = model.get_memory_footprint()
    with torch.no_grad():
        assert model(models.ids(60, 256).to(device)).logits.isfinite().all()
    decoders.generate(model)
    assert [layer.weight.dtype for layer in models.int8_layers(model).values()] == [torch.int8] * 14
    assert model.get_memory_footprint() == before
    assert (hf_w8a8.summary(model).fusion, hf_w8a8.summary(model).kv_cache) == ("2 of 2", "INT8")


@pytest.mark.parametrize("block", [1, 2, 32, 128, 8192])
def test_turning_is_the_product_with_a_sylvester_matrix(block):
    rows = torch.randn(3, 2 * block)
    columns = torch.randperm(block)[:16]
    signs = torch.tensor([[(-1.0) ** (i & j).bit_count() for j in columns.tolist()] for i in range(block)])
    expected = rows.double().view(6, block) @ signs.double() / block**0.5
    assert relative_error(rotate_in_blocks(rows, block).view(6, block)[:, columns], expected) < 1e-6


def test_copies_another_class_and_offload_keep_scales_and_rotation(tmp_path):
    original = decoders.build("llama", **WIDE)
    foreign.write(original, tmp_path / "theirs", per_tensor=True, static=0.06, block=32, turned="model.*down_proj")
    model = load(tmp_path / "theirs", config=W8A8Config(fuse=False))
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(run(other), run(model))
    placement = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    placement |= {"model.layers.1": "disk", "lm_head": "cpu"}
    offloaded = load(tmp_path / "theirs", device_map=placement, offload_folder=tmp_path / "offload")
    assert torch.equal(run(offloaded), run(model))

    load(tmp_path / "theirs", AutoModel).save_pretrained(tmp_path / "base")
    assert torch.equal(run(AutoModelForCausalLM.from_pretrained(tmp_path / "base").model), run(model.model))


@pytest.fixture
def theirs(tmp_path):
    foreign.write(decoders.build("llama", **WIDE), tmp_path)
    return tmp_path


def test_other_spellings_of_the_same_scheme(theirs):
    expected = run(load(theirs))
    foreign.change_tensors(theirs, {f"{DOWN}.weight_zero_point": torch.zeros(64, 1, dtype=torch.int8)})
    for changes in (
        {"quantization_status": "frozen", "sparsity_config": {"format": "dense", "global_sparsity": 1.2}},
        {"config_groups": {"W8A8": ["Linear"]}, "ignore": None, "transform_config": None},
        {"config_groups": {"a": group({"group_size": -1}), "b": group(inputs=DYNAMIC | {"type": "INT", "new": 1})}},
        {"transform_config": transform(None, ["Linear"], "weight_output", type="random-hadamard")},
    ):
        foreign.change_entry(theirs, **changes)
        assert torch.equal(run(load(theirs)), expected)


def test_a_cache_scheme_and_passed_options_are_set_aside_with_a_warning(theirs):
    expected = run(load(theirs))
    with pytest.warns(UserWarning, match="options it was saved with apply"):
        assert torch.equal(run(load(theirs, config=W8A8Config("mlp"))), expected)
    foreign.change_entry(theirs, kv_cache_scheme=STATIC | {"type": "float"})
    foreign.change_tensors(theirs, {f"model.layers.0.self_attn.{kind}_scale": torch.ones(1) for kind in "kv"})
    with pytest.warns(UserWarning, match="kv_cache_scheme is not applied"):
        assert torch.equal(run(load(theirs)), expected)


def groups(*args, **more):
    return {"config_groups": {"fine": group(), "other": group(*args, **more)}}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (groups(BY_CHANNEL | {"symmetric": False}), r"asymmetric weights \(other\)"),
        (groups(inputs=DYNAMIC | {"symmetric": False}), "asymmetric activations"),
        (groups(BY_CHANNEL | {"strategy": "group", "group_size": 128}), "grouped weights.*128"),
        (groups(inputs=DYNAMIC | {"strategy": "group", "group_size": 32}), "grouped activations"),
        (groups(BY_CHANNEL | {"strategy": "block"}), "weights with static block scales"),
        (groups(BY_CHANNEL | {"num_bits": 4}), "4-bit int weights"),
        (groups(inputs=DYNAMIC | {"num_bits": 16}), "16-bit int activations"),
        (groups(BY_CHANNEL | {"type": "float"}), "8-bit float weights"),
        (groups(inputs=STATIC | {"dynamic": True}), "activations with dynamic tensor scales"),
        (groups(inputs=None), "weight-only"),
        (groups(None), "without quantized weights"),
        (groups(output_activations=STATIC), "output activations"),
        (groups(format="pack-quantized"), "storage format 'pack-quantized'"),
        ({"format": "dense"}, "storage format 'dense'"),
        ({"config_groups": {"W4A16": ["Linear"]}}, "preset scheme W4A16"),
        ({"config_groups": {}}, "no quantized layers"),
        ({"config_groups": {"group_0": 1}}, "damaged"),
        ({"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity.*sparse-24-bitmask"),
        ({"transform_config": transform(64, ["Linear"], type="random-hadamard")}, "type 'random-hadamard'"),
        ({"transform_config": transform(64, ["Linear"], randomize=True)}, "randomized"),
        ({"transform_config": transform(64, ["Linear"], "output")}, "transform at 'output'"),
        ({"transform_config": transform(64, ["LlamaAttention"], "k_cache")}, "transform at 'k_cache'"),
        ({"transform_config": transform(128, ["Linear"])}, "size 128 on 64 inputs"),
        ({"transform_config": transform(48, ["Linear"])}, "size 48"),
        ({"transform_config": transform(64, ["Embedding"])}, "before a float layer"),
        ({"transform_config": transform(64, ["model.layers.9.mlp.down_proj"])}, "no such layer"),
        ({"transform_config": transform(64, ["re:("])}, "damaged"),
        ({"config_groups": {"group_0": group(inputs=STATIC)}}, "input_scale is missing"),
    ],
)
def test_schemes_that_we_do_not_run(changes, cause, theirs):
    foreign.change_entry(theirs, **changes)
    with pytest.raises(ValueError, match=cause):
        load(theirs)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"{DOWN}.weight_scale": None}, "weight_scale is missing"),
        ({f"{DOWN}.weight_scale": torch.ones(64, 2)}, r"should be float of shape \(64, 1\)"),
        ({f"{DOWN}.weight_scale": torch.tensor([torch.nan])}, "holds NaN"),
        ({f"{DOWN}.input_scale": torch.ones(2)}, "should be one float"),
        ({f"{DOWN}.input_scale": torch.zeros(1)}, "must be positive"),
        ({f"{DOWN}.input_scale": None}, "static activations in some linear layers and dynamic"),
        ({"model.embed_tokens.weight": torch.ones(96, 64, dtype=torch.int8)}, "class Embedding"),
    ],
)
def test_tensors_that_do_not_fit(changes, cause, tmp_path):
    foreign.write(decoders.build("llama", **WIDE), tmp_path, static=0.06)
    foreign.change_entry(tmp_path, **groups(inputs=STATIC))
    foreign.change_tensors(tmp_path, changes)
    with pytest.raises(ValueError, match=cause):
        load(tmp_path)


def test_experts_that_we_do_not_run(tmp_path):
    original = decoders.build("qwen3_moe", moe_intermediate_size=64, **WIDE)
    foreign.write(original, tmp_path, static=0.06)
    assert relative_error(run(load(tmp_path)), run(original)) < 0.1
    foreign.change_tensors(tmp_path, {"model.layers.1.mlp.experts.3.up_proj.input_scale": torch.ones(1)})
    for cause, options in (
        ("experts with static activations", None),
        ("a transform on experts", {"block": 32, "turned": ".*_proj"}),
        ("a transform on experts", {"block": 64, "turned": r".*experts\.2\.up_proj"}),
        ("class Qwen3MoeTopKRouter", {"layers": foreign.LINEAR + r"|\.gate\.weight"}),
    ):
        if options:
            foreign.write(original, tmp_path, **options)
        with pytest.raises(ValueError, match=cause):
            load(tmp_path)


def test_without_our_config_transformers_loads_it_as_ever(theirs):
    pytest.importorskip("compressed_tensors")
    model = AutoModelForCausalLM.from_pretrained(theirs)
    assert type(model.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert relative_error(run(model), run(load(theirs))) < 0.06


@pytest.mark.parametrize("block", [32, 64])
def test_an_adapter_trains_and_merges_on_a_rotated_layer(block, tmp_path):
    peft = pytest.importorskip("peft")
    original = decoders.build("llama", **WIDE)
    foreign.write(original, tmp_path / "theirs", block=block, turned=".*down_proj")
    adapted = []
    for model in (original, load(tmp_path / "theirs")):
        torch.manual_seed(0)
        adapted.append(peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"], lora_alpha=32)))
    for (name, theirs), ours in zip(adapted[0].named_parameters(), adapted[1].parameters(), strict=True):
        if "lora_" in name:
            theirs.data = ours.data = torch.randn_like(theirs) / 15
    expected = run(adapted[0])
    with adapted[0].disable_adapter():
        assert relative_error(run(adapted[0]), expected) > 0.3
    assert relative_error(run(adapted[1]), expected) < 0.08

    for model in adapted:
        model(models.ids(2, 9), labels=models.ids(2, 9)).loss.backward()
    gradients = [torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]) for model in adapted]
    assert relative_error(gradients[1], gradients[0]) < 0.15
    adapted[1].merge_and_unload().save_pretrained(tmp_path / "merged")
    assert relative_error(run(AutoModelForCausalLM.from_pretrained(tmp_path / "merged")), expected) < 0.08


def test_a_static_opt_keeps_its_float_attention(device, tmp_path):
    """Our own static OPT is INT8 throughout, with scales that these files lack."""
    original = models.build("opt")
    foreign.write(original, tmp_path / "theirs", static=0.03)
    model = load(tmp_path / "theirs", device_map=device)
    assert len(models.int8_layers(model)) == 12 and relative_error(run(model), run(original)) < 0.05
    model.save_pretrained(tmp_path / "ours")
    assert torch.equal(run(AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map=device)), run(model))
