"""The accuracy bars, on real weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import quality
from hf_w8a8 import W8A8Config
from tests.support.processes import ROOT

pytestmark = pytest.mark.real_weights


@pytest.fixture
def text():
    file = ROOT.parent / "shared" / "data" / "wikitext2-test-head.txt"
    if not file.exists():
        pytest.skip("needs the head of WikiText-2's test text in ../shared/data")
    return file.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "dtype", "bar"),
    [(quality.SMOLLM2, torch.float32, 3.8), (quality.SMOLLM2, torch.bfloat16, 4.8), (quality.GPT2, torch.float32, 1.8)],
)
def test_language_models(name, dtype, bar, text):
    assert 0 < quality.divergence(name, text, dtype)[0] <= bar


def test_text_encoder(text):
    assert 0.9993 <= quality.encoder_cosine(quality.MINILM, quality.paragraphs(text)) < 1


def test_vision_encoder():
    assert 0.9988 <= quality.encoder_cosine(quality.DINOV2, quality.photos()) < 1


def test_a_real_model_answers():
    tokenizer = AutoTokenizer.from_pretrained(quality.SMOLLM2)
    model = AutoModelForCausalLM.from_pretrained(quality.SMOLLM2, quantization_config=W8A8Config(), device_map="auto")
    prompt = tokenizer("The capital of France is", return_tensors="pt").to(model.device)
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=3)[0])
