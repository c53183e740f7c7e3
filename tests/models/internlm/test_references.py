"""Against what the authors' own code computed from tiny checkpoints."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from hf_w8a8.compat.pictures import opened
from hf_w8a8.remote_code import images
from tests.support import internlm, oracle

ROOT = Path(__file__).parents[4] / "shared" / "reference"
COMPOSERS = ["xcomposer2_vl", "xcomposer2_4khd"]
CHATTY = ["internlm_bias", "internlm2_gqa", *COMPOSERS]

pytestmark = [
    pytest.mark.skipif(not ROOT.exists(), reason="needs the authors' outputs in ../shared/reference"),
    pytest.mark.usefixtures("without_gradients"),
]


@pytest.fixture(params=[None, {}], ids=["float", "int8"])
def int8(request):
    return request.param


@pytest.fixture
def case(name, int8, device, monkeypatch):
    """The model, the expected tensors, and a check of logits or features at that model's tolerance."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)

    def assert_close(actual, expected):
        assert actual.shape == expected.shape
        assert oracle.relative_error(actual, expected) < (1e-4 if int8 is None else 0.03)

    model = internlm.load(ROOT / name, int8, device_map=device)
    return model, load_file(ROOT / name / "expected.safetensors", device), assert_close


def greedy(model, expected, **inputs):
    options = {"eos_token_id": [], "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(**inputs, max_new_tokens=expected.shape[1], **options)
    return output.sequences[:, -expected.shape[1] :], torch.stack(output.logits, 1)


def forced_logits(model, ids, tokens, mask=None):
    """Those of cached steps that follow the given tokens, which a quantized model need not choose."""
    follow = [lambda seen, scores: scores.scatter(1, tokens[:, seen.shape[1] - ids.shape[1], None], 1e9)]
    return greedy(model, tokens, input_ids=ids, attention_mask=mask, logits_processor=follow)[1]


@pytest.mark.parametrize("name", [*CHATTY, "internlm2_dynamic_ntk"])
def test_text(case, int8):
    model, expected, assert_close = case
    assert_close(model(expected["text.input_ids"]).logits, expected["text.logits"])
    ids, mask, tokens = (expected[f"padded.{key}"] for key in ("input_ids", "attention_mask", "greedy"))
    assert_close(forced_logits(model, ids, tokens[:, :2], mask), expected["padded.step_logits"])
    if int8 is None:
        assert torch.equal(greedy(model, tokens, input_ids=ids, attention_mask=mask)[0], tokens)
        tokens = expected["text.greedy"]
        assert torch.equal(greedy(model, tokens, input_ids=expected["text.input_ids"])[0], tokens)


@pytest.mark.parametrize("name", ["internlm2_dynamic_ntk"])
def test_dynamic_scaling_does_not_depend_on_earlier_calls(case, int8):
    model, expected, assert_close = case
    assert_close(model(expected["long.input_ids"]).logits, expected["long.logits"])
    ids, tokens = expected["crossing.input_ids"], expected["crossing.greedy"]
    assert_close(forced_logits(model, ids, tokens), expected["crossing.step_logits"])
    assert int8 is not None or torch.equal(greedy(model, tokens, input_ids=ids)[0], tokens)


@pytest.mark.parametrize("name", COMPOSERS)
def test_rows_with_different_image_spans(case, int8):
    model, expected, assert_close = case
    inputs, tokens = {key: expected[f"spans.{key}"] for key in ("inputs_embeds", "im_mask")}, expected["spans.greedy"]
    assert_close(model(**inputs).logits, expected["spans.logits"])
    assert int8 is not None or torch.equal(greedy(model, tokens, **inputs)[0], tokens)


@pytest.mark.parametrize("name", ["xcomposer2_vl"])
def test_vl_images(case, name):
    model, expected, assert_close = case
    pixels = expected["image.pixel_values"]
    torch.testing.assert_close(model.vis_processor(ROOT / name / "image.png"), pixels[0].cpu())
    assert_close(model.vit(pixels), expected["image.tower_features"])
    assert_close(model.encode_img(pixels), expected["image.embeds"])


@pytest.mark.parametrize("name", ["xcomposer2_4khd"])
def test_4khd_images(case, name):
    model, expected, assert_close = case
    pixels = model.vis_processor(images.tiled(opened(ROOT / name / "image.png"), 336, 6))[None]
    assert list(pixels.shape) == expected["image.pixel_shape"].tolist()
    torch.testing.assert_close(pixels[..., ::16, ::16], expected["image.pixel_values_every_16"].cpu())
    for image in (pixels, str(ROOT / name / "image.png")):
        embeds = model.encode_img(image, hd_num=6)
        assert list(embeds.shape) == expected["image.embeds_shape"].tolist()
        assert_close(embeds[:, ::3], expected["image.embeds_every_3"])


@pytest.mark.parametrize("name", CHATTY)
def test_chat(case, name, int8):
    (model, expected, assert_close), tokenizer = case, internlm.tokenizer_of(ROOT / name)
    for chat in json.loads((ROOT / name / "expected.json").read_text())["chat"]:
        options = chat["kwargs"] | {"query": chat["query"], "history": chat["history"]}
        if image := chat.get("image"):
            is_file, first = image == "image.png", int(image.endswith("[1:]"))
            options["image"] = str(ROOT / name / image) if is_file else expected["image.pixel_values"][first:]
        (response, history), passed, output = internlm.traced_chat(model, tokenizer, **options)

        ids = torch.tensor([chat["token_ids"]], device=model.device)
        if image:
            assert passed["im_mask"].int().tolist() == [chat["im_mask"]]
            assert torch.equal(passed["inputs_embeds"][ids >= 0], model.get_input_embeddings()(ids[ids >= 0]))
        else:
            assert torch.equal(passed["input_ids"], ids)
        assert passed["eos_token_id"] == (chat["eos_token_id"] or model.generation_config.eos_token_id)
        if name in COMPOSERS:
            assert_close(output.logits[0], expected[f"chat.{chat['name']}.last_logits"])
        if int8 is None:
            assert output.sequences[0, passed["input_ids"].shape[1] :].tolist() == chat["new_tokens"]
            assert (response, list(map(list, history))) == (chat["response"], chat["returned_history"])
