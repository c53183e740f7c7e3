"""The family on the kernels, the INT8 cache and CUDA graphs. The interpreter stands in for a GPU."""

import copy

import pytest
import torch

import hf_w8a8
from hf_w8a8.decode.pool import pool_of
from hf_w8a8.versions import CACHE
from tests.support import decoders, interpreter, oracle
from tests.support.internlm import load, photo, question, tokenizer_of, traced_chat
from tests.support.interpreter import INTERPRETED
from tests.support.routes import rerun_interpreted

test_interpreted = rerun_interpreted(__file__)
pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def no_fallback(monkeypatch):
    for module in ("fusion.decoder", "decode.graphs", "decode.tower", "decode.layer"):
        monkeypatch.setattr(f"hf_w8a8.{module}.log_once", pytest.fail)


def chat_logits(model, folder, kind, **options):
    """For fixed tokens, so that a near tie cannot send two models different ways."""
    return traced_chat(model, tokenizer_of(folder), **question(kind), sequence_bias=[[[300], 99.0]], **options)[2]


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_chat_takes_every_fast_path(folder_of, kind, kv_cache, kernel_device, no_fallback, monkeypatch):
    if INTERPRETED and (kind, kv_cache) == ("4khd", None):
        interpreter.install(monkeypatch, everything=True)
    ours, plain = decoders.pair(model=load(folder_of(kind)), device=kernel_device, kv_cache=kv_cache)
    actual, expected = (chat_logits(model, folder_of(kind), kind) for model in (ours, plain))
    decoders.assert_same(actual, expected, tolerance=0.04)
    assert isinstance(actual[CACHE], hf_w8a8.Int8Cache) == bool(kv_cache)
    result = hf_w8a8.summary(ours)
    assert (result.fusion, result.graphs) == ("2 of 2", "1 captured")
    assert result.tower_graphs == (None if "intern" in kind else "1 captured")


def test_one_graph_serves_on_both_sides_of_the_trained_length(folder_of, kernel_device, no_fallback):
    fields = {"rope_scaling": {"type": "dynamic", "factor": 9}, "max_position_embeddings": 10}
    ours, plain = decoders.pair(model=load(folder_of("internlm2"), **fields), device=kernel_device)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain))
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_model_cards_autocast_costs_no_fast_path(folder_of, kind, dtype, no_fallback):
    exact, ours = load(folder_of(kind)), load(folder_of(kind), {"kv_cache": "int8"}, dtype=dtype, device_map="auto")
    with torch.autocast("cuda"):
        actual = chat_logits(ours, folder_of(kind), kind)
    expected = chat_logits(exact, folder_of(kind), kind)
    assert oracle.relative_error(torch.cat(actual.logits), torch.cat(expected.logits)) < 0.08
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.fixture
def pair(folder_of, kernel_device):
    return decoders.pair(model=load(folder_of("vl")), device=kernel_device)


def assert_encode_alike(ours, plain, count=1, seed=0):
    pictures = [photo(seed=seed + index) for index in range(count)]
    assert oracle.relative_error(ours.encode_img(pictures), plain.encode_img(pictures)) < 0.01


def test_the_towers_graphs_serve_new_images_and_leave_earlier_results_alone(pair, no_fallback):
    ours, plain = pair
    pixels = torch.randn(1, 3, 42, 42, device=ours.device)
    with torch.inference_mode():
        first = ours.vit(pixels)
    kept = first.clone()
    for seed, count in enumerate((1, 2, 1)):
        assert_encode_alike(ours, plain, count, seed)
    assert torch.equal(first, kept) and hf_w8a8.summary(ours).tower_graphs == "2 captured"


def test_the_towers_graph_follows_changes(pair):
    ours, plain = pair
    assert_encode_alike(ours, plain)
    towers = [model.vit.vision_tower.vision_model for model in pair]
    for tower in towers:
        tower.pre_layrnorm.weight.data = -tower.pre_layrnorm.weight.data
    assert_encode_alike(ours, plain)
    hooks = [tower.encoder.layers[0].mlp.register_forward_hook(lambda _, __, out: 9 * out) for tower in towers]
    assert_encode_alike(ours, plain)
    assert hf_w8a8.summary(ours).tower_graphs == "none (encoder.layers.0.mlp has a hook)"
    for hook in hooks:
        hook.remove()
    assert_encode_alike(ours, plain)
    assert len(pool_of(towers[0]).steps) == 1
    assert not pool_of(copy.deepcopy(towers[0])).steps
    assert not pool_of(ours.cpu().vit.vision_tower.vision_model).steps


def test_where_the_tower_has_no_graph(pair, monkeypatch):
    ours, plain = pair
    with torch.enable_grad():
        assert ours.encode_img(photo()).requires_grad
    assert hf_w8a8.summary(ours).tower_graphs.startswith("none in the last call (gradients are on")
    monkeypatch.setattr("hf_w8a8.decode.tower.MAX_PIXELS", 42 * 42)
    assert_encode_alike(ours, plain, count=2)
    assert not pool_of(ours.vit.vision_tower.vision_model).steps
