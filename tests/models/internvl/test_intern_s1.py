"""Intern-S1, against transformers' own InternVL reading the same file."""

import json

import pytest
import torch
import transformers as t

from tests.support.internlm import edited, load
from tests.support.internvl import CONFIGS, CONTEXT, tiles
from tests.support.oracle import relative_error

IDS = torch.tensor([[1, 9, *[CONTEXT] * 12, 7]])


@pytest.mark.parametrize("kind", ["s1", "s1_moe"])
def test_the_whole_model(folder_of, kind, device, tmp_path):
    tower = CONFIGS[kind]["vision_config"] | {"model_type": "internvl_vision", "auto_map": {}}
    fields = {"model_type": "internvl", "auto_map": {}, "vision_config": tower, "tie_word_embeddings": False}
    folder = edited(folder_of(kind), tmp_path / "stock", **fields)
    stock = t.InternVLForConditionalGeneration.from_pretrained(folder, device_map=device)
    inputs = {"input_ids": IDS.to(device), "pixel_values": tiles().to(device)}

    ours = load(folder_of(kind), auto=t.AutoModelForCausalLM, device_map=device)
    assert type(ours.model.vision_tower) is t.InternVLVisionModel
    assert not torch.equal(ours.lm_head.weight, ours.get_input_embeddings().weight)
    assert relative_error(ours(**inputs).logits, stock(**inputs).logits) < 1e-4
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=4, num_beams=2) for model in (ours, stock)))
    base = load(folder_of(kind), device_map=device)
    assert relative_error(base(**inputs).last_hidden_state, stock.model(**inputs).last_hidden_state) < 1e-4

    int8 = load(folder_of(kind), {}, t.AutoModelForImageTextToText, device_map=device)
    assert int8.model.multi_modal_projector.linear_2.weight.dtype == torch.int8
    features = (model.get_image_features(inputs["pixel_values"]).pooler_output for model in (int8, stock))
    assert relative_error(*features) < 0.03


@pytest.mark.parametrize(("int8", "tolerance"), [(None, 1e-4), ({}, 0.03)], ids=["float", "int8"])
def test_the_tower_alone_with_masked_patches_at_another_size(folder_of, int8, tolerance, device):
    ours = load(folder_of("s1_tower"), int8, device_map=device)
    config = t.InternVLVisionConfig(**CONFIGS["s1_tower"] | {"model_type": "internvl_vision"})
    stock = t.InternVLVisionModel.from_pretrained(folder_of("s1_tower"), config=config)
    pixels, masked = tiles(2, 42, 84), torch.arange(36).view(2, 18) % 5 == 0
    expected = stock(pixels, masked).last_hidden_state
    assert relative_error(ours(pixels.to(device), masked.to(device)).last_hidden_state, expected) < tolerance
    assert relative_error(ours(pixels.to(device)).last_hidden_state, expected) > 0.1


def test_the_tokenizer_stays_the_checkpoints_own(folder_of, tmp_path):
    """Qwen's would take its files, and give other ids to molecules and image tokens."""
    folder = edited(folder_of("s1"), tmp_path / "copy")
    settings = {"tokenizer_class": "InternS1Tokenizer", "auto_map": {"AutoTokenizer": ["own.InternS1Tokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(OSError, match=r"own\.py"):
        t.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
    with pytest.raises(ValueError, match="custom code"):
        t.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
