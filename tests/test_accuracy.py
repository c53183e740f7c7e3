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


@pytest.mark.parametrize(
    ("name", "bars"),
    [
        (quality.SMOLLM2, {"default": 1.9, "planted": 2.2, "calibrated": (2.0, 2.5), "static": 87}),
        (quality.GPT2, {"default": 1.3, "planted": 1.5, "calibrated": (1.375, 2.0), "static": 31, "head": 6}),
    ],
    ids=["smollm2", "gpt2"],
)
def test_language_models(name, bars, text):
    """In one test, so that the float model reads the text once."""
    model, samples = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        quality.windows(name, wikitext("valid"))[:4],
    )
    kl = quality.divergence_from(model, quality.windows(name, text))
    assert 0 < kl(model) <= bars["default"]
    assert "head" not in bars or 0 < kl(model, quantize_lm_head=True) <= bars["head"]
    calibrated = functools.partial(kl, model, calibration=calibrate(model, samples))
    assert 0 < calibrated() <= bars["calibrated"][0]
    assert 0 < calibrated(activations="static") < calibrated(activations="static", rotate=False) < bars["static"]
    quality.plant_outliers(model)
    assert 0 < kl(model) <= bars["planted"]
    assert 0 < kl(model, calibration=calibrate(model, samples)) <= bars["calibrated"][1]


def test_a_language_model_in_bf16(text):
    assert 0 < quality.divergence(quality.SMOLLM2, text, torch.bfloat16)[0] <= 3.2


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
