"""Guesses in our loop change no token. The plain call with the same seed is the reference."""

import copy
import random

import pytest
import torch
from transformers import GenerationConfig, GenerationMixin

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.generation.guessers import Lookup
from hf_w8a8.generation.steps import Steps
from tests.decode.test_graphs import small_pair
from tests.decode.test_loop import Streamer
from tests.support import decoders
from tests.support.decoders import assert_same, generate
from tests.support.interpreter import INTERPRETED

pytestmark = pytest.mark.usefixtures("without_gradients")
TOKENS = 9 if INTERPRETED else 40


@pytest.fixture
def taken_back(monkeypatch):
    """How many guesses were wrong in each round. transformers' loop for guesses must not run."""
    counts, take_back = [], Steps.take_back

    def spy(steps, count):
        counts.extend([count] * steps.cache.uses_graphs)  # and not the draft's
        take_back(steps, count)

    monkeypatch.setattr(Steps, "take_back", spy)
    monkeypatch.setattr("transformers.generation.utils._prepare_attention_mask", None)
    return counts


def counting(model):
    """It answers each token with the next, by a wide margin, and its logits still depend on the cache."""
    embedding = model.get_input_embeddings().weight
    embedding.copy_(torch.nn.functional.normalize(embedding))
    model.lm_head.weight = torch.nn.Parameter(embedding.roll(1, 0), requires_grad=False)
    embedding.mul_(25)
    return model


def inputs_of(model, ids, padding=0):
    ids = torch.tensor([[0] * padding + ids], device=model.device)
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


@pytest.mark.parametrize(("family", "kv_cache", "end"), [("mistral", None, 99), ("llama", "int8", 18)])
def test_lookup(kernel_device, family, kv_cache, end, taken_back):
    ours = counting(small_pair(kernel_device, family, kv_cache=kv_cache)[0])
    inputs, stream = inputs_of(ours, [10, 11, 12, 13, 50, 14, 15, 16, 17, 18, 19, 10], 2), Streamer()
    options = {"eos_token_id": end, "output_scores": True, "repetition_penalty": 1.01}
    actual = generate(ours, inputs, TOKENS, prompt_lookup_num_tokens=3, streamer=stream, **options)
    expected = generate(ours, inputs, TOKENS, **options)
    assert_same(actual, expected, 0.002)
    assert len(actual.scores) == len(expected.scores) and taken_back[0] == 2 and len(taken_back) == 2
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length()
    assert [token for each in stream[:-1] for token in each[0]] == actual.sequences[0].tolist()


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 3}, {"do_sample": True, "top_k": 0, "temperature": 0.7}], ids=str
)
def test_a_draft_that_is_sometimes_right(kernel_device, options, taken_back):
    ours = counting(small_pair(kernel_device, "mistral")[0])
    draft, inputs = copy.deepcopy(ours), inputs_of(ours, [4, 2, 10])
    draft.lm_head.weight[[13, 20, 30]] *= -1
    draft.generation_config.update(
        num_assistant_tokens=3,
        num_assistant_tokens_schedule="heuristic",
        assistant_confidence_threshold=0.0 if options else 1e-9,
    )
    actual = generate(ours, inputs, TOKENS, assistant_model=draft, **options)
    assert_same(actual, generate(ours, inputs, TOKENS, **options), 0.002)
    assert 0 in taken_back and max(taken_back) > 0 and len(taken_back) < TOKENS / 2


def test_an_unsure_draft_stops_guessing(kernel_device, taken_back):
    ours = counting(small_pair(kernel_device)[0])
    (draft := copy.deepcopy(ours)).lm_head.weight.mul_(-1e-3)
    generate(ours, inputs_of(ours, [4, 10]), 6, assistant_model=draft)
    assert taken_back == [2, 2, 2, 1]


def test_lookup_finds_what_a_plain_search_does():
    draw = random.Random(0)
    for _ in range(200):
        text, longest = draw.choices([0, 1, 256, 65536], k=draw.randint(1, 9)), draw.randint(1, 3)
        options = GenerationConfig(prompt_lookup_num_tokens=1, max_matching_ngram_size=longest)
        ends = (
            end
            for size in range(longest, 0, -1)
            for end in range(size, len(text))
            if text[end - size : end] == text[-size:]
        )
        assert Lookup(torch.tensor([text]), options)._source == next(ends, 0)


def test_merged_options_are_those_of_transformers_and_follow_every_change():
    ours, ids = decoders.pair()[0], torch.ones(1, 2)

    def check(**kwargs):
        expected = GenerationMixin._prepare_generation_config(ours, None, **kwargs)
        for _ in range(2):
            options, rest = ours._prepare_generation_config(None, **kwargs)
            assert repr(vars(options)) == repr(vars(expected[0])) and rest == expected[1]
            options.suppress_tokens.append(9)
            options.top_k = 1

    ours.generation_config.suppress_tokens = [1]
    check(max_new_tokens=3, attention_mask=ids)
    check(max_new_tokens=3, attention_mask=ids + 1)
    ours.generation_config.suppress_tokens.append(2)
    check(max_new_tokens=3, attention_mask=ids, output_hidden_states=True, logits_to_keep=2)
    check(eos_token_id=torch.tensor(3))
    check(eos_token_id=torch.tensor(4))
    ours.config.top_p = 0.5
    with pytest.raises(ValueError, match="modified the pretrained model configuration"):
        ours._prepare_generation_config(None, max_new_tokens=3, attention_mask=ids)
