"""InternVL's `chat`, `batch_chat`, `generate` and `forward`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from transformers import GenerationConfig

from hf_w8a8.compat.cache import CACHE
from tests.support import internlm
from tests.support.internlm import load, tokenizer_of
from tests.support.internvl import CONTEXT, LANGUAGE_MODELS, tiles, traced
from tests.support.oracle import relative_error

SHORT = {"max_new_tokens": 4, "do_sample": False}
IMAGE = "<img>" + "<IMG_CONTEXT>" * 4 + "</img>"
IDS = torch.tensor([[1, 9, *[CONTEXT] * 4, 8, *[CONTEXT] * 4, 7, 6]])


@pytest.fixture(scope="module")
def tokenizer(folder_of):
    return tokenizer_of(folder_of("internlm2"))


@pytest.fixture
def model(folder_of):
    return load(folder_of("internlm2"), system_message="")


@pytest.mark.parametrize(
    ("template", "prompt", "stop"),
    [
        ("internvl_zh", "S <human>: {}\nQ <bot>: A</s><human>: R <bot>:", 2),
        ("Hermes-2", "[system\nS][user\n{}\nQ][assistant\nA][user\nR][assistant\n", internlm.END),
        ("internlm2-chat", "[system\nS][user\n{}\nQ][assistant\nA][user\nR][assistant\n", internlm.END),
        (" InternVL2_5", "[system\nS]\n[user\n{}\nQ]\n[assistant\nA]\n[user\nR]\n[assistant\n", internlm.END),
        ("phi3-chat", "<|system|>\nS@<|user|>\n{}\nQ@<|assistant|>\nA@<|user|>\nR@<|assistant|>\n", 323),
    ],
)
def test_templates(folder_of, tokenizer, template, prompt, stop):
    model = load(folder_of("internlm2"), template=template)
    model.system_message = "S"
    with traced(model) as call:
        model.chat(tokenizer, tiles(1), "R", SHORT, [("<image>\nQ", "A")])
    text = prompt.replace("[", "<|im_start|>").replace("]", "<|im_end|>").replace("@", "<|end|>").format(IMAGE)
    assert call.input_ids.tolist() == [tokenizer.encode(text)]
    assert call.options["eos_token_id"] == [stop] and (call.input_ids == CONTEXT).sum() == 4


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_chat_continues_its_prompt_as_passes_without_a_cache_do(folder_of, tokenizer, kind, device):
    model = load(folder_of(kind), device_map=device, system_message="")
    options = SHORT | {"min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with traced(model) as call:
        response = model.chat(tokenizer, tiles(), "<image> or <image>?", options, num_patches_list=[1, 2])
    new = call.output.sequences
    assert call.output[CACHE] is not None and response == tokenizer.decode(new[0], skip_special_tokens=True).strip()

    ids = call.input_ids.to(device)
    embeds = model.get_input_embeddings()(torch.cat([ids, new[:, :-1]], 1))
    embeds[:, : ids.shape[1]][ids == CONTEXT] = model.extract_feature(tiles()).flatten(0, 1)
    expected = model.language_model(inputs_embeds=embeds).logits[0, -4:]
    assert relative_error(torch.cat(call.output.logits), expected) < 1e-4


@pytest.mark.parametrize("options", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=["greedy", "beams"])
def test_a_batch_answers_as_its_questions_do_alone(folder_of, tokenizer, options, device):
    model, options = load(folder_of("qwen2"), device_map=device), SHORT | options
    questions, pixels = ["is it ?", "describe this <image> , the system"], tiles()
    alone = [model.chat(tokenizer, *pair, options) for pair in zip(pixels.split([2, 1]), questions, strict=True)]
    assert model.batch_chat(tokenizer, pixels, questions, options, num_patches_list=[2, 1]) == alone
    assert model.batch_chat(tokenizer, pixels, questions, options, image_counts=torch.tensor([2, 1])) == alone
    texts = ["is it ?", "describe the system"]
    alone = [model.chat(tokenizer, None, text, options) for text in texts]
    assert model.batch_chat(tokenizer, None, texts, options) == alone and tokenizer.padding_side == "right"


def test_input_as_people_write_it(model, tokenizer, capsys):
    history, options = [], copy.deepcopy(SHORT)
    response, turns = model.chat(tokenizer, tiles(1), "is it ?", options, history, return_history=True)
    assert turns == [("<image>\nis it ?", response)] and (history, options) == ([], SHORT)
    assert model.chat(tokenizer, tiles(1)[0].double(), "is it ?", GenerationConfig(**SHORT)) == response
    assert model.batch_chat(tokenizer, tiles(1), "is it ?", SHORT, 1, verbose=True) == [response]
    assert "<image>\nis it ?" in capsys.readouterr().out


def test_a_stop_token_of_the_callers_counts_too(model, tokenizer):
    with traced(model) as call:
        model.chat(tokenizer, None, "is it ?", SHORT)
        first = call.output[0, 0].item()
        model.chat(tokenizer, None, "is it ?", SHORT | {"eos_token_id": first})
    assert call.output.tolist() == [[first]] and call.options["eos_token_id"] == [internlm.END, first]


def test_forward_leaves_out_unflagged_tiles_and_gives_the_loss(model):
    model.img_context_token_id, labels = CONTEXT, IDS.masked_fill(IDS == CONTEXT, -100)
    output = model(tiles(), IDS, image_flags=torch.tensor([[1], [0], [1]]), labels=labels, use_cache=True)
    torch.testing.assert_close(output.logits, model(tiles()[::2], IDS, return_dict=False)[0], atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(output.loss, F.cross_entropy(output.logits[0, :-1], labels[0, 1:]))

    step = model(input_ids=IDS[:, :1], past_key_values=output[CACHE]).logits
    assert relative_error(step, model(tiles()[::2], torch.cat([IDS, IDS[:, :1]], 1)).logits[:, -1:]) < 1e-4
    features = model.extract_feature(tiles(2))
    expected = model.generate(tiles(2), IDS, **SHORT)
    assert expected.shape == (1, 4) and torch.equal(model.generate(None, IDS, None, features, **SHORT), expected)


def test_gradients_reach_the_tower(model):
    model.img_context_token_id = CONTEXT
    with torch.enable_grad():
        model(tiles(2), IDS, labels=IDS).loss.backward()
    assert all(parameter.grad.any() for parameter in model.vision_model.parameters())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"question": "<image><image>"}, r"2 x <image>, but 1 image"),
        ({"num_patches_list": [1, 2]}, r"1 x <image>, but 2 image"),
        ({"history": [("is it ?", "it is")]}, r"0 x <image>, but 1 image"),
        ({"pixel_values": None, "question": "<image>"}, r"1 x <image>, but 0 image"),
        ({"question": "<IMG_CONTEXT>"}, "13 image context token.*give 12"),
        ({"num_patches_list": [2]}, r"share out the 3 tile.*\[2\]"),
        ({"num_patches_list": [4, -1]}, "share out"),
        ({"num_patches_list": [1.5, 1.5]}, "whole numbers"),
        ({"pixel_values": tiles(1, 112, 112)}, r"56 x 56 pixels, not \(112, 112\)"),
        ({"pixel_values": tiles(1, 28, 112)}, "square tiles"),
        ({"pixel_values": tiles() / 0}, "NaN or infinite"),
        ({"pixel_values": "cat.jpg"}, "normalized pixels, not str"),
        ({"question": ["is it ?"]}, "must be a string"),
        ({"history": ["is it ?"]}, r"history\[0\]"),
        ({"generation_config": 4}, "must be a dict"),
        ({"generation_config": {"prompt_lookup_num_tokens": 2}}, "prompt_lookup_num_tokens"),
        ({"IMG_CONTEXT_TOKEN": "<other>"}, "no token <other>"),
    ],
)
def test_bad_chats(model, tokenizer, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        model.chat(
            tokenizer, **{"pixel_values": tiles(), "question": "is it ?", "generation_config": SHORT} | arguments
        )


def test_other_bad_calls(model, tokenizer):
    with pytest.raises(ValueError, match=r"Set `model\.img_context_token_id`"):
        model.generate(tiles(2), IDS)
    with pytest.raises(ValueError, match="pass the ids by name"):
        model.generate(IDS)
    with pytest.raises(ValueError, match="2 entries for 3 tile"):
        model(tiles(), IDS, image_flags=torch.ones(2, 1))
    with pytest.raises(ValueError, match="one entry for each of the 2 questions"):
        model.batch_chat(tokenizer, tiles(), ["a", "b"], SHORT)
    with pytest.raises(ValueError, match="`questions` is empty"):
        model.batch_chat(tokenizer, None, [], SHORT)
    with pytest.raises(NotImplementedError, match="no history"):
        model.batch_chat(tokenizer, None, ["a"], SHORT, return_history=True)
