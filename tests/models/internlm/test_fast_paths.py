"""The family on the kernels, the INT8 cache and CUDA graphs. The interpreter stands in for a GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.graphs.cache import graphs_of
from tests.support import decoders, interpreter, oracle
from tests.support.internlm import load, photo, question, tokenizer_of, traced_chat
from tests.support.interpreter import INTERPRETED

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def no_fallback(monkeypatch):
    for module in ("fusion.switch", "graphs.cache", "kv_cache.layer"):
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
    assert (result.fusion, result.graphs) == ("2 of 2" if "intern" in kind else "4 of 4", "1 captured")
    assert result.tower_graphs == (None if "intern" in kind else "captured on second use")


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
    ours.encode_img(pictures)  # the second call has a graph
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
    assert len(graphs_of(towers[0]).captured) == 1
    assert not graphs_of(copy.deepcopy(towers[0])).captured
    assert graphs_of(ours.to(ours.device).vit.vision_tower.vision_model).captured
    assert not graphs_of(ours.to("meta").vit.vision_tower.vision_model).captured


def test_where_the_tower_has_no_graph(pair, monkeypatch):
    ours, plain = pair
    with torch.enable_grad():
        assert ours.encode_img(photo()).requires_grad
    assert hf_w8a8.summary(ours).tower_graphs.startswith("none in the last call (gradients are on")
    monkeypatch.setattr("hf_w8a8.graphs.encoder.MAX_WORK", 0)
    assert_encode_alike(ours, plain, count=2)
    assert not graphs_of(ours.vit.vision_tower.vision_model).captured


@pytest.fixture
def small_steps(monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.BUCKET", 8)


def image_prompt(model, mask):
    im_mask = torch.tensor([[character == "i" for character in mask]], device=model.device)
    return {"inputs_embeds": torch.randn(1, len(mask), 64).to(model.device, model.dtype), "im_mask": im_mask}


def assert_prompt_alike(ours, plain, mask, tolerance=0.015, **options):
    inputs = image_prompt(ours, mask) | {"sequence_bias": [[[300], 99.0]]} | options
    actual, expected = (decoders.generate(model, inputs, tokens=2) for model in (ours, plain))
    decoders.assert_same(actual, expected, tolerance)
    assert actual[CACHE].get_seq_length() == len(mask) + 1
    return actual, expected


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_a_prompts_graph_serves_other_lengths_and_spans(folder_of, kernel_device, kv_cache, small_steps, no_fallback):
    fields = {"rope_scaling": {"type": "dynamic", "factor": 9}, "max_position_embeddings": 6}
    ours, plain = decoders.pair(model=load(folder_of("4khd"), **fields), device=kernel_device, kv_cache=kv_cache)
    assert_prompt_alike(ours, plain, "tiit", 0.03)
    assert hf_w8a8.summary(ours).prompt_graphs == "captured on second use"
    results = [assert_prompt_alike(ours, plain, mask, 0.03) for mask in ("tiitit", "iiiittti", "i", "tttttii")]
    assert hf_w8a8.summary(ours).prompt_graphs == "1 captured"
    for actual, expected in results:  # later prompts have left the earlier caches alone
        assert oracle.relative_error(actual[CACHE].layers[1].keys, expected[CACHE].layers[1].keys) < 0.03


def test_a_prompts_graph_follows_changes_and_keeps_nothing_of_a_call(pair, small_steps):
    ours, plain = pair
    for _ in range(2):
        poisoned = image_prompt(ours, "tiiiiiit")
        poisoned["inputs_embeds"][:] = torch.nan
        decoders.generate(ours, poisoned, tokens=1)
    assert_prompt_alike(ours, plain, "tit")
    for model in pair:
        branch = model.model.layers[0].feed_forward.w2.Plora_B
        branch.weight.data = -3 * branch.weight.data
    assert_prompt_alike(ours, plain, "tit")
    assert hf_w8a8.summary(ours).prompt_graphs == "1 captured"
    for model in pair:
        model.model.layers[0].register_forward_hook(lambda _, __, out: -out)
    assert_prompt_alike(ours, plain, "tit")
    assert hf_w8a8.summary(ours).prompt_graphs == "none (layers.0 has a hook)"


def test_where_a_prompt_has_no_graph(pair, small_steps, monkeypatch):
    ours, plain = pair
    monkeypatch.setattr("hf_w8a8.graphs.cache.MAX_GRAPHS", 1)
    for mask in ("tit", "tit", "tiiiiiiiit", "tiiiiiiiit"):
        assert_prompt_alike(ours, plain, mask)
    assert hf_w8a8.summary(ours).prompt_graphs == "none in the last call (other sizes hold all its graphs)"
    assert_prompt_alike(ours, plain, "tit", attention_mask=torch.tensor([[0, 1, 1]], device=ours.device))
    assert hf_w8a8.summary(ours).prompt_graphs == "none in the last call (the prompt is padded)"
    actual, _ = assert_prompt_alike(ours, plain, "tit", output_hidden_states=True)
    assert len(actual.hidden_states[0]) == 3 and "output_hidden_states" in hf_w8a8.summary(ours).prompt_graphs


@pytest.mark.gpu
def test_threads_share_the_graphs(folder_of):
    model = load(folder_of("vl"), {"kv_cache": "int8"}, dtype=torch.bfloat16, device_map="cuda")
    tokenizer = tokenizer_of(folder_of("vl"))

    def answer(seed):
        return model.chat(tokenizer, **question("vl") | {"image": photo(seed=seed)})[0]

    answer(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, range(12))) == list(map(answer, range(12)))
    assert hf_w8a8.summary(model).prompt_graphs == "1 captured"
