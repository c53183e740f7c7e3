"""A tower's CUDA graphs give what its plain calls give."""

import pytest
import torch

import hf_w8a8
from hf_w8a8.graphs import cache
from hf_w8a8.graphs import encoder as tower_graphs
from hf_w8a8.graphs.cache import graphs_of
from tests.support import decoders, towers
from tests.support.towers import inputs, pair, tensors_of

pytestmark = pytest.mark.usefixtures("without_gradients")


def state(tower):
    return hf_w8a8.summary(tower).tower_graphs


def replayed_and_plain(tower, monkeypatch, arguments):
    replayed = tower(**arguments)
    with monkeypatch.context() as patch:
        patch.setattr(tower_graphs, "MAX_WORK", 0)
        return replayed, tower(**arguments)


@pytest.mark.parametrize("family", [name for name in towers.TOWERS if "gemma4" not in name])  # its size varies
def test_a_graph_serves_new_images_and_leaves_earlier_results_alone(family, kernel_device, monkeypatch):
    ours, _ = pair(family, kernel_device)
    assert state(ours) == "captured on second use"
    results = [replayed_and_plain(ours, monkeypatch, inputs(ours, seed=seed)) for seed in range(3)]
    assert state(ours) == "1 captured"
    for replayed, plain in results:
        assert type(replayed) is type(plain) and torch.equal(tensors_of(replayed), tensors_of(plain))


@pytest.mark.parametrize(
    "family", ["clip", "dinov2", "intern_vit", "qwen2_5_vl", "idefics3", "qwen2_vl", "qwen3_vl", "qwen3_5"]
)
def test_hidden_states_and_tuples_come_from_their_own_graphs(family, kernel_device, monkeypatch):
    ours, _ = pair(family, kernel_device)
    for seed, options in enumerate([{}, {}, *[{"output_hidden_states": True}] * 3, *[{"return_dict": False}] * 2]):
        replayed, plain = replayed_and_plain(ours, monkeypatch, inputs(ours, seed=seed, grid=[(1, 2, 6)]) | options)
        assert type(replayed) is type(plain) and torch.equal(tensors_of(replayed), tensors_of(plain))
        assert "output_hidden_states" not in options or len(replayed.hidden_states) == 3
    assert state(ours) == ("1 captured" if family == "idefics3" else "2 captured")


@pytest.mark.parametrize("family", ["llava", "qwen2_5_vl"])
def test_generate_reaches_the_towers_graph(family, kernel_device, monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.log_once", pytest.fail)
    ours, _ = decoders.pair(family, kernel_device)
    plain, replayed = (decoders.generate(ours, tokens=1).logits[0] for _ in range(2))
    assert torch.equal(plain, replayed) and state(ours) == "1 captured"


def test_one_graph_serves_a_portrait_and_a_landscape(kernel_device, monkeypatch):
    ours, _ = pair("qwen2_5_vl", kernel_device)
    for grid in ([(1, 6, 10)], [(1, 6, 10)], [(1, 10, 6)]):
        assert torch.equal(*map(tensors_of, replayed_and_plain(ours, monkeypatch, inputs(ours, grid=grid))))
    assert state(ours) == "1 captured"


def test_a_frequent_size_pushes_out_the_stalest_and_a_rare_one_does_not(kernel_device, monkeypatch):
    ours, _ = pair("clip", kernel_device)
    one_image = cache.bytes_of_pass(16 * 64 * 4)
    monkeypatch.setattr(cache, "MAX_BYTES", 4 * one_image)
    monkeypatch.setattr(cache, "CALLS_TO_EVICT", 4)

    def sizes_after(*counts):
        for count in counts:
            ours(**inputs(ours, count))
        return [key.bytes // one_image for key in graphs_of(ours).captured]

    assert sizes_after(2, 2, 1, 1, 3, 3, 3) == [2, 1]
    assert state(ours) == "none in the last call (other sizes hold all its graphs)"
    assert sizes_after(3) == [1, 3]
    assert sizes_after(2, 2, 5, 5) == [1, 3] and "would hold more than" in state(ours)


def test_a_wrong_input_raises_its_own_error_each_time(kernel_device):
    ours, _ = pair("clip", kernel_device)
    for _ in range(3):
        with pytest.raises(ValueError, match="doesn't match model"):
            ours(torch.randn(1, 3, 40, 40, device=kernel_device))
