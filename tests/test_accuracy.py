"""The accuracy bars, on real weights."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import cache_quality, quality, vision_quality
from hf_w8a8 import Int8Cache, W8A8Config, calibrate
from tests.support.processes import ROOT

pytestmark = pytest.mark.real_weights


def wikitext(split):
    file = ROOT.parent / "shared" / "data" / f"wikitext2-{split}-head.txt"
    if not file.exists():
        pytest.skip(f"needs the head of WikiText-2's {split} text in ../shared/data")
    return file.read_text(encoding="utf-8")


@pytest.fixture
def text():
    return wikitext("test")


def calibrated(name, text, outliers=False):
    """From options of the config to the KL."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = quality.plant_outliers(model) if outliers else model
    calibration = calibrate(model, quality.windows(name, wikitext("valid"))[:4])
    return functools.partial(quality.calibrated_divergence, model, quality.windows(name, text), calibration)


@pytest.mark.parametrize(
    ("name", "dtype", "bar"),
    [(quality.SMOLLM2, torch.float32, 3.8), (quality.SMOLLM2, torch.bfloat16, 4.8), (quality.GPT2, torch.float32, 1.8)],
)
def test_language_models(name, dtype, bar, text):
    assert 0 < quality.divergence(name, text, dtype)[0] <= bar


@pytest.mark.parametrize(("name", "bar", "static_bar"), [(quality.SMOLLM2, 2.0, 87), (quality.GPT2, 1.1 * 1.25, 31)])
def test_calibrated_language_models(name, bar, static_bar, text):
    kl = calibrated(name, text)
    assert 0 < kl() <= bar
    assert 0 < kl(activations="static") < kl(activations="static", rotate=False) < static_bar


@pytest.mark.parametrize(("name", "bar"), [(quality.SMOLLM2, 2.5), (quality.GPT2, 2.0)])
def test_calibration_removes_planted_outliers(name, bar, text):
    assert 0 < calibrated(name, text, outliers=True)() <= bar


@pytest.mark.parametrize("name", [quality.SMOLLM2, quality.GPT2])
def test_the_int8_cache_with_a_key_bias(name, text):
    """On the first two windows; benchmarks/accuracy_cache.py takes all eight."""
    model, ids = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), quality.windows(name, text)[:2, 0]
    expected = cache_quality.log_probabilities(model, ids)
    for cache, bar in (
        (Int8Cache(), 0.4),
        (cache_quality.biased(cache_quality.key_bias(cache_quality.SPREAD).expand(512, 64)), 0.5),
    ):
        assert 0 < cache_quality.kl(expected, cache_quality.log_probabilities(model, ids, cache)) <= bar


def test_the_int8_cache_with_a_bias_that_turns(text):
    model = AutoModelForCausalLM.from_pretrained(quality.SMOLLM2, dtype=torch.float32)
    ids = quality.windows(quality.SMOLLM2, text).view(1, 4096)
    cache_quality.plant_in_projections(model, cache_quality.key_bias(cache_quality.SLOWEST))
    expected, actual = (cache_quality.log_probabilities(model, ids, cache) for cache in (None, Int8Cache()))
    assert 0 < cache_quality.kl(expected, actual) <= 1.0


def test_text_encoder(text):
    assert 0.9993 <= quality.encoder_cosine(quality.MINILM, quality.paragraphs(text)) < 1


def test_vision_encoder():
    assert 0.9988 <= quality.encoder_cosine(quality.DINOV2, quality.photos()) < 1


def test_an_image_classifier_keeps_its_classes():
    cosine, classes, expected = vision_quality.classify()
    assert 0.998 <= cosine < 1 and classes == expected and "cat" in classes[1]


def test_a_vision_language_model_sees_a_real_photo():
    (result,) = vision_quality.describe(quality.pictures()[1:2], tokens=12)
    assert 0.998 <= result.cosine < 1 and "cat" in result.answer


@pytest.mark.smoke
def test_a_real_model_answers():
    tokenizer = AutoTokenizer.from_pretrained(quality.SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(quality.SMOLLM2, quantization_config=W8A8Config(), device_map="auto")
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0])
