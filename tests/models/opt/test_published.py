"""Checkpoints and ranges in the layouts that SmoothQuant's authors publish."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import models, opt
from tests.support.oracle import relative_error

pytestmark = pytest.mark.usefixtures("without_gradients")
IDS = torch.randint(3, 90, (2, 37), generator=torch.Generator().manual_seed(7))
BLOCK = "model.decoder.layers.1"


def write(folder, tensors, kind="safetensors"):
    config = opt.build().config
    config.architectures, config.dtype = ["Int8OPTForCausalLM"], tensors["model.decoder.embed_tokens.weight"].dtype
    config.save_pretrained(folder)
    if kind == "bin":
        torch.save(
            tensors | {"lm_head.weight": tensors["model.decoder.embed_tokens.weight"]}, folder / "pytorch_model.bin"
        )
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


def load(folder, config=None, auto=AutoModelForCausalLM, **options):
    return auto.from_pretrained(folder, quantization_config=config or W8A8Config(), **options)


def in_half_with_wide_biases(tensors):
    halves = {name: item.half() if item.is_floating_point() else item for name, item in tensors.items()}
    return halves | {
        name: item[None] for name, item in tensors.items() if name.endswith(("proj.bias", "fc1.bias", "fc2.bias"))
    }


@pytest.mark.parametrize(("kind", "stored"), [("safetensors", dict), ("bin", in_half_with_wide_biases)])
def test_a_checkpoint_keeps_its_codes_and_its_meaning(kind, stored, device, tmp_path):
    original = opt.build()
    tensors = stored(opt.export(original))
    model, info = load(write(tmp_path, tensors, kind), dtype=torch.float32, device_map=device, output_loading_info=True)
    assert not any(info.values()) and "2 of 2" in hf_w8a8.summary(model).fusion
    layers = models.int8_layers(model)
    assert len(layers) == 12 and all(
        torch.equal(layers[name].weight.cpu(), tensors[f"{name}.weight"]) for name in layers
    )

    logits, expected = model(IDS.to(device)).logits, original(IDS).logits
    theirs, with_fine_weights = (opt.simulate_original(tensors, original.config, IDS, steps) for steps in (127, 2**20))
    assert relative_error(logits[:, 0], theirs[:, 0]) < 1e-3  # a first token's one probability is exact in both
    assert relative_error(logits, with_fine_weights) < 0.5 * relative_error(theirs, expected)
    assert relative_error(logits, expected) < relative_error(theirs, expected)


def test_it_generates_and_saves_in_our_format(device, tmp_path):
    model, ids = (
        load(write(tmp_path, in_half_with_wide_biases(opt.export(opt.build())), "bin"), device_map=device),
        IDS.to(device),
    )
    assert model.dtype == torch.float16 and relative_error(model(ids).logits, opt.build()(IDS).logits) < 0.15
    assert torch.equal(load(tmp_path, auto=AutoModel, device_map=device)(ids)[0], model.model(ids)[0])
    model.save_pretrained(tmp_path / "ours")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", device_map=device)
    assert again.config.architectures == ["OPTForCausalLM"]
    assert torch.equal(again.generate(ids, max_new_tokens=4), model.generate(ids, max_new_tokens=4))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("self_attn.qk_bmm.a", None, r"qk_bmm\.a is missing"),
        ("fc1.bias", None, r"fc1\.bias is missing"),
        ("fc2.a", torch.tensor(torch.nan), r"fc2\.a should be one positive number"),
        ("fc2.weight", torch.zeros(64, 160), r"fc2\.weight should be int8"),
        ("fc1.bias", torch.zeros(160), r"fc1\.bias should be int8"),
    ],
)
def test_a_damaged_checkpoint_is_refused(name, value, message, tmp_path):
    tensors = opt.export(opt.build()) | {f"{BLOCK}.{name}": value}
    with pytest.raises(ValueError, match=message):
        load(write(tmp_path, {key: item for key, item in tensors.items() if item is not None}))


def test_its_codes_are_never_taken_for_floats(tmp_path):
    write(tmp_path, opt.export(opt.build()))
    with pytest.raises(ValueError, match="already quantized"):
        load(tmp_path, W8A8Config("fc1"))
    assert torch.equal(models.run(AutoModelForCausalLM.from_pretrained(tmp_path)), models.run(load(tmp_path)))


@pytest.fixture
def ranges(tmp_path):
    opt.build().save_pretrained(tmp_path)
    torch.save(opt.ranges_of(opt.build())[0], tmp_path / "opt.pt")
    return tmp_path / "opt.pt"


def test_a_file_of_ranges_smooths_on_load_and_in_memory(ranges, tmp_path):
    config, expected = W8A8Config(rotate=False, calibration=ranges), opt.build()(IDS).logits
    logits = load(tmp_path, config)(IDS).logits
    assert torch.equal(hf_w8a8.quantize(opt.build(), config)(IDS).logits, logits)
    assert relative_error(logits, expected) < 0.2 * relative_error(
        load(tmp_path, W8A8Config(rotate=False, smooth=False))(IDS).logits, expected
    )


def test_static_scales_need_more_than_the_ranges(ranges, tmp_path):
    with pytest.raises(ValueError, match=r"queries, keys and values.*ranges="):
        load(tmp_path, W8A8Config(rotate=False, activations="static", calibration=ranges))
    calibration = hf_w8a8.calibrate(opt.build(), ranges=ranges)
    model = load(tmp_path, W8A8Config(rotate=False, activations="static", calibration=calibration))
    assert relative_error(model(IDS).logits, opt.build()(IDS).logits) < 0.06


class Code:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda found: found | {f"{BLOCK}.fc1": torch.full((64,), torch.nan)}, "fc1.*NaN"),
        (lambda found: found | {f"{BLOCK}.fc1": torch.ones(65)}, "another model"),
        (lambda found: {name: item for name, item in found.items() if name != f"{BLOCK}.fc1"}, "lack.*fc1"),
        (lambda found: list(found.values()), "no activation ranges"),
        (lambda found: Code(), r"opt\.pt"),
    ],
)
def test_bad_ranges_are_refused(change, message, ranges, tmp_path, capsys):
    torch.save(change(torch.load(ranges)), ranges)
    with pytest.raises((ValueError, OSError), match=message):
        load(tmp_path, W8A8Config(calibration=ranges))
    assert "ran" not in capsys.readouterr().out
