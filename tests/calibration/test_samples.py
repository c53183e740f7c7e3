"""What `calibrate` takes, what it keeps, and what it refuses."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import PreTrainedConfig

from hf_w8a8 import Calibration, W8A8Config, calibrate, quantize
from hf_w8a8.calibration.observer import Seen, SeenOnDisk
from hf_w8a8.calibration.samples import random_tokens, token_ids
from tests.support import commands, decoders, internlm, models

TEXTS = ["the quick brown fox", "jumps over\nthe lazy dog"]


def same(first, second):
    return first._tensors.keys() == second._tensors.keys() and all(
        torch.allclose(tensor, second._tensors[key], rtol=0.01) for key, tensor in first._tensors.items()
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return internlm.write(tmp_path_factory.mktemp("samples") / "model", "internlm2")


@pytest.fixture
def model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def test_texts_ids_and_batches_give_one_result(model, folder):
    tokenizer, expected = internlm.tokenizer_of(folder), calibrate(model, TEXTS, 0.5)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    as_typed = ["\ufeff" + TEXTS[0], "", " \n", TEXTS[1].replace("\n", "\r\n")]
    for samples in (iter(TEXTS), [TEXTS], as_typed, ids, map(torch.tensor, ids), map(tokenizer, TEXTS)):
        assert same(calibrate(model, samples, 0.5), expected)
    assert not same(calibrate(model, TEXTS[0], 0.5, processor=tokenizer), expected)


def test_a_stack_of_batches_is_read_batch_by_batch():
    model, stack = decoders.build(), models.ids(3, 1, 32)
    assert same(calibrate(model, stack, 0.5), calibrate(model, list(stack), 0.5))


def test_a_long_text_is_read_to_its_end(model):
    lengths = []
    model.register_forward_pre_hook(
        lambda _, args, kwargs: lengths.append(kwargs["input_ids"].shape[1]), with_kwargs=True
    )
    calibrate(model, "fox " * 1500, 0.5)
    assert max(lengths) == 512 and sum(lengths) > 1500


@pytest.mark.parametrize("family", ["llama", "opt", "bert"])
def test_padding_is_left_out(family):
    model, ids = models.build(family), models.ids(2, 9)
    with torch.no_grad():
        model.get_input_embeddings().weight[0, 0] = 1000
    mask = torch.arange(9) < torch.tensor([[9], [5]])
    expected = calibrate(model, [ids[0], ids[1, :5]], 0.5)
    assert same(calibrate(model, {"input_ids": ids * mask, "attention_mask": mask.long()}, 0.5), expected)
    assert not same(calibrate(model, ids * mask, 0.5), expected)


def test_images_go_through_the_processor():
    model, processor = models.build("vit"), transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    images = [internlm.photo(), internlm.photo(seed=1).convert("L"), Image.new("RGBA", (9, 9), "red")]
    pixels = processor([image.convert("RGB") for image in images], return_tensors="pt").pixel_values
    assert same(calibrate(model, images, 0.5, processor=processor), calibrate(model, list(pixels), 0.5))


def test_random_tokens_leave_out_a_first_token_that_is_the_padding():
    model = torch.nn.Sequential(torch.nn.Embedding(4, 2, padding_idx=3))
    model.config = PreTrainedConfig(bos_token_id=3)
    assert random_tokens(model, 8, 64).unique().tolist() == [0, 1, 2]


def test_random_tokens_are_seeded_and_leave_the_model_as_it_was():
    model, state = decoders.build().train(), torch.get_rng_state()
    first = calibrate(model)
    assert torch.equal(torch.get_rng_state(), state) and model.training
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in model.modules())
    torch.manual_seed(5)
    assert same(calibrate(model, alpha=" Auto"), first)


def test_what_is_kept_does_not_grow_with_the_samples():
    seen, sizes, largest = Seen(torch.empty(0, 8)), [], torch.zeros(8)
    for rows in torch.randn(40, 300, 8):
        seen.add(rows)
        largest = torch.maximum(largest, rows.abs().amax(0))
        sizes.append(sum(item.untyped_storage().nbytes() for item in vars(seen).values() if torch.is_tensor(item)))
    assert len(set(sizes)) == 1 and torch.equal(seen.ranges, largest)


def test_an_offloaded_model_gives_the_same(float_folder, tmp_path):
    places = {"model.layers.1": "disk"} | dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        float_folder("llama"), device_map=places, offload_folder=tmp_path
    )
    assert same(calibrate(model, alpha=0.5), calibrate(models.build(), alpha=0.5))


def test_a_file_holds_all_of_it(tmp_path):
    calibration = calibrate(models.build())
    calibration.save(tmp_path / "new" / "calibration.safetensors")
    assert same(Calibration.load(tmp_path / "new" / "calibration.safetensors"), calibration)
    assert same(pickle.loads(pickle.dumps(W8A8Config(calibration=calibration))).calibration, calibration)


@pytest.mark.parametrize(
    ("samples", "options", "error", "message"),
    [
        ([], {}, ValueError, "no samples"),
        (["", "\n"], {}, ValueError, "no samples"),
        (3, {}, TypeError, "takes texts.*not int"),
        ([1.5], {}, TypeError, "a sample is a float"),
        ([{"text": "a"}], {}, TypeError, "text column"),
        (["a"], {}, ValueError, "as `processor`"),
        (__file__, {}, ValueError, "is a file"),
        (Path(__file__), {}, ValueError, "is a file"),
        ([__file__], {}, ValueError, "is a file"),
        ([[Path("gone")]], {}, ValueError, "is a file"),
        (["mistyped.TXT"], {}, ValueError, "is a file"),
        (None, {"alpha": commands.tokenizer()}, ValueError, "A tokenizer goes in `processor=`"),
        (None, {"alpha": 1.5}, ValueError, "`alpha` must be"),
        (None, {"alpha": float("nan")}, ValueError, "`alpha` must be"),
        ([{"inputs_embeds": torch.full((1, 3, 64), torch.nan)}], {}, ValueError, "Sample 0 gives NaN.*q_proj"),
    ],
)
def test_bad_samples(samples, options, error, message):
    with pytest.raises(error, match=message):
        calibrate(models.build(), samples, **options)


def test_a_layer_that_the_samples_never_reached():
    model = models.build("llava")
    with pytest.raises(ValueError, match=r"never reached model\.vision_tower"):
        calibrate(model)
    calibration = calibrate(model, modules_to_not_convert=(kept := ["vision_tower", "multi_modal_projector"]))
    with pytest.raises(ValueError, match=r"lacks model\.multi_modal_projector"):
        quantize(model, W8A8Config(calibration=calibration))
    assert models.int8_layers(quantize(model, W8A8Config(kept, calibration=calibration)))
    with pytest.raises(ValueError, match="does not read tokens"):
        calibrate(models.build("vit"))


def both_ways(model, folder, config, message, error=ValueError):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(error, match=message):
        quantize(model, config)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    with pytest.raises(error, match=message):
        transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)


def retrained():
    model = models.build()
    torch.nn.init.normal_(model.model.layers[1].mlp.up_proj.weight, std=0.02)
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: models.build("gpt2"), "another model: LlamaForCausalLM has no transformer"),
        (lambda: decoders.build(intermediate_size=128), "another model: its .* has 128 values"),
        (
            lambda: decoders.build(num_hidden_layers=1, num_key_value_heads=2, num_attention_heads=4),
            "lacks model.layers.1",
        ),
        (retrained, r"another model: model\.layers\.1\.mlp\.up_proj has other weights"),
    ],
)
def test_the_calibration_of_another_model(other, message, float_folder):
    both_ways(models.build(), float_folder("llama"), W8A8Config(calibration=calibrate(other(), alpha=0.5)), message)


def test_a_calibration_serves_its_model_in_another_dtype(float_folder):
    config = W8A8Config(calibration=calibrate(models.build().bfloat16()))
    assert models.int8_layers(quantize(models.build().half(), config))


def test_static_scales_need_a_calibration(float_folder):
    both_ways(
        models.build(), float_folder("llama"), W8A8Config(activations="Static"), "needs scales from a calibration"
    )


def test_bad_files(float_folder, tmp_path):
    model, folder, file = models.build(), float_folder("llama"), tmp_path / "calibration.safetensors"
    both_ways(model, folder, W8A8Config(calibration=file), "no calibration file", FileNotFoundError)
    both_ways(model, folder, W8A8Config(calibration=folder / "model.safetensors"), "is no calibration")
    calibrate(model, alpha=0.5).save(file)
    tensors = {key: tensor * torch.nan for key, tensor in load_file(file).items()}
    save_file(tensors, file, {"hf_w8a8_calibration": "1"})
    both_ways(model, folder, W8A8Config(calibration=file), "damaged.*NaN")
    file.write_bytes(file.read_bytes()[:-9])
    both_ways(model, folder, W8A8Config(calibration=file), "truncated", OSError)


def test_a_quantized_model_is_not_calibrated(load):
    with pytest.raises(ValueError, match="already quantized"):
        calibrate(load())


def test_rows_on_disk_are_those_in_memory(device, tmp_path):
    batches = torch.randn(3, 200, 8, device=device).bfloat16()
    in_memory, on_disk = Seen(batches[0]), SeenOnDisk(batches[0], tmp_path / "rows")
    for rows in batches:
        in_memory.add(rows)
        on_disk.add(rows)
    torch.testing.assert_close(on_disk.sample(), in_memory.sample(), rtol=0, atol=0)
    assert on_disk._typical.numel() == on_disk._extreme.numel() == 0


def test_a_long_text_is_tokenized_in_pieces_to_the_same_ids(tmp_path, monkeypatch):
    monkeypatch.setattr("hf_w8a8.calibration.samples._CHARACTERS_AT_ONCE", 50)
    tokenizer = transformers.AutoTokenizer.from_pretrained(commands.saved(models.build(), tmp_path))
    text, lengths = " ".join(f"w{number % 40}" for number in range(300)), []

    def spy(piece, **options):
        lengths.append(len(piece))
        return tokenizer(piece, **options)

    assert list(token_ids(spy, text)) == tokenizer(text, add_special_tokens=False).input_ids
    assert max(lengths) <= 50
