"""The sampling kernel against transformers' warpers, given the same noise."""

import functools
import random

import pytest
import torch
import transformers as t

from hf_w8a8.generation.sampling import Chooser
from hf_w8a8.generation.stops import Stops
from hf_w8a8.ops import dispatch
from hf_w8a8_kernels.operands import Sampling


def warpers(temperature, top_k, top_p, min_p):
    last = [t.TopPLogitsWarper(top_p)] * (top_p < 1) + [t.MinPLogitsWarper(min_p)] * (min_p > 0)
    return t.LogitsProcessorList([t.TemperatureLogitsWarper(temperature), t.TopKLogitsWarper(top_k), *last])


def sample(logits, noise, options):
    return dispatch.kernels_for(logits.device).sample(logits, noise, options)


def test_it_keeps_the_very_tokens_that_the_warpers_keep(kernel_device, monkeypatch):
    """Noise that favours one token by far has it drawn exactly if it is kept. Those next to the edge are tried."""
    monkeypatch.setattr(torch, "sort", functools.partial(torch.sort, stable=True))  # as it is on a GPU
    draw, is_gpu = random.Random(0), kernel_device == "cuda"
    for _ in range(60 if is_gpu else 3):
        V = draw.choice([96, 50257, 151936] if is_gpu else [96, 2500])
        logits = (
            (torch.randn(1, V) * draw.choice([0.02, 3]))
            .to(kernel_device, draw.choice([torch.bfloat16, torch.float32]))
            .float()
        )
        logits[0, :: draw.randint(2, 9)] = -torch.inf
        options = Sampling(
            draw.choice([0.6, 1.3]), draw.choice([1, 20, 700]), draw.choice([1, 0.93, 0.31]), draw.choice([0, 0.1])
        )
        is_kept = warpers(*options)(None, logits)[0].isfinite()
        order = logits[0].flip(0).argsort(descending=True, stable=True)
        tried = (V - 1 - order)[is_kept.sum() - 1 :][:2]
        noise = torch.ones(2, V, device=kernel_device).scatter_(1, tried[:, None], 1e-30)
        chosen = sample(logits.repeat(2, 1), noise, options)
        assert is_kept[chosen].all() and (chosen == tried).tolist() == is_kept[tried].tolist(), options


def test_it_draws_what_multinomial_does(kernel_device):
    processors = t.LogitsProcessorList([t.RepetitionPenaltyLogitsProcessor(1.5), *warpers(0.8, 30, 0.9, 0.01)])
    rows = 500 if kernel_device == "cuda" else 2
    logits, ids = torch.randn(rows, 1000, device=kernel_device), torch.randint(1000, (rows, 300), device=kernel_device)
    results = []
    for shows_scores in (False, True):
        torch.manual_seed(1)
        choose = Chooser(processors, True, shows_scores)
        results.append(
            (bool(choose._sampling), choose(ids, logits)[0].tolist(), torch.rand(1, device=kernel_device).item())
        )
    assert results[0][0] and not results[1][0] and results[0][1:] == results[1][1:]


def test_ties_beyond_top_k_stay_and_bad_rows_get_no_token(kernel_device):
    logits, noise = torch.zeros(3, 2200, device=kernel_device), torch.ones(3, 2200, device=kernel_device)
    noise[0, 2150], logits[1, 7], logits[2] = 0.5, torch.nan, -torch.inf
    chosen = sample(logits[:, :], noise, Sampling(1.0, 5))
    assert chosen.tolist() == [2150, -1, -1]
    with pytest.raises(RuntimeError, match="NaN or infinite"):
        stops = Stops([], None, 3, chosen.device)
        stops.send(chosen[:, None], chosen, None)
        stops.receive()


@pytest.mark.parametrize("V", [7, 32784])
def test_the_greedy_choice_is_that_of_argmax(kernel_device, V):
    logits = torch.randn(5, V, device=kernel_device)
    logits[1], logits[2], logits[3, [2, -1]], logits[4, 1] = -0.0, -torch.inf, 9, torch.inf
    logits[1, 3], logits[4, [4, -2]] = 0.0, -torch.nan
    assert Chooser([], False, False)(logits[:, :1], logits)[0].tolist() == [logits[0].argmax(), 0, 0, 2, 4]


@pytest.mark.parametrize(
    "processors",
    [[t.TopPLogitsWarper(0.9)], [t.TopKLogitsWarper(5, -1e4)], [t.TopKLogitsWarper(5), t.TypicalLogitsWarper()]],
)
def test_other_warpers_are_left_to_transformers(processors):
    assert Chooser(t.LogitsProcessorList(processors), True, False)._sampling is None
