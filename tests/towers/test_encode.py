"""What a tower that was loaded alone computes, against the whole model."""

import json

import numpy as np
import pytest
import torch
import transformers as t
from PIL import Image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

import hf_w8a8
from hf_w8a8 import W8A8Config, load_vision_tower
from tests.support.internlm import edited, load, photo
from tests.support.internvl import stock_tower, tiles
from tests.support.oracle import relative_error

PHOTOS = [photo(130, 60), photo(50, 50, seed=1), photo(90, 260, seed=2)]
GRID = torch.tensor([[1, 6, 10], [2, 4, 6]])  # an image and a video, each of several windows


def normalized(*images):
    pixels = (np.stack(images) / 255 - IMAGENET_DEFAULT_MEAN) / IMAGENET_DEFAULT_STD
    return torch.from_numpy(pixels).float().permute(0, 3, 1, 2)


def cut(image, columns, rows, thumbnail=True):
    """As InternVL's model cards prepare an image."""
    canvas = image.resize((56 * columns, 56 * rows))
    parts = [canvas.crop((56 * x, 56 * y, 56 * x + 56, 56 * y + 56)) for y in range(rows) for x in range(columns)]
    return normalized(*parts, *[image.resize((56, 56))] * (thumbnail and len(parts) > 1))


def from_the_whole_model(folder, kind):
    """The embeddings of each photo."""
    if kind == "vit":
        pixels = CLIPImageProcessorPil.from_pretrained(folder)(PHOTOS, return_tensors="pt").pixel_values
        return list(stock_tower(folder)(pixels).last_hidden_state[:, 1:])
    if kind == "internlm2":
        grids, model = [(2, 1), (1, 1), (1, 3)], load(folder)
        return [model.extract_feature(cut(each, *grid)).flatten(0, 1) for each, grid in zip(PHOTOS, grids, strict=True)]
    model = load(folder, auto=t.AutoModelForImageTextToText)
    if kind == "qwen":
        inputs = Qwen2VLImageProcessorPil.from_pretrained(folder)(PHOTOS, return_tensors="pt")
        return model.get_image_features(**inputs).pooler_output
    inputs = GotOcr2ImageProcessorPil.from_pretrained(folder)(PHOTOS, crop_to_patches=True, return_tensors="pt")
    features = model.get_image_features(inputs.pixel_values).pooler_output
    return [each.flatten(0, 1) for each in features.split(inputs.num_patches.tolist())]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["vit", "internlm2", "internvl", "s1", "s1_moe", "qwen"])
def test_images_of_different_sizes(folder_of, kind, device):
    expected = from_the_whole_model(folder_of(kind), kind)
    for config, tolerance in ((None, 1e-4), (W8A8Config(kv_cache="int8", quantize_lm_head=True), 0.03)):
        tower = load_vision_tower(folder_of(kind), config, device_map=device)
        for _ in range(3):  # on a GPU, a graph serves the later calls
            embeddings, ranges = tower.encode(PHOTOS)
            assert list(map(len, ranges)) == list(map(len, expected)) and ranges[-1].stop == len(embeddings)
            assert (
                max(relative_error(embeddings[at], each) for at, each in zip(ranges, expected, strict=True)) < tolerance
            )
    summary, layers = hf_w8a8.summary(tower), 2 if kind == "internvl" else 3
    assert all(layer.quantized for layer in summary.layers) and summary.fusion == f"{layers} of {layers}"
    assert device == "cpu" or summary.tower_graphs == "1 captured"


@pytest.mark.parametrize("kind", ["internlm2", "qwen"])
def test_images_as_people_pass_them(folder_of, kind, tmp_path):
    tower = load_vision_tower(str(folder_of(kind)), dtype="bfloat16", trust_remote_code=True)
    expected, exif = tower.encode(PHOTOS[:1]), Image.Exif()
    exif[0x0112] = 6  # as a phone stores a photo that was taken upright
    PHOTOS[0].transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.PNG", exif=exif)
    for images in (PHOTOS[0], PHOTOS[0].convert("RGBA"), str(tmp_path / "a.PNG"), tmp_path.glob("*")):
        with torch.enable_grad():
            actual = tower(images)
        assert torch.equal(actual.embeddings, expected.embeddings) and actual.ranges == expected.ranges
    assert actual.embeddings.dtype == torch.bfloat16 and not actual.embeddings.requires_grad


def test_internvl_chats_other_settings(folder_of, tmp_path):
    padded = Image.new("RGB", (130, 130), (123, 116, 103))
    padded.paste(PHOTOS[0], (0, 35))
    cases = [
        ({"use_thumbnail": False, "select_layer": -2, "ps_version": "v1"}, cut(PHOTOS[0], 2, 1, thumbnail=False)),
        ({"dynamic_image_size": False}, cut(PHOTOS[0], 1, 1)),
        ({"dynamic_image_size": False, "pad2square": True}, cut(padded, 1, 1)),
    ]
    for index, (fields, pixels) in enumerate(cases):
        folder = edited(folder_of("internlm2"), tmp_path / str(index), **fields)
        expected = load(folder).extract_feature(pixels).flatten(0, 1)
        assert relative_error(load_vision_tower(folder).encode(PHOTOS[0]).embeddings, expected) < 1e-4


def test_settings_inside_the_processors_file_or_nowhere(folder_of, tmp_path):
    folder = edited(folder_of("qwen"), tmp_path / "copy")
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").unlink()
    with pytest.warns(UserWarning, match="no preprocessor_config.json"):
        assert load_vision_tower(folder).encode(photo(280, 280)).ranges == [range(100)]
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": settings}), "utf-8-sig")
    assert load_vision_tower(folder).encode(photo(280, 280)).ranges == [range(9)]


@pytest.mark.parametrize(("config", "tolerance"), [(None, 1e-4), (W8A8Config(), 0.03)], ids=["float", "int8"])
@pytest.mark.parametrize(("kind", "stop_after"), [("internlm2", 2), ("s1", 3), ("s1", None), ("s1_tower", None)])
def test_tiles_or_their_embeddings(folder_of, kind, stop_after, config, tolerance, device):
    whole = load(folder_of(kind))
    inner = getattr(whole, "vision_model", getattr(whole, "vision_tower", whole))
    output = inner(tiles(), output_hidden_states=True)
    if kind == "s1" and stop_after is None:
        expected = whole.get_image_features(tiles()).pooler_output
    else:
        expected = (output.hidden_states[stop_after] if stop_after else output.last_hidden_state)[:, 1:]

    tower = load_vision_tower(folder_of(kind), config, stop_after=stop_after, device_map=device)
    count = expected.shape[1]
    for inputs in ({"pixel_values": tiles()}, {"patch_embeddings": output.hidden_states[0]}):
        embeddings, ranges = tower.encode(**inputs, tiles_per_image=[2, 1])
        assert relative_error(embeddings, expected.flatten(0, 1)) < tolerance
        assert ranges == [range(2 * count), range(2 * count, 3 * count)]
    assert list(map(len, tower.encode(pixel_values=tiles()).ranges)) == [count] * 3


@pytest.mark.parametrize(("config", "tolerance"), [(None, 1e-4), (W8A8Config(), 0.03)], ids=["float", "int8"])
@pytest.mark.parametrize("stop_after", [None, 2])
def test_an_image_and_a_video_or_their_embeddings(folder_of, stop_after, config, tolerance, device):
    whole, pixels = load(folder_of("qwen")).visual, torch.randn(108, 1176)
    output, embedded = whole(pixels, GRID, output_hidden_states=True), whole.patch_embed(pixels)
    # The layers see the patches window by window. The first one's input shows where each went.
    places = torch.cdist(embedded, output.hidden_states[0]).argmin(1)
    assert not torch.equal(places, torch.arange(108))
    expected, ends = (output.hidden_states[stop_after][places], (60, 108)) if stop_after else (output[1], (15, 27))

    tower = load_vision_tower(folder_of("qwen"), config, stop_after=stop_after, device_map=device)
    for inputs in [
        {"pixel_values": pixels, "grid_thw": GRID},
        {"patch_embeddings": embedded, "grid_thw": GRID.tolist()},
    ] * 3:
        embeddings, ranges = tower.encode(**inputs)
        assert relative_error(embeddings, expected) < tolerance and ranges == [range(ends[0]), range(*ends)]
    assert tower.encode(pixel_values=pixels[:60], grid_thw=(1, 6, 10)).ranges == ranges[:1]


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("qwen", {"images": []}, "list of images is empty"),
        ("qwen", {}, "exactly one of .* got none"),
        ("qwen", {"images": PHOTOS, "pixel_values": tiles()}, "got images and pixel_values"),
        ("qwen", {"images": tiles()}, "not Tensor. Pass preprocessed pixels as `pixel_values=`"),
        ("qwen", {"images": [__file__]}, "Cannot read the image"),
        ("qwen", {"images": PHOTOS, "grid_thw": GRID}, "`grid_thw` does not apply"),
        ("qwen", {"pixel_values": torch.zeros(100, 1176), "grid_thw": GRID}, "108 patches, but 100"),
        ("qwen", {"pixel_values": torch.zeros(15, 1176), "grid_thw": [[1, 3, 5]]}, "multiples of 2"),
        ("qwen", {"pixel_values": torch.zeros(108, 1176)}, "need their `grid_thw`"),
        ("qwen", {"pixel_values": torch.zeros(108, 64), "grid_thw": GRID}, r"\[patches, 1176\]"),
        ("qwen", {"patch_embeddings": torch.zeros(108, 1176), "grid_thw": GRID}, r"\[patches, 64\]"),
        ("s1", {"pixel_values": tiles(), "grid_thw": GRID}, "takes `tiles_per_image`"),
        ("s1", {"pixel_values": tiles(), "tiles_per_image": [1, 1]}, r"share out the 3 tile.*\[1, 1\]"),
        ("s1", {"pixel_values": tiles(0)}, "at least one tile"),
        ("s1", {"pixel_values": tiles(1, 28, 112)}, "square tiles"),
        ("s1", {"pixel_values": tiles().byte()}, "floats, not torch.uint8"),
        ("s1", {"patch_embeddings": torch.zeros(1, 17, 32)}, r"\[tiles, 1 \+ patches, 64\]"),
        ("s1", {"patch_embeddings": torch.zeros(1, 16, 64)}, "15 patches do not form a square"),
    ],
)
def test_bad_input(folder_of, kind, inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_vision_tower(folder_of(kind)).encode(**inputs)
