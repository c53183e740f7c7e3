"""A text encoder's graphs on the CPU give the bits of its plain calls."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_w8a8.compat.snapshot import release_weights
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import encoder
from hf_w8a8.graphs.cache import graph_lock, graphs_of
from hf_w8a8.graphs.call import CapturedCall
from hf_w8a8.graphs.capture import MemoryPool
from hf_w8a8.ops import cpu
from tests.support.text_encoders import ENCODERS, batch, pair, state, worst_row

pytestmark = [
    pytest.mark.usefixtures("without_gradients"),
    pytest.mark.skipif(not cpu.instruction_sets(), reason="needs AVX2 and the built C extension"),
]


def three_forms(seed):
    ids = batch("cpu", 1, 20, seed)["input_ids"]
    unpadded = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "output_hidden_states": True}
    return [batch("cpu", seed=seed), {"input_ids": ids}, unpadded]


@pytest.fixture
def captured(monkeypatch):
    """BERT with a graph, that graph's inputs, and the plain call's result."""
    monkeypatch.setattr(encoder, "PLAIN_CALLS_ON_CPU", 1)
    ours, inputs = pair("bert")[0], batch("cpu")
    expected, _ = ours(**inputs), ours(**inputs)
    assert state(ours) == "1 captured"
    return ours, inputs, expected


@pytest.mark.parametrize(
    ("family", "attention"), [*((name, None) for name in ENCODERS), ("modernbert", "eager"), ("t5", "eager")]
)
def test_graphs_that_share_their_memory_give_the_bits_of_plain_calls(family, attention, monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.log_once", pytest.fail)
    ours, calls = pair(family, attention=attention)[0], [*three_forms(0), *three_forms(1)]
    calls[3]["attention_mask"] = calls[3]["attention_mask"].flip(0)
    expected = [ours(**inputs) for inputs in calls]
    assert state(ours) == "captured after 32 calls of one shape"
    monkeypatch.setattr(encoder, "PLAIN_CALLS_ON_CPU", 1)
    results = [ours(**inputs) for inputs in calls]
    assert state(ours) == "3 captured" and max(map(worst_row, results, expected)) == 0


def test_a_shape_is_captured_once_it_has_come_often_and_then_runs_no_layers_code(monkeypatch):
    ours, inputs = pair("bert")[0], batch("cpu")
    for _ in range(32):
        expected = ours(**inputs)
    assert graphs_of(ours).count("encoder") == 0
    ours(**inputs)
    monkeypatch.setattr(cpu.X86Blocks, "_products", pytest.fail)
    with torch.inference_mode():
        assert worst_row(ours(**inputs), expected) == 0


def test_a_change_to_the_model_counts_from_the_next_call(captured):
    (ours, inputs, expected), seen = captured, []
    release_weights()
    assert worst_row(ours(**inputs), expected) == 0
    ours.encoder.layer[1].output.dense.weight_scale *= 2
    assert worst_row(ours(**inputs), expected) > 0.1
    ours.encoder.layer[1].output.dense.weight_scale = ours.encoder.layer[1].output.dense.weight_scale / 2
    assert worst_row(ours(**inputs), expected) == 0
    ours(**inputs)
    with ours.embeddings.register_forward_hook(lambda *_: seen.append(1)):
        ours(**inputs)
    assert seen == [1]


def test_a_bad_token_raises_as_in_a_plain_call_and_spoils_nothing(captured):
    ours, inputs, expected = captured
    with pytest.raises(IndexError):
        ours(**inputs | {"input_ids": inputs["input_ids"] + 1000})
    assert worst_row(ours(**inputs), expected) == 0 and state(ours) == "1 captured"


def test_no_other_thread_waits_for_a_replay(captured, monkeypatch):
    (ours, inputs, expected), found = captured, []
    (graph,), other = graphs_of(ours).captured.values(), batch("cpu", seed=1)
    alone, replay = ours(**other), graph._replay

    def meanwhile():
        found.append(graph_lock.acquire(blocking=False) and not graph_lock.release())
        found.append(worst_row(torch.no_grad()(ours)(**other), alone))

    def replay_and_pause():
        replay()
        (thread := threading.Thread(target=meanwhile, daemon=True)).start()
        thread.join(30)

    monkeypatch.setattr(graph, "_replay", replay_and_pause)
    assert worst_row(ours(**inputs), expected) == 0 and found == [True, 0]


def test_threads_that_capture_and_replay_side_by_side(monkeypatch):
    ours, calls = pair("bert")[0], [batch("cpu", 1, 5 + index % 6, index) for index in range(48)]
    expected = [ours(**inputs) for inputs in calls]
    monkeypatch.setattr(encoder, "PLAIN_CALLS_ON_CPU", 1)
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(torch.no_grad()(lambda inputs: ours(**inputs)), calls * 2))
    assert max(map(worst_row, results, expected * 2)) == 0 and graphs_of(ours).count("encoder")


def test_what_has_no_graph_says_why():
    ours = pair("bert")[0]
    ours(**batch("cpu", 4, 33))
    assert state(ours) == "none in the last call (it has enough tokens to keep the CPU busy)"
    assert state(pair("bert", dtype=torch.bfloat16)[0]) == "none (on a CPU they need float32)"


def test_a_deleted_model_frees_its_graphs(monkeypatch):
    monkeypatch.setattr(encoder, "PLAIN_CALLS_ON_CPU", 0)
    ours = pair("bert")[0]
    ours(**batch("cpu"))
    held = weakref.ref(graphs_of(ours)._pool.blocks[0]), weakref.ref(ours.pooler.dense.bias)
    del ours
    gc.collect()
    assert [each() for each in held] == [None, None]


def graph_of(function, memory=None):
    return CapturedCall(torch.nn.Module(), function, [torch.zeros(4, 6)], memory or MemoryPool())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.tensor([1.0] * 6).add_(x[0]),
        lambda x: (x + 1).T[1:].mul_(2).unsqueeze_(0).contiguous(),
        lambda x: torch.mul(x, x, out=torch.empty_like(x)).max(0)[0],
        lambda x: torch.cat([x[:0] + 1, *(x * 2).chunk(2)[::-1]]).half(),
    ],
)
def test_constants_views_and_writes_in_place_are_repeated(function):
    graph = graph_of(function)
    assert all(torch.equal(graph(x), function(x)) for x in torch.randn(3, 4, 6))


def test_memory_follows_the_tensors_that_live_at_once():
    def chain(x):
        for _ in range(20):
            x = x + 1
        return x

    graphs = [graph_of(chain, memory := MemoryPool()), graph_of(chain, memory)]
    assert list(map(len, memory.blocks)) == [128, 128]
    assert all(graph(torch.ones(4, 6)).eq(21).all() for graph in graphs)


@pytest.mark.parametrize("read", [lambda x: x.tolist()[0][0], lambda x: x.numpy().sum(), lambda x: x.sum().item()])
def test_a_call_that_reads_values_is_refused(read):
    with pytest.raises(Uncapturable, match="reads values on the host"):
        graph_of(lambda x: x * float(read(x)))
