"""A quantized load fetches no kernels from the Hub unless it is asked to."""

import pytest
import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

import hf_w8a8
from tests.support import commands, internvl, models


@pytest.fixture
def requests(monkeypatch):
    """The models for which transformers was about to fetch kernels."""
    asked = []
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, on, *_: on and asked.append(model))
    return asked


def test_no_load_asks_for_them(load, requests, tmp_path):
    load().save_pretrained(tmp_path / "saved")
    AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    hf_w8a8.load_vision_tower(internvl.write(tmp_path / "tower", "qwen2"))
    (tmp_path / "text.txt").write_text("w1 w2 w3 " * 20)
    folder = commands.saved(commands.chat_model(), tmp_path / "float")
    commands.results("check", folder, "--text", tmp_path / "text.txt", "--no-layers", "--device=cpu")
    assert requests == []


def test_a_caller_gets_them_on_load_or_later(load, requests):
    first, second = load(use_kernels=True), load()
    second.set_use_kernels(True)
    assert requests == [first, second]


@pytest.mark.gpu
def test_a_load_on_a_gpu_needs_no_network(load, monkeypatch):
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    monkeypatch.setattr("socket.getaddrinfo", lambda *args, **kwargs: pytest.fail("the network was used"))
    model = load(device_map="cuda", dtype=torch.bfloat16)
    assert not model.use_kernels and hf_w8a8.summary(model).fusion == "2 of 2" and models.run(model).isfinite().all()
