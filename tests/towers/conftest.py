import functools

import pytest
import torch
import transformers as t
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support import internvl

TEXT = internvl.SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "vocab_size": 324}
QWEN_TOWER = {"depth": 3, "hidden_size": 64, "intermediate_size": 92, "num_heads": 4, "out_hidden_size": 64}
QWEN_TOWER |= {"window_size": 56, "fullatt_block_indexes": [1], "initializer_range": 0.05}
# None of these settings is a default.
TILES = {"size": {"height": 56, "width": 56}, "max_patches": 3, "image_mean": [0.3] * 3, "crop_to_patches": False}


def stock_model(kind):
    if kind == "qwen":
        text = TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
        config = t.Qwen2_5_VLConfig(text_config=text, vision_config=QWEN_TOWER)
    else:
        tower = internvl.TOWER | {"use_mean_pooling": False, "layer_scale_init_value": 0.5}
        config = t.InternVLConfig(text_config=TEXT, vision_config=tower, vision_feature_layer=-2)
    return t.AutoModelForImageTextToText.from_config(config)


def write(folder, kind):
    if kind in ("qwen", "internvl"):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            internvl.randomized(stock_model(kind)).save_pretrained(folder)
    else:
        internvl.write(folder, kind)
    if kind == "qwen":
        Qwen2VLImageProcessorPil(min_pixels=28 * 28 * 2, max_pixels=28 * 28 * 12).save_pretrained(folder)
    elif kind.startswith(("internvl", "s1")):
        GotOcr2ImageProcessorPil(**TILES).save_pretrained(folder)
    else:  # InternVL chat ships the bare tower's too
        CLIPImageProcessorPil(size=60, crop_size=56).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of("qwen")` is a tiny checkpoint of a whole model, with its image processor. Tests must not change it."""
    root = tmp_path_factory.mktemp("towers")
    return functools.cache(lambda kind: write(root / kind, kind))


@pytest.fixture(autouse=True)
def exact_inference(monkeypatch, without_gradients):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
