"""Against what the authors' own code computed from tiny checkpoints."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.support import oracle
from tests.support.internlm import load, tokenizer_of
from tests.support.internvl import traced

ROOT = Path(__file__).parents[4] / "shared" / "reference"
CHATTY = ["internvl_layernorm_internlm2", "internvl_rms_qknorm_qwen2"]

pytestmark = pytest.mark.skipif(not ROOT.exists(), reason="needs the authors' outputs in ../shared/reference")


@pytest.fixture(params=[None, {}], ids=["float", "int8"])
def int8(request):
    return request.param


@pytest.fixture
def case(name, int8, device):
    """The model, the expected tensors, and a check of logits or features at that model's tolerance."""

    def assert_close(actual, expected):
        assert actual.shape == expected.shape
        assert oracle.relative_error(actual, expected) < (1e-4 if int8 is None else 0.03)

    model = load(ROOT / name, int8, device_map=device)
    return model, load_file(ROOT / name / "expected.safetensors", device), assert_close


@pytest.mark.parametrize("name", ["intern_vit_rms_qknorm"])
def test_the_tower_at_its_own_size_and_another(case):
    model, expected, assert_close = case
    for size in ("native", "resized"):
        output = model(expected[f"{size}.pixel_values"], output_hidden_states=True)
        assert_close(output.hidden_states[0], expected[f"{size}.embeddings"])
        assert_close(output.last_hidden_state, expected[f"{size}.last_hidden_state"])
        assert_close(output.pooler_output, expected[f"{size}.pooler_output"])
        assert_close(model(pixel_embeds=expected[f"{size}.embeddings"])[0], expected[f"{size}.last_hidden_state"])


@pytest.mark.parametrize("name", CHATTY)
def test_features_and_chat(case, name, int8):
    (model, expected, assert_close), tokenizer = case, tokenizer_of(ROOT / name)
    pixels = expected["image.pixel_values"]
    assert_close(model.vision_model(pixels).last_hidden_state, expected["image.last_hidden_state"])
    assert_close(model.extract_feature(pixels), expected["image.embeds"])

    for chat in json.loads((ROOT / name / "expected.json").read_text())["chat"]:
        tiles = pixels[: chat["tiles"]] if chat["tiles"] else None
        options = chat["generation_config"] | {"return_dict_in_generate": True, "output_logits": True}
        with traced(model) as call:
            response, history = model.chat(
                tokenizer, tiles, chat["query"], options, chat["history"], True, chat["num_patches_list"]
            )
        assert call.input_ids.tolist() == [chat["token_ids"]]
        assert call.options["eos_token_id"] == [chat["eos_token_id"]]
        assert model.img_context_token_id == chat["img_context_token_id"]
        if chat["tiles"]:
            logits = expected[f"chat.{chat['name']}.last_logits"]
            assert_close(call.output.logits[0], logits)
            assert_close(model(tiles, call.input_ids).logits[:, -1], logits)
        if int8 is None:
            assert call.output.sequences.tolist() == [chat["new_tokens"]]
            assert (response, list(map(list, history))) == (chat["response"], chat["returned_history"])
