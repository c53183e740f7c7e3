"""accelerate's `device_map`: a model that is spread or offloaded gives the resident model's logits, bit for bit."""

import shutil

import pytest
import torch
from accelerate import cpu_offload
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import decoders, models, opt
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
UP = "model.layers.1.mlp.up_proj.weight"
# An offloaded layer runs unfused, which rounds otherwise on a GPU.
UNFUSED = {"fuse": False}


def placement(model, first, *later):
    """The last layers go to the `later` places, and all else to the `first`."""
    name, stack = [item for item in model.named_modules() if isinstance(item[1], torch.nn.ModuleList)][-1]
    layers = {f"{name}.{len(stack) - len(later) + index}": place for index, place in enumerate(later)}

    def walk(path, module):
        if not any(layer.startswith(path) for layer in layers):
            return {path[:-1]: layers.get(path[:-1], first)}
        return {k: v for name, child in module.named_children() for k, v in walk(f"{path}{name}.", child).items()}

    return walk("", model)


def assert_same(model, resident):
    actual, expected = (decoders.generate(each, decoders.prompt(resident)) for each in (model, resident))
    assert torch.equal(actual.sequences, expected.sequences)
    assert torch.equal(actual.logits[0], expected.logits[0])
    # On a GPU the resident model decodes through a graph, with an attention kernel of its own.
    assert relative_error(torch.cat(actual.logits), torch.cat(expected.logits)) <= 0.015 * (
        resident.device.type != "cpu"
    )


def check(original, config, places, folder, **options):
    """From the float files and from the INT8 ones. `places` starts with the device of the resident model."""
    load, places = type(original).from_pretrained, placement(original, *places)
    original.save_pretrained(folder / "float", max_shard_size="100KB")
    resident = load(folder / "float", quantization_config=config, device_map=next(iter(places.values())))
    resident.save_pretrained(folder / "int8", max_shard_size="100KB")
    for name, given in (("float", config), ("int8", W8A8Config(**UNFUSED))):
        options["offload_folder"] = folder / f"offload-{name}"
        model = load(folder / name, quantization_config=given, device_map=places, **options)
        assert_same(model, resident)
        assert hf_w8a8.summary(model).bytes_after == hf_w8a8.summary(resident).bytes_after
        for path in (path for path, place in places.items() if place == "disk"):
            assert all(parameter.is_meta for parameter in model.get_submodule(path).parameters())
        yield model, resident


def main(device):
    return 0 if device == "cuda" else device


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "qwen3_moe", "gpt_oss", "llava"])
def test_layers_on_disk(family, device, tmp_path):
    config = W8A8Config(**UNFUSED)
    for model, resident in check(decoders.build(family), config, (main(device), "disk", "disk"), tmp_path):
        assert any(layer.quantized and layer.path.endswith("offloaded") for layer in hf_w8a8.summary(model).layers)
        model.save_pretrained(tmp_path / "again")
        again = type(model).from_pretrained(tmp_path / "again", device_map=device)
        torch.testing.assert_close(again.state_dict(), resident.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("kind", ["dynamic", "static", "opt", "experts"])
def test_calibrated_layers_on_disk(kind, offload_buffers, tmp_path):
    """Smoothing also changes norms and biases, which must not be read from the float files either."""
    original = opt.build() if kind == "opt" else decoders.build("mixtral" if kind == "experts" else "qwen2")
    calibration = hf_w8a8.calibrate(original, [models.ids(8, 24)], alpha=0.5)
    activations = "static" if kind in ("static", "opt") else "dynamic"
    config = W8A8Config(calibration=calibration, activations=activations, rotate=kind != "opt", **UNFUSED)
    assert len(list(check(original, config, ("cpu", "disk"), tmp_path, offload_buffers=offload_buffers))) == 2


@pytest.mark.parametrize("family", ["llama", "tied_qwen2"])
def test_a_whole_model_on_disk(family, load, tmp_path):
    model = load(family, device_map={"": "disk"}, offload_folder=tmp_path)
    with torch.no_grad():
        assert torch.equal(model(**models.text()).logits, models.run(load(family)))


def test_bin_files_on_disk(load, tmp_path):
    original = models.build()
    original.config.save_pretrained(tmp_path)
    torch.save(original.state_dict(), tmp_path / "pytorch_model.bin")
    options = {"device_map": placement(original, "cpu", "disk"), "offload_folder": tmp_path / "offload"}
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=W8A8Config(), **options)
    assert torch.equal(models.run(model), models.run(load()))


def test_resident_layers_stay_fused(load, tmp_path):
    model = load(device_map=placement(models.build(), "cpu", "disk"), offload_folder=tmp_path)
    assert torch.equal(models.run(model), models.run(load()))
    assert hf_w8a8.summary(model).fusion == "1 of 2 (1 x self_attn.q_proj is offloaded)"


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_loaded_model_offloaded_to_memory(family):
    """The hooks that a "cpu" entry gets when there is a GPU."""
    model, resident = decoders.pair(family)
    assert_same(cpu_offload(model, torch.device("cpu")), resident)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_quantizing_onto_disk_needs_a_folder(load):
    with pytest.raises(ValueError, match="provide an `offload_folder`"):
        load(device_map=placement(models.build(), "cpu", "disk"))


@pytest.mark.parametrize(
    ("damage", "cause"), [(lambda weight: weight / 0, "holds NaN"), (lambda weight: weight[:50].clone(), "has shape")]
)
def test_a_bad_weight_on_its_way_to_disk_is_named(damage, cause, float_folder, tmp_path):
    folder = shutil.copytree(float_folder("llama"), tmp_path / "damaged")
    tensors = load_file(float_folder("llama") / "model.safetensors")
    save_file(tensors | {UP: damage(tensors[UP])}, folder / "model.safetensors")
    options = {"device_map": placement(models.build(), "cpu", "disk"), "offload_folder": tmp_path / "offload"}
    with pytest.raises(ValueError, match=f"{UP} {cause}"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=W8A8Config(), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_gpu_with_memory_and_disk_behind_it(family, tmp_path):
    original = decoders.build(family, num_hidden_layers=3)
    for model, _ in check(original, W8A8Config(**UNFUSED), (0, "cpu", "disk"), tmp_path):
        paths = [layer.path for layer in hf_w8a8.summary(model).layers if layer.quantized]
        assert all("kernels for sm_" in path for path in paths)
        assert 3 * sum(path.endswith("offloaded") for path in paths) == 2 * len(paths)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_two_gpus_while_the_first_is_current(family, tmp_path):
    for model, _ in check(decoders.build(family), W8A8Config(**UNFUSED), (0, 1), tmp_path):
        assert model.model.layers[1].self_attn.q_proj.weight.device.index == 1
        assert hf_w8a8.summary(model).graphs == "1 captured"
