"""Prompts, turns, beams, guesses and the user's own loop, against the same weights in transformers' own code."""

import copy
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as t

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion import attention
from hf_w8a8.generation import forward, long_prompts
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.passes import CapturedPass
from tests.decode.test_graphs import prompt, small_pair
from tests.support import decoders, models
from tests.support.decoders import assert_same, generate
from tests.support.interpreter import INTERPRETED
from tests.support.oracle import relative_error

pytestmark = pytest.mark.usefixtures("without_gradients")
each_cache = pytest.mark.parametrize("kv_cache", [None, "int8"])
TEXT_FAMILIES = [
    name for name in decoders.FUSED | decoders.INFERRED if "vl" not in name and name not in ("llava", "falcon")
]


@pytest.fixture
def replays(monkeypatch):
    """The number of tokens of each pass that a graph was given."""
    counts, call = [], CapturedPass.__call__
    monkeypatch.setattr(CapturedPass, "__call__", lambda graph, each: counts.append(each.count) or call(graph, each))
    return counts


@pytest.fixture
def log(caplog):
    log_once.cache_clear()
    caplog.set_level(logging.WARNING)
    return caplog


def stock_cache(kv_cache):
    return hf_w8a8.Int8Cache() if kv_cache else None


def cache_of(outputs):
    return next(value for value in outputs.values() if isinstance(value, t.Cache))


@each_cache
def test_one_graph_serves_a_bucket_of_prompts_with_the_bits_of_the_first_call(kernel_device, kv_cache, replays):
    ours, plain = small_pair(kernel_device, kv_cache=kv_cache)
    results = [generate(ours, prompt(ours, length), 2) for length in (11, 15, 11)]
    assert [count for count in replays if count > 1] == [15, 11] and hf_w8a8.summary(ours).prompt_graphs == "1 captured"
    assert torch.equal(torch.cat(results[0].logits), torch.cat(results[2].logits))
    assert_same(results[1], generate(plain, prompt(ours, 15), 2, stock_cache(kv_cache)))
    assert results[1][CACHE].get_seq_length() == 16


@pytest.mark.parametrize("family", ["gemma2", "gpt2"] if INTERPRETED else TEXT_FAMILIES)
def test_every_family_in_the_users_own_loop(kernel_device, family, replays, log):
    """Two calls each of a prompt, a step and a turn. What the first has returned must outlast the second."""
    ours, plain = decoders.pair(family, kernel_device)

    def run(model, ids):
        logits, cache = [], None
        for part in ids.split([10, 1, 3], 1):
            outputs = model(part, **{CACHE: cache})
            logits, cache = [*logits, outputs.logits], cache_of(outputs)
        return logits

    first, second = models.ids(2, 1, 14).to(kernel_device)
    run(ours, first)
    actual = run(ours, second)
    if not INTERPRETED:
        run(ours, first)
    assert relative_error(torch.cat(actual, 1), torch.cat(run(plain, second), 1)) < 0.02
    expected = [1] if family == "gpt_neox" else [10, 1, 3]  # its attention is called as it is
    assert replays[: len(expected)] == expected and "without a graph" not in log.text


@each_cache
def test_a_padded_batch_and_its_next_turn(kernel_device, kv_cache, replays):
    ours, plain = small_pair(kernel_device, "mistral", kv_cache=kv_cache)

    def two_turns(model, cache):
        inputs = decoders.prompt(model)
        first = generate(model, inputs, 1, cache)
        ids = torch.cat([first.sequences, models.ids(2, 10).to(kernel_device)], 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 11), value=1)
        return generate(model, {"input_ids": ids, "attention_mask": mask}, 1, first[CACHE])

    two_turns(ours, None)
    assert_same(two_turns(ours, None), two_turns(plain, stock_cache(kv_cache)), 0.03)
    assert replays == [9, 11]


def test_a_padded_prompt_does_not_see_the_rounding_of_its_keys(kernel_device):
    ours, _ = small_pair(kernel_device, "mistral")
    expected = ours(**(inputs := decoders.prompt(ours))).logits
    for _ in range(2):
        assert torch.equal(ours(**inputs, **{CACHE: hf_w8a8.Int8Cache(ours.config)}).logits, expected)
    assert hf_w8a8.summary(ours).prompt_graphs == "1 captured"


def test_embeddings_hidden_states_and_some_logits(kernel_device, replays):
    ours, plain = small_pair(kernel_device)
    inputs = {"inputs_embeds": models.floats(1, 13, 64).to(kernel_device), "output_hidden_states": True}
    expected = plain(**inputs, logits_to_keep=3, use_cache=False)
    for _ in range(3):  # the first installs transformers' hooks
        actual = ours(**inputs, logits_to_keep=3, use_cache=False)
    assert replays and actual.keys() == expected.keys() and actual.logits.is_contiguous()
    for pair in zip((actual.logits, *actual.hidden_states), (expected.logits, *expected.hidden_states), strict=True):
        assert pair[0].shape == pair[1].shape and relative_error(*pair) < 0.015


def test_a_mask_on_the_right_keeps_the_paddings_outputs(kernel_device):
    ours, plain = small_pair(kernel_device)
    inputs = prompt(ours, 6, 2) | {"attention_mask": torch.tensor([[1] * 6, [1] * 4 + [0] * 2], device=kernel_device)}
    assert relative_error(ours(**inputs).logits, plain(**inputs).logits) < 0.015
    assert hf_w8a8.summary(ours).prompt_graphs == "captured on second use"


def test_a_model_that_takes_positions_from_its_mask_is_left_to_do_so(kernel_device):
    ours, plain = decoders.pair("opt", kernel_device)
    inputs = decoders.prompt(ours)
    assert relative_error(ours(**inputs).logits[:, 3:], plain(**inputs).logits[:, 3:]) < 0.015
    assert "no position_ids" in hf_w8a8.summary(ours).prompt_graphs


def test_the_callers_own_cache_gets_graphs_and_its_copies_stay_apart(kernel_device, replays):
    ours, plain = small_pair(kernel_device, "mistral")
    ids = models.ids(1, 12).to(kernel_device)
    cache, expected = cache_of(plain(ids[:, :9])), plain(ids).logits
    ours(ids[:, 9:10], **{CACHE: cache})
    other = copy.copy(cache)
    other.layers = list(map(copy.copy, cache.layers))
    ours(ids[:, 10:11], **{CACHE: cache})
    ours(ids[:, :1], **{CACHE: other})
    assert relative_error(ours(ids[:, 11:], past_key_values=cache).logits, expected[:, 11:]) < 0.015
    assert replays == [1, 1, 1] and isinstance(cache, t.DynamicCache)


@pytest.mark.parametrize("change", ["weight", "setting", "hook"])
def test_a_change_between_two_calls_is_never_missed(kernel_device, change):
    (ours, plain), ids, calls = small_pair(kernel_device), models.ids(1, 3).to(kernel_device), []
    ours(ids), ours(ids)
    for layer in (ours.model.layers[0], plain.model.layers[0]):
        if change == "weight":
            layer.input_layernorm.weight.data = -layer.input_layernorm.weight.data
        elif change == "setting":
            layer.self_attn.scaling *= 5
        else:
            layer.mlp.register_forward_hook(lambda _, __, out: calls.append(out.shape[1]) or -out)
    cache = hf_w8a8.kv_cache.cache.GrowingCache(ours.config)
    assert relative_error(ours(ids, **{CACHE: cache}).logits, plain(ids).logits) < 0.015
    assert cache.get_seq_length() == 3 and calls == [3, 3] * (change == "hook")


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_pass_that_fails_leaves_the_cache_as_it_was(kernel_device, error, is_long, monkeypatch):
    (ours, plain), ids = small_pair(kernel_device), models.ids(1, 6).to(kernel_device)
    cache = cache_of(ours(ids[:, :2]))

    def failing(problem):
        raise error("on purpose")

    monkeypatch.setattr(forward, "MAX_ROWS", 3 if is_long else 99)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(attention, "attend", failing)
        generate(ours, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 1, cache)
    assert cache.get_seq_length() == 2
    assert_same(
        generate(ours, {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, 1, cache),
        generate(plain, {"input_ids": ids}, 1),
    )


@each_cache
@pytest.mark.parametrize("family", ["gemma2"] if INTERPRETED else ["llama", "gemma2", "gpt2", "qwen3_moe"])
def test_a_long_padded_batch_pays_for_its_real_tokens_alone(kernel_device, family, kv_cache, monkeypatch):
    ours, plain = decoders.pair(family, kernel_device, kv_cache=kv_cache)
    monkeypatch.setattr(forward, "MAX_ROWS", 8)
    seen, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda problem: seen.append(problem.queries.shape[::2]) or attend(problem))
    actual = generate(ours, tokens=2)
    assert seen[0] == (1, 15)
    assert_same(actual, generate(plain, tokens=2, cache=stock_cache(kv_cache)), 0.02)


@each_cache
@pytest.mark.parametrize("family", ["mistral"] if INTERPRETED else ["llama", "mistral"])
def test_a_very_long_prompt_goes_through_in_chunks(kernel_device, family, kv_cache, monkeypatch):
    ours, plain = small_pair(kernel_device, family, kv_cache=kv_cache)
    monkeypatch.setattr(forward, "MAX_ROWS", 8)
    monkeypatch.setattr(long_prompts, "CHUNK_ROWS", 8)
    monkeypatch.setattr("hf_w8a8.graphs.cache.BUCKET", 4)
    seen, attend = [], attention.attend
    monkeypatch.setattr(attention, "attend", lambda problem: seen.append(problem.queries.shape[2]) or attend(problem))
    actual = generate(ours, prompt(ours, 10, 2), 2)
    assert seen[:3] == [4, 4, 2]
    assert_same(actual, generate(plain, prompt(ours, 10, 2), 2, stock_cache(kv_cache)), 0.03)


@pytest.mark.gpu
@each_cache
@pytest.mark.parametrize("has_own_kernel", [True, False])
def test_chunks_at_full_size_lower_the_peak(kv_cache, has_own_kernel, monkeypatch):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "initializer_range": 0.05, "max_position_embeddings": 2**16}
    ours, _ = decoders.pair(model=decoders.build(**sizes), device="cuda", dtype=torch.bfloat16, kv_cache=kv_cache)
    if not has_own_kernel:
        monkeypatch.setattr("hf_w8a8.attention.kernels._on_hopper", lambda *arguments: None)

    def run():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        return generate(ours, prompt(ours, 40001), 1).logits[0], torch.cuda.max_memory_allocated() - before

    actual, peak = run()
    monkeypatch.setattr(long_prompts, "CHUNK_ROWS", 2**20)
    expected, peak_at_once = run()
    assert relative_error(actual, expected) < 0.05 and peak < peak_at_once


@each_cache
def test_beam_search(kernel_device, kv_cache, replays):
    ours, plain = small_pair(kernel_device, kv_cache=kv_cache)
    options = {"num_beams": 2, "num_return_sequences": 2, "output_scores": True, "tokens": 4 if INTERPRETED else 12}
    inputs = prompt(ours, 3) if INTERPRETED else decoders.prompt(ours, padded=False)
    actual, expected = (
        generate(ours, inputs, **options),
        generate(plain, inputs, cache=stock_cache(kv_cache), **options),
    )
    assert replays == [1] * (options["tokens"] - 1) and hf_w8a8.summary(ours).graphs == "1 captured"
    # Two beams may all but tie, so each result is scored anew, in one pass.
    new = actual.sequences[:, -options["tokens"] :, None]
    exact = plain(actual.sequences).logits[:, -options["tokens"] - 1 : -1].log_softmax(-1).gather(2, new).mean((1, 2))
    torch.testing.assert_close(actual.sequences_scores, exact, atol=0.02, rtol=0)
    torch.testing.assert_close(actual.sequences_scores, expected.sequences_scores, atol=0.15, rtol=0)


def assert_greedy(plain, result, start):
    """Each token is the plain pass's best, up to ties."""
    logits = plain(result.sequences).logits[0, start - 1 : -1]
    gaps = logits.amax(1) - logits.gather(1, result.sequences[0, start:, None])[:, 0]
    assert gaps.max() < 0.06 * logits.std() and relative_error(torch.cat(result.logits), logits) < 0.03


@pytest.mark.parametrize("kv_cache", [None] if INTERPRETED else [None, "int8"])
@pytest.mark.parametrize("kind", ["lookup", "draft", "early exit"])
def test_speculation_in_transformers_loop_runs_from_graphs(kernel_device, kind, kv_cache, replays, log):
    ours, plain = decoders.pair("llama" if kind == "early exit" else "mistral", kernel_device, kv_cache=kv_cache)
    inputs, draft = {"input_ids": torch.arange(96, device=kernel_device)[None]}, copy.deepcopy(ours)
    for model in (ours, draft):
        model.generation_config.update(num_assistant_tokens=2, assistant_confidence_threshold=0.0)
    options = {
        "lookup": {"prompt_lookup_num_tokens": 2, "max_time": 1e4},  # every token has come before
        "draft": {"assistant_model": draft, "max_time": 1e4},
        "early exit": {"assistant_early_exit": 1},
    }[kind]
    inputs = inputs if kind == "lookup" else prompt(ours, 2)
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    tokens = (10 if kind == "draft" else 6) if INTERPRETED else 40
    assert_greedy(plain, generate(ours, inputs, tokens, **options), inputs["input_ids"].shape[1])
    assert 3 in replays and "without a graph" not in log.text and len(graphs_of(ours).captured) <= 6
    assert kind != "draft" or hf_w8a8.summary(draft).graphs == "1 captured"


def test_a_text_model_keeps_all_rows_whatever_its_head_will_keep(kernel_device):
    """GOT-OCR2 hands `logits_to_keep` on to it."""
    embeds, positions = (
        models.floats(1, 9, decoders.SMALL["hidden_size"]).to(kernel_device),
        torch.arange(9, device=kernel_device)[None],
    )
    ours, plain = (
        model.model.language_model(inputs_embeds=embeds, position_ids=positions, logits_to_keep=1)[0]
        for model in decoders.pair("llava", kernel_device)
    )
    assert ours.shape == plain.shape and relative_error(ours, plain) < 0.02


@pytest.mark.parametrize("family", ["phi3"] if INTERPRETED else ["phi3", "llava", "qwen2_vl", "qwen3_vl"])
def test_other_models_get_the_short_loop(kernel_device, family, replays):
    ours, plain = decoders.pair(family, kernel_device)
    assert_same(generate(ours, tokens=3), generate(plain, tokens=3), 0.02)
    assert replays.count(1) == 1  # the others follow it up


@pytest.mark.gpu
def test_threads_make_calls_of_all_kinds_at_once():
    ours, _ = decoders.pair(device="cuda", kv_cache="int8")
    kinds = {}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}
    calls = [prompt(ours, 20 + 7 * index) | kinds[index % 3] | {"max_new_tokens": 20} for index in range(18)]

    def run(call):
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            return ours.generate(**call).tolist(), ours(call["input_ids"]).logits.sum().item()

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(run, calls))
    assert actual == list(map(run, calls))
