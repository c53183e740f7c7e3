"""`chat` and `stream_chat`, the tokenizer, and the images that people pass."""

import inspect
import io
import json
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from hf_w8a8.compat.pictures import opened
from hf_w8a8.remote_code import images, streaming
from tests.support import internlm
from tests.support.internlm import END, EOA, START, load, photo, question, tokenizer_of, traced_chat
from tests.support.processes import python

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def model(folder_of, kind):
    return load(folder_of(kind), {})


@pytest.fixture
def tokenizer(folder_of, kind):
    return tokenizer_of(folder_of(kind))


def only(*kinds):
    return pytest.mark.parametrize("kind", kinds)


def saying(ids):
    """Logits processors that make the model answer with these tokens."""
    remaining = iter(ids)
    return [lambda seen, scores: scores.index_fill(1, torch.tensor([next(remaining)]), 1e9)]


def test_the_signature_is_the_authors(model, kind):
    names = "tokenizer query image hd_num history streamer max_new_tokens do_sample num_beams temperature top_p "
    names += "repetition_penalty meta_instruction generate_kwargs"
    absent = {"4khd": "", "vl": "hd_num num_beams"}.get(kind, "hd_num num_beams image repetition_penalty").split()
    assert list(inspect.signature(model.chat).parameters) == [name for name in names.split() if name not in absent]
    assert inspect.signature(model.chat).parameters["temperature"].default == (0.8 if "intern" in kind else 1.0)


@pytest.mark.parametrize("stop", ["eos", "end of turn"])
def test_it_stops_at_either_token_and_leaves_the_history_alone(model, tokenizer, kind, stop):
    last = 2 if stop == "eos" else EOA if kind == "internlm" else END
    script = saying([*tokenizer.encode("the 猫 .", add_special_tokens=False), last])
    history, options = [["a", "b"]], question(kind) | {"max_new_tokens": 50, "min_new_tokens": None}
    result = model.chat(tokenizer, history=history, logits_processor=script, **options)
    assert result == ("the 猫.", [["a", "b"], (options["query"], "the 猫.")]) and history == [["a", "b"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("int8", [None, {"kv_cache": "int8"}], ids=["float", "int8"])
def test_beams_under_autocast(folder_of, tokenizer, kind, int8, dtype, device):
    model, options = load(folder_of(kind), int8, dtype=dtype, device_map=device), question(kind) | {"num_beams": 3}
    expected = traced_chat(load(folder_of(kind)), tokenizer, **options)[2].logits[0]
    with torch.autocast(device, torch.float16):
        (response, _), _, output = traced_chat(model, tokenizer, **options)
    assert response and len(output.logits[0]) == 3
    assert torch.cosine_similarity(output.logits[0].cpu(), expected).min() > 0.995


def test_sampling_follows_the_seed(model, tokenizer, kind):
    def sample(seed):
        torch.manual_seed(seed)
        return model.chat(tokenizer, **question(kind) | {"do_sample": True})[0]

    assert sample(0) == sample(0) != sample(1)


@only("vl", "4khd")
def test_each_form_of_an_image_gives_the_same_prompt(model, tokenizer, kind, tmp_path):
    pictures, paths = [photo(seed=0), photo(30, 90, seed=1)], [tmp_path / "a.png", tmp_path / "猫.PNG"]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    tensors = [model.vis_processor(images.tiled(each, 56, 2) if kind == "4khd" else each) for each in pictures]
    forms = [pictures, paths, tuple(map(str, paths)), tensors, [tensors[0][None].double(), pictures[1]]]
    options = question(kind) | {"query": "<ImageHere><ImageHere>it", "max_new_tokens": 1, "min_new_tokens": 1}
    first, *others = (traced_chat(model, tokenizer, **options | {"image": form})[1] for form in forms)
    assert all(torch.equal(first["inputs_embeds"], other["inputs_embeds"]) for other in others)
    assert first["im_mask"].sum() == (2 * 9 if kind == "vl" else (6 + 1 + 6) + (6 + 1 + 12))


@only("vl")
def test_the_steps_of_chat_can_be_taken_by_hand(model, tokenizer, kind):
    _, passed, output = traced_chat(model, tokenizer, **question(kind), repetition_penalty=1.0)
    inputs, im_mask = model.interleav_wrap_chat(tokenizer, "<ImageHere>is it ?", model.encode_img(photo()), [], "")
    tokens = model.generate(**inputs, im_mask=im_mask, max_new_tokens=4, min_new_tokens=4, eos_token_id=[2, END])
    assert torch.equal(tokens, output.sequences[:, 1:]) and passed["input_ids"].tolist() == [[1]]
    assert model.build_inputs(tokenizer, "it").input_ids[0, :3].tolist() == [1, 1, START]
    assert model.encode_img(None) is None and model.img2emb(photo())[2].tolist() == [[-100] * 9]
    model.tokenizer = tokenizer
    assert torch.equal(model.encode_text("[UNUSED_TOKEN_146]", True), inputs["inputs_embeds"][:, :2])


def in_file(picture, **options):
    picture.save(file := io.BytesIO(), "PNG", **options)
    return Image.open(file)


def test_photos_are_read_as_a_viewer_shows_them():
    picture, exif = photo(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    grey, palette, see_through = picture.convert("L"), picture.quantize(), picture.convert("RGBA")
    see_through.putpixel((0, 0), (0, 0, 0, 0))
    (whitened := picture.copy()).putpixel((0, 0), (255, 255, 255))
    cases = [
        (in_file(picture.rotate(90, expand=True), exif=exif), picture),
        (in_file(see_through), whitened),
        (in_file(grey), np.stack([grey] * 3, -1)),
        (in_file(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)), np.stack([grey] * 3, -1)),
        (in_file(palette), np.reshape(palette.getpalette(), (-1, 3))[np.asarray(palette)]),
        (in_file(Image.new("P", (2, 2)), transparency=0), np.full((2, 2, 3), 255)),
        (picture.convert("CMYK"), picture),
    ]
    for given, expected in cases:
        np.testing.assert_array_equal(opened(given), expected)


def test_any_shape_fills_whole_tiles_within_the_budget():
    draw = random.Random(0)
    for size in [(1, 1), (5000, 1), (1, 5000), *((draw.randint(1, 99), draw.randint(1, 99)) for _ in range(40))]:
        hd_num = draw.randint(1, 55)
        result = images.tiled(Image.new("RGB", size), 8, hd_num)
        assert result.width % 8 == result.height % 8 == 0 and 1 <= result.width * result.height / 64 <= hd_num
        assert (result.width - result.height) * (size[0] - size[1]) >= 0 and np.min(result) == 0


BAD_TEXT = [
    ({"history": "text"}, TypeError, "`history` must be a list"),
    ({"history": [("only a query",)]}, ValueError, r"history\[0\]"),
    ({"history": [("a", "b"), {"role": "user", "content": "c"}]}, ValueError, r"history\[1\]"),
    ({"history": ["ab"]}, ValueError, r"history\[0\]"),
    ({"history": [("a", None)]}, ValueError, r"history\[0\]"),
    ({"query": None}, TypeError, "`query` must be a string"),
    ({"meta_instruction": 3}, TypeError, "`meta_instruction` must be a string"),
]
BAD_IMAGES = [
    ({"image": "absent.png"}, FileNotFoundError, "absent.png"),
    ({"image": __file__}, ValueError, "Cannot read the image .*test_chat.py"),
    ({"image": Path(__file__).parent}, ValueError, "Cannot read the image"),
    ({"image": Image.new("RGB", (0, 3))}, ValueError, "empty"),
    ({"image": np.zeros((3, 42, 42))}, TypeError, "not ndarray"),
    ({"image": torch.zeros(3, 42, 42, dtype=torch.uint8)}, ValueError, "normalized floats"),
    ({"image": torch.zeros(42, 42, 3)}, ValueError, r"shape \(42, 42, 3\)"),
    ({"image": torch.zeros(3, 40, 40)}, ValueError, r"pixels, not \(40, 40\)"),
    ({"image": torch.full((3, 56, 56), torch.nan)}, ValueError, "NaN"),
    ({"image": None}, ValueError, "1 x <ImageHere>, but 0"),
    ({"image": [photo()] * 2}, ValueError, "1 x <ImageHere>, but 2"),
    ({"query": "no marker"}, ValueError, "0 x <ImageHere>, but 1"),
    ({"history": [("<ImageHere>", "")]}, ValueError, "2 x <ImageHere>, but 1"),
    ({"query": "<ImageHere>" + "z" * 900}, ValueError, "`model.max_length` is 900"),
    ({"query": "<ImageHere>" * 300, "image": ["never read"] * 300}, ValueError, "`model.max_length` is 900"),
    ({"prompt_lookup_num_tokens": 2}, ValueError, "prompt_lookup_num_tokens"),
    ({"prefill_chunk_size": 4}, ValueError, "prefill_chunk_size"),
]
BAD_TILING = [({"hd_num": hd_num}, ValueError, "`hd_num` must be") for hd_num in (0, 201, 2.5)]
BAD_TILING += [({"hd_num": [("a", "b")], "image": None, "query": "it"}, ValueError, "`hd_num` must be")]


def test_bad_input_names_its_cause_and_the_model_stays_usable(model, tokenizer, kind, tmp_path):
    before = model.chat(tokenizer, **question(kind))
    photo(200, 200).save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:2000])
    of_images = [*BAD_IMAGES, ({"image": cut}, ValueError, "cut.jpg.*truncated")]
    for change, error, cause in BAD_TEXT + {"vl": of_images, "4khd": of_images + BAD_TILING}.get(kind, []):
        with pytest.raises(error, match=cause):
            model.chat(tokenizer, **question(kind) | change)
    assert model.chat(tokenizer, **question(kind)) == before


def test_a_stream_only_grows_and_ends_on_what_chat_returns(model, tokenizer, kind):
    ids = [*tokenizer.encode("the 猫 isn't  here , we 're ?", add_special_tokens=False), 2]
    options = question(kind) | {"max_new_tokens": 50, "history": [("a", "b")]}
    items = list(model.stream_chat(tokenizer, **options, logits_processor=saying(ids)))
    texts = [text for text, _ in items]
    assert items[-1] == model.chat(tokenizer, **options, logits_processor=saying(ids))
    assert texts[0] == "" and len(texts) > 8 and all(map(str.startswith, texts[1:], texts))


@only("internlm2")
def test_what_was_streamed_is_never_taken_back(tokenizer):
    draw = random.Random(0)
    for _ in range(300):
        ids = tokenizer.encode("".join(draw.choices("   .,'ntvres猫", k=10)), add_special_tokens=False)

        def chat(streamer, ids=ids):
            for token in (0, *ids):
                streamer.put(torch.tensor([token]))
            return tokenizer.decode(ids), []

        texts = list(streaming.growing_responses(chat, tokenizer.decode))
        assert texts[-1] == tokenizer.decode(ids) and all(map(str.startswith, texts[1:], texts)), texts


@only("internlm2")
def test_a_stream_raises_the_models_errors_and_stops_when_it_is_left(model, tokenizer):
    threads = threading.active_count()
    with pytest.raises(ValueError, match="no_such_option"):
        list(model.stream_chat(tokenizer, "it", no_such_option=1))
    with pytest.raises(TypeError, match="own streamer"):
        model.stream_chat(tokenizer, "it", streamer=object())
    steps = []
    count = [lambda ids, scores: steps.append(1) or scores]
    stream = model.stream_chat(tokenizer, "it", min_new_tokens=1024, meta_instruction="", logits_processor=count)
    next(stream), next(stream)
    stream.close()
    assert len(steps) < 1024 and threading.active_count() == threads


@only("internlm2")
def test_the_tokenizer(tokenizer, tmp_path):
    plain = tokenizer.encode("user\n 猫  it", add_special_tokens=False)
    for text in ("<|im_start|>user\n 猫  it<|im_end|>", "[UNUSED_TOKEN_146]user\n 猫  it[UNUSED_TOKEN_145]"):
        assert tokenizer.encode(text) == [1, START, *plain, END]
    assert tokenizer.decode([1, START, *plain, END]) == "<s><|im_start|>user\n 猫  it<|im_end|>"
    assert tokenizer.decode([1, START, *plain, END], skip_special_tokens=True) == "user\n 猫  it"
    batch = tokenizer(["", "<|im_end|>"], padding=True, padding_side="left", return_special_tokens_mask=True)
    assert dict(batch) == {
        "input_ids": [[2, 1], [1, END]],
        "attention_mask": [[0, 1], [1, 1]],
        "special_tokens_mask": [[1, 1], [1, 0]],
    }

    tokenizer.add_bos_token, tokenizer.add_eos_token = False, True
    tokenizer.save_pretrained(tmp_path)
    assert tokenizer_of(tmp_path).encode("<|im_end|>") == [END, 2]
    (tmp_path / "tokenizer.model").unlink()
    with pytest.raises(ValueError, match=r"no tokenizer\.model"):
        tokenizer_of(tmp_path)


@only("internlm2")
def test_a_piece_that_is_listed_again_past_the_vocabulary_keeps_its_id(tokenizer, tmp_path):
    tokenizer.save_pretrained(tmp_path)
    settings = json.loads((file := tmp_path / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] |= {320: {"content": "[UNUSED_TOKEN_146]"}, 321: {"content": "<img>"}}
    file.write_text(json.dumps(settings))
    assert tokenizer_of(tmp_path).encode("[UNUSED_TOKEN_146]<|im_start|><img>") == [1, START, START, 321]


@only("vl")
@pytest.mark.subprocess
def test_the_example(folder_of, kind, tmp_path):
    photo().save(tmp_path / "photo.png")
    typed = f"is it ?\n\n/image {tmp_path}/absent.png\nand ?\n/image {tmp_path}/photo.png\nthis ?\nand ?\n"
    example = Path(internlm.__file__).parents[2] / "examples" / "chat.py"
    output = python(str(example), "--model", str(folder_of(kind)), "--max-new-tokens", "3", input=typed)
    assert output.count("Bot: ") == 4 and output.count("No such file") == 1
