"""`export` writes what vLLM's loader takes and what the compressed-tensors library runs, or says what to change."""

import copy
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_w8a8 import W8A8Config, calibrate, export, quantize
from hf_w8a8.checkpoint.format import NEEDS_US
from hf_w8a8.quantizer import to_compressed_tensors
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from tests.support import decoders, foreign, internlm, internvl, models, opt
from tests.support.oracle import relative_error
from tests.support.stock import load_elsewhere

WIDE = {"intermediate_size": 128}
PLAIN = {"rotate": False}
MIXTURES = ("mixtral", "qwen3_moe")


@torch.no_grad()
def run(model):
    return model(**decoders.prompt(model, padded=False))[0]


def by_the_recipe(original, **options):
    calibration = calibrate(original, [decoders.prompt(original, padded=False)], 0.5, folded_only=True)
    return quantize(copy.deepcopy(original), W8A8Config(calibration=calibration, rotate=False, **options))


def assert_described(folder, original):
    """An engine builds each layer from the entry and the name in the files, and rejects a tensor it did not expect."""
    original.save_pretrained(folder.with_name("float"))
    floats, tensors = (load_file(each / "model.safetensors") for each in (folder.with_name("float"), folder))
    entry = foreign.read_entry(folder)
    (group,) = entry["config_groups"].values()
    expected = {}
    for key, tensor in floats.items():
        name, expected[key] = key.removesuffix(".weight"), (tensor.shape, tensor.dtype)
        is_ignored = any(re.match(each[3:], name) if each[:3] == "re:" else each == name for each in entry["ignore"])
        if key.endswith(".weight") and tensor.ndim == 2 and not is_ignored and not re.search(r"embed\w*$", name):
            expected |= {key: (tensor.shape, torch.int8), f"{key}_scale": ((len(tensor), 1), torch.float32)}
            if not group["input_activations"]["dynamic"]:
                expected[f"{name}.input_scale"] = (1,), torch.float32
    assert {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()} == expected
    return entry


@pytest.mark.subprocess
def test_the_recipe_exports_the_common_families_and_plain_transformers_runs_them(tmp_path):
    originals = {family: decoders.build(family) for family in decoders.FUSED}
    originals |= {family: models.build(family) for family in ("opt", "falcon", "bloom")}
    if originals["gemma2"]._supports_sdpa:  # as it will be loaded
        originals["gemma2"].set_attn_implementation("sdpa")
    quantized = {family: by_the_recipe(original) for family, original in originals.items()}
    for name, family, options in (
        ("static", "starcoder2", {"activations": "static"}),
        ("head", "llama", {"quantize_lm_head": True}),
        ("float tower", "llava", {"modules_to_not_convert": ["vision_tower", "linear_1"]}),
        ("float experts", "mixtral", {"modules_to_not_convert": "experts"}),
    ):
        originals[name], quantized[name] = originals[family], by_the_recipe(originals[family], **options)

    cases = {}
    for name, model in quantized.items():
        export(model, folder := tmp_path / name / "export")
        assert_described(folder, originals[name])
        assert torch.equal(run(type(originals[name]).from_pretrained(folder)), run(model)), name
        cases[name] = type(model).__name__, str(folder), decoders.prompt(model, padded=False)
    assert foreign.read_entry(tmp_path / "head/export")["config_groups"]["group_0"]["targets"][1] == "re:.*lm_head$"

    pytest.importorskip("compressed_tensors")
    for name, result in load_elsewhere(cases, tmp_path).items():
        if name in (*MIXTURES, "float experts"):
            assert NEEDS_US in result, name
        else:
            assert not isinstance(result, str), (name, result)
            exact = run(originals[name])
            assert relative_error(torch.tensor(result), exact) < 1.3 * relative_error(run(quantized[name]), exact), name
            assert relative_error(torch.tensor(result), exact) < 0.1, name


def test_a_rotated_export_runs_with_the_transform_of_the_library(tmp_path):
    original = decoders.build("llama", **WIDE)
    model = quantize(copy.deepcopy(original), W8A8Config("layers.0.mlp"))
    with pytest.warns(UserWarning, match="only vLLM runs it.*SGLang"):
        export(model, tmp_path / "export")
    entry = assert_described(tmp_path / "export", original)
    assert entry["quantization_status"] == NEEDS_US  # transformers would skip the rotation

    library = pytest.importorskip("compressed_tensors.transform")
    tensors = load_file(tmp_path / "export" / "model.safetensors")
    for key in [key for key in tensors if key.endswith("_scale")]:
        tensors[key.removesuffix("_scale")] = tensors[key.removesuffix("_scale")] * tensors.pop(key)
    rotated = copy.deepcopy(original)
    rotated.load_state_dict(tensors)
    assert relative_error(run(rotated), run(original)) > 0.5
    config = library.TransformConfig.model_validate(entry["transform_config"])
    (scheme,) = config.config_groups.values()
    scheme.apply = [step for step in scheme.apply if step.is_online()]
    library.apply_transform_config(rotated, config)
    assert relative_error(run(rotated), run(original)) < 0.04


@pytest.mark.filterwarnings("ignore:This export is rotated")
def test_an_imported_model_goes_out_as_it_came(device, tmp_path):
    original = decoders.build("llama", **WIDE)
    stored = foreign.write(original, tmp_path / "theirs", static=0.06, block=32, turned=".*down_proj")
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path / "theirs", quantization_config=W8A8Config(), device_map=device
    )
    export(model, tmp_path / "export")
    assert all(torch.equal(t, stored[key]) for key, t in load_file(tmp_path / "export/model.safetensors").items())
    (rotation,) = assert_described(tmp_path / "export", original)["transform_config"]["config_groups"].values()
    assert rotation["head_dim"] == 32
    assert rotation["apply"][0]["targets"] == [f"model.layers.{index}.mlp.down_proj" for index in (0, 1)]


def tied():
    return decoders.build("llama", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (lambda: decoders.build("llama", attention_bias=True), {}, "without bias.*q_proj.*rotate=False"),
        (decoders.build, {}, "pads the 100 inputs.*rotate=False"),
        (decoders.build, PLAIN | {"modules_to_not_convert": "k_proj"}, "joins q_proj and k_proj and v_proj"),
        (decoders.build, PLAIN | {"modules_to_not_convert": "1.mlp.up_proj"}, "joins gate_proj and up_proj"),
        (lambda: decoders.build("mixtral", **WIDE), {}, "does not rotate the inputs of experts"),
        (lambda: decoders.build("mixtral"), PLAIN | {"activations": "static"}, "experts.*activations='dynamic'"),
        (lambda: decoders.build("gpt_oss"), PLAIN, "as a stack"),
        (lambda: decoders.build("gemma"), PLAIN | {"calibration": True}, "not folded.*folded_only=True"),
        (lambda: decoders.build("gpt2"), PLAIN, "Conv1D"),
        (opt.build, PLAIN | {"activations": "static"}, "INT8 attention"),
        (tied, PLAIN | {"quantize_lm_head": True}, "untied lm_head"),
        (lambda: decoders.build("llama", **WIDE), {"quantize_lm_head": True}, "does not rotate the input of lm_head"),
        (
            lambda: decoders.build("llava"),
            {"modules_to_not_convert": ["vision_tower", "multi_modal_projector", "mlp"]},
            "composite model",
        ),
    ],
)
def test_what_vllm_cannot_run_is_refused_with_the_remedy(build, options, cause, tmp_path):
    original = build()
    if "calibration" in options or "activations" in options:
        options = options | {"calibration": calibrate(original, [models.ids(2, 9)], 0.5)}
    with torch.device("meta"):
        empty = type(original)(copy.deepcopy(original.config))
    quantizer = W8A8Quantizer(W8A8Config(**options), pre_quantized=False)
    quantizer.preprocess_model(empty, device_map=None)
    with pytest.raises(ValueError, match=cause):
        to_compressed_tensors.check_plan(empty, quantizer)
    assert not models.int8_layers(empty)

    with pytest.raises(ValueError, match=cause):
        export(quantize(original, W8A8Config(**options)), tmp_path / "export")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "in_float"), [("internlm2", ["mlp1"]), ("s1_moe", ["vision_tower", "multi_modal_projector"])]
)
def test_internvl_exports_with_the_parts_in_float_that_vllm_needs(kind, in_float, tmp_path):
    internvl.write(tmp_path / "source", kind)

    def load(*names):
        return AutoModelForCausalLM.from_pretrained(tmp_path / "source", quantization_config=W8A8Config(names, **PLAIN))

    with pytest.raises(ValueError, match=f"in float. Name {' and '.join(in_float)} in"):
        export(load(), tmp_path / "export")
    with pytest.warns(UserWarning, match=r"own code.*Copy the original's \*\.py"):
        export(load(*in_float), tmp_path / "export")
    assert_described(tmp_path / "export", AutoModelForCausalLM.from_pretrained(tmp_path / "source"))


def test_a_partial_lora_is_refused(tmp_path):
    internlm.write(tmp_path / "source", "vl")
    with pytest.raises(ValueError, match="no Partial LoRA"):
        export(internlm.load(tmp_path / "source", PLAIN), tmp_path / "export")


def test_an_offloaded_model_exports_the_same_tensors(load, tmp_path):
    placement = {f"model.{name}": "cpu" for name in ("embed_tokens", "layers.0", "norm", "rotary_emb")}
    placement |= {"model.layers.1": "disk", "lm_head": "cpu"}
    export(load(rotate=False, device_map=placement, offload_folder=tmp_path / "offload"), tmp_path / "offloaded")
    export(load(rotate=False), tmp_path / "resident")
    torch.testing.assert_close(
        *(load_file(tmp_path / name / "model.safetensors") for name in ("offloaded", "resident")), rtol=0, atol=0
    )


def test_wrong_arguments(load, tmp_path):
    model = load(rotate=False)
    for error, cause, arguments in (
        (TypeError, "takes a model, not str", ("name", tmp_path / "new")),
        (ValueError, "no transformers model that hf_w8a8 has quantized", (models.build(), tmp_path / "new")),
        (ValueError, "no transformers model", (load(rotate=False).dequantize(), tmp_path / "new")),
        (ValueError, "overlaps the source", (model, model.name_or_path)),
    ):
        with pytest.raises(error, match=cause):
            export(*arguments)
    with pytest.raises(TypeError, match="`tokenizer` takes"):
        export(model, tmp_path / "new", tokenizer="name")
    peft = pytest.importorskip("peft")
    with pytest.raises(ValueError, match="PEFT adapters"):
        export(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])), tmp_path / "new")
    assert not any(tmp_path.iterdir())


def test_the_folder_appears_whole_or_not_at_all(load, tmp_path):
    class Tokenizer:
        disk_is_full = True

        def save_pretrained(self, folder):
            (folder / "tokenizer.json").write_text("{}")
            if self.disk_is_full:
                raise OSError("No space left on device")

    model, tokenizer = load(rotate=False), Tokenizer()
    before = model.config.to_dict()["quantization_config"]
    with pytest.raises(OSError, match="No space"):
        export(model, tmp_path / "export", tokenizer=tokenizer)
    assert not any(tmp_path.iterdir())
    tokenizer.disk_is_full = False
    export(model, str(tmp_path / "export"), tokenizer=tokenizer)
    assert {"config.json", "model.safetensors", "tokenizer.json"} <= {f.name for f in (tmp_path / "export").iterdir()}
    with pytest.raises(FileExistsError):
        export(model, tmp_path / "export")
    assert model.config.to_dict()["quantization_config"] == before
