import copy
import pickle
import random

import pytest
import torch
import transformers as t

from hf_w8a8 import Int8Cache
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.kv_cache.layer import GrowingLayer
from tests.support import decoders, models, oracle


def filled(cache, batch=3, tokens=20, size=32, device="cpu"):
    keys, values = torch.randn(2, batch, 2, tokens, size, device=device)
    cache.update(keys, values, 0)
    return keys, values


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("window", [None, 1, 7, 200])
def test_random_histories_against_a_plain_list(device, window, int8):
    draw, layer = random.Random(0), GrowingLayer(int8, window)
    layer.activate_past_recording()
    history = torch.empty(2, 3, 2, 0, 24, device=device)
    for _ in range(40):
        before = history.shape[3]
        for _ in range(draw.randint(1, 3)):
            new = torch.randn(2, 3, 2, draw.choice([1, 1, 5, 140]), 24, device=device)
            length, offset = layer.get_mask_sizes(new.shape[3])
            assert offset == (max(history.shape[3] - window + 1, 0) if window else 0)
            history = torch.cat([history, new], 3)
            seen = torch.stack(layer.update(*new))
            assert seen.shape[3] == length
            torch.testing.assert_close(seen, history[:, :, :, offset:], rtol=0, atol=0.08 if int8 else 0)
        removed = draw.randint(0, history.shape[3] - before - 1)
        layer.crop(-removed)
        order = torch.tensor([draw.randrange(3) for _ in range(3)], device=device)
        layer.reorder_cache(order)
        history = history[:, order, :, : history.shape[3] - removed]
        assert layer.get_seq_length() == history.shape[3]


def test_batch_operations_move_codes_and_scales_together(device):
    cache = Int8Cache()
    filled(cache, device=device)
    keys, values = cache.layers[0].keys, cache.layers[0].values
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    cache.crop(-5)
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([1, 5]))
    for restored in (cache, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        assert torch.equal(restored.layers[0].keys, keys[[2, 0], :, :15])
        assert torch.equal(restored.layers[0].values, values[[2, 0], :, :15])
    cache.reset()
    assert cache.get_seq_length() == cache.nbytes == 0
    keys, _ = filled(cache, batch=1, device=device)
    assert oracle.relative_error(cache.layers[0].keys, keys) < 0.02


def test_bytes_for_a_token_at_head_size_128():
    cache = Int8Cache()
    filled(cache, tokens=4095, size=128)
    assert cache.nbytes / (3 * 2 * 4095 * 2 * 128 * 2) <= 0.53


def test_memory_follows_the_tokens_and_the_window():
    ours, _ = decoders.pair("gemma3", kv_cache="int8")
    inputs = {"input_ids": models.ids(1, 600)}
    cache = decoders.generate(ours, inputs, 10**9, stopping_criteria=[stop_at(640)])[CACHE]
    sliding, full = (layer.nbytes / (2 * (16 + 4)) for layer in cache.layers)
    assert sliding < 140 and 639 <= full < 780


def stop_at(length):
    return lambda ids, scores, **unused: torch.tensor([ids.shape[1] >= length])


def test_a_window_cannot_be_cropped_past_what_it_dropped():
    layer = GrowingLayer(window=4)
    for _ in range(130):
        layer.update(*torch.randn(2, 1, 1, 1, 8))
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        layer.crop(-50)
    assert layer.get_seq_length() == 130


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "bloom"])
@pytest.mark.parametrize("with_config", [True, False])
def test_a_float_model_takes_it(family, with_config, device):
    model = decoders.build(family).to(device)
    cache = Int8Cache(model.config if with_config else None)
    actual, expected = decoders.generate(model, tokens=3, cache=cache), decoders.generate(model, tokens=3)
    assert 0 < oracle.relative_error(actual.logits[1], expected.logits[1]) < 0.02
    assert cache.get_seq_length() == 11


@pytest.mark.parametrize("size", [64, 80, 128])
def test_a_fixed_outlier_costs_the_other_channels_nothing(size):
    keys = torch.randn(1, 2, 50, size)
    errors = []
    for bias in (0, 100):
        cache, biased = Int8Cache(), keys + bias * (torch.arange(size) == 5)
        cache.update(biased, keys, 0)
        errors.append((cache.layers[0].keys - biased)[..., 6 : size // 2].std())
    assert errors[1] < 1.2 * errors[0] < 0.015


def test_an_outlier_that_turns_costs_scores_less_than_rotation_alone_would(monkeypatch):
    angles, (queries, keys) = torch.arange(500.0), torch.randn(2, 1, 1, 500, 64)
    keys[..., 5] += 100 * angles.cos()
    keys[..., 37] += 100 * angles.sin()

    def error():
        cache = Int8Cache()
        cache.update(keys, keys, 0)
        return (queries @ (cache.layers[0].keys - keys).mT).std()

    ours = error()
    monkeypatch.setattr("hf_w8a8.ops.kv._LARGEST_DIVISOR", 1)
    assert ours < 0.5 * error()


def test_assigning_keys_and_values_works_as_on_transformers_own_cache():
    cache = GrowingCache()
    keys, values = filled(cache)
    layer = cache.layers[0]
    layer.keys = layer.keys[:, :, -4:]
    layer.values = layer.values[:, :, -4:]
    _, new_values = filled(cache, tokens=1)
    assert torch.equal(layer.values, torch.cat([values[:, :, -4:], new_values], 2)) and cache.get_seq_length() == 5
    assert torch.equal(next(iter(cache))[0][:, :, :4], keys[:, :, -4:])


def test_gradients_pass_through_the_float_cache():
    cache, steps = GrowingCache(), torch.randn(3, 1, 1, 2, 8, requires_grad=True)
    sum(cache.update(step, step, 0)[0].square().sum() for step in steps).backward()
    torch.testing.assert_close(steps.grad, 2 * steps.detach() * torch.tensor([3, 2, 1]).view(3, 1, 1, 1, 1))


def test_misuse_is_refused_with_its_cause():
    with pytest.raises(ValueError, match="holds no keys and values"):
        Int8Cache(t.Mamba2Config())
    with pytest.raises(ValueError, match="encoder-decoder"):
        Int8Cache(t.T5Config())
    with pytest.raises(TypeError, match="takes a model's config"):
        Int8Cache(decoders.build())
    with pytest.raises(ValueError, match="more than keys and values"):
        decoders.generate(decoders.build("lfm2"), cache=Int8Cache())
    cache = Int8Cache()
    filled(cache)
    with pytest.raises(ValueError, match="holds 3 sequences"):
        filled(cache, batch=2)
    with pytest.raises(AttributeError, match="cannot be assigned"):
        cache.layers[0].keys = None
