"""Our loop against transformers' own, which `disable_compile` selects. The interpreter stands in for a GPU."""

import pytest
import torch
from transformers import GenerationMixin

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.generation import stepper
from hf_w8a8.graphs.passes import CapturedPass
from tests.decode.test_graphs import assert_identical, prompt, small_pair
from tests.support.decoders import generate


class Streamer(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.fixture
def loads(monkeypatch):
    """One entry for each step that was given all its inputs."""
    calls, call = [], CapturedPass.__call__
    monkeypatch.setattr(
        CapturedPass, "__call__", lambda graph, step: calls.extend([1] * (step.count == 1)) or call(graph, step)
    )
    return calls


@pytest.mark.parametrize(
    "options", [{"min_new_tokens": 2}, {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3}], ids=str
)
def test_a_padded_batch_gets_the_same_tokens_scores_and_stream(kernel_device, loads, options):
    ours, _ = small_pair(kernel_device)
    first, second = generate(ours, **options).sequences[:, -4:].tolist()
    assert len(loads) == 1

    # The sequences end one after the other, and before the limit.
    options = options | {"eos_token_id": [first[2], second[3]], "output_scores": True, "tokens": 6}
    streams = Streamer(), Streamer()
    actual = generate(ours, streamer=streams[0], **options)
    expected = generate(ours, streamer=streams[1], disable_compile=True, **options)
    assert actual.keys() == expected.keys() and len(actual.scores) <= 4
    assert actual.sequences.tolist() == expected.sequences.tolist() and streams[0] == streams[1]
    assert torch.equal(torch.cat(actual.scores), torch.cat(expected.scores))
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    assert_identical(actual, expected)


def test_it_outlasts_its_mask(kernel_device, loads, monkeypatch):
    monkeypatch.setattr(stepper, "_AHEAD", 1)
    ours, _ = small_pair(kernel_device)
    assert_identical(generate(ours, tokens=5), generate(ours, tokens=5, disable_compile=True))
    assert len(loads) == 2


def test_another_call_may_use_the_graph_between_two_steps(kernel_device):
    class Interrupting(Streamer):
        def put(self, tokens):
            super().put(tokens)
            if len(self) == 3:
                generate(ours, prompt(ours, 5), 2)

    ours, _ = small_pair(kernel_device)
    inputs = prompt(ours, 2)
    assert_identical(generate(ours, inputs, 5, streamer=Interrupting()), generate(ours, inputs, 5))


def test_a_model_with_its_own_inputs_sees_every_step(kernel_device):
    def prepare(*args, **kwargs):
        calls.append(1)
        return GenerationMixin.prepare_inputs_for_generation(ours, *args, **kwargs)

    (ours, _), calls = small_pair(kernel_device), []
    ours.prepare_inputs_for_generation = prepare
    generate(ours, prompt(ours, 2), 3)
    assert len(calls) == 3
