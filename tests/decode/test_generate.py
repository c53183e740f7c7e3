"""Everything that `generate` does, against transformers' own layers, cache and loop on the same INT8 weights."""

import copy

import pytest
import torch
import transformers as t
from transformers import MambaConfig, MambaForCausalLM

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from tests.support import decoders, models, oracle
from tests.support.decoders import assert_same, generate


@pytest.fixture(params=[None, "int8"], ids=["float cache", "int8 cache"])
def both(request, device):
    """A model with one sliding layer, and its plain twin. Given INT8, the twin's cache goes through torch."""
    ours, plain = decoders.pair("qwen2", device, kv_cache=request.param)
    if request.param:
        prepare = plain._prepare_cache_for_generation

        def with_int8_cache(generation_config, kwargs, *rest):
            is_new = kwargs.get(CACHE) is None
            prepare(generation_config, kwargs, *rest)
            if is_new and type(kwargs.get(CACHE)) is t.DynamicCache:
                kwargs[CACHE] = hf_w8a8.Int8Cache()

        plain._prepare_cache_for_generation = with_int8_cache
    return ours, plain


def assert_same_until_a_tie(actual, expected):
    """The kernel on codes moves logits by a percent, which can part two runs, or swap two beams for a step."""
    logits = [torch.stack(each.logits) for each in (actual, expected)]
    if "beam_indices" in actual:
        assert actual.sequences.tolist() == expected.sequences.tolist()
        assert ((logits[0] - logits[1]).norm(dim=-1) / logits[1].norm(dim=-1)).quantile(0.7) < 0.02
    else:
        agreeing = (actual.sequences == expected.sequences)[:, -len(logits[0]) :].all(0).cumprod(0).sum()
        assert agreeing and oracle.relative_error(*(each[: agreeing + 1] for each in logits)) < 0.015


def single(model):
    return {"input_ids": models.ids(1, 6).repeat(1, 2).to(model.device)}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "bad_words_ids": [[5]]},
        {"num_beams": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 4},
        {"disable_compile": True},
        {"use_cache": False},
        {"cache_implementation": "static", "disable_compile": True},
        {"guidance_scale": 1.5},
    ],
    ids=str,
)
def test_options(both, options):
    ours, plain = (generate(model, tokens=8, **options) for model in both)
    is_rounded_otherwise = isinstance(ours.get(CACHE), hf_w8a8.Int8Cache) and ours.sequences.is_cuda
    (assert_same_until_a_tie if is_rounded_otherwise else assert_same)(ours, plain)


@pytest.mark.parametrize("sequences", [1, 3])
def test_sampling(both, sequences):
    """The twin is made to follow our draws, since a last digit can decide a draw."""
    options = {"tokens": 8, "do_sample": True, "top_k": 3, "num_return_sequences": sequences}
    ours = generate(both[0], **options)

    def follow(ids, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, ours.sequences[:, ids.shape[1], None], 0)

    assert_same(ours, generate(both[1], logits_processor=[follow], **options))
    ranks = (torch.stack(ours.logits, 1).topk(3).indices == ours.sequences[:, -8:, None]).nonzero()[:, 2]
    assert len(ranks) == 2 * sequences * 8 and ranks.max() > 0
    assert torch.equal(generate(both[0], **options).sequences, ours.sequences)


def test_plain_generate_uses_the_cache_that_the_config_names(both, device):
    ours, _ = both
    cache = generate(ours)[CACHE]
    assert isinstance(cache, hf_w8a8.Int8Cache) == (ours.config.quantization_config.kv_cache == "int8")
    assert isinstance(cache, t.DynamicCache) and cache.get_seq_length() == 9 + 3
    assert (hf_w8a8.summary(ours).graphs == "1 captured") == (device == "cuda")


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_cache_made_without_a_config_learns_the_windows(device):
    ours, _ = decoders.pair("qwen2", device)
    cache = hf_w8a8.Int8Cache()
    ours.generate(**single(ours), max_new_tokens=2, past_key_values=cache)
    assert cache.is_sliding == [True, False] and cache.get_seq_length() == 13


def test_a_padded_sequence_gets_what_it_gets_alone(both):
    ours, _ = both
    inputs = decoders.prompt(ours)
    together, alone = generate(ours, inputs), generate(ours, {"input_ids": inputs["input_ids"][:1, 3:]})
    assert oracle.relative_error(torch.stack(together.logits)[:, :1], torch.stack(alone.logits)) < 0.015


def test_stopping_at_an_end_token_leaves_no_extra_step(both):
    inputs = single(both[0])
    end = generate(both[1], inputs, tokens=4).sequences[0, -1].item()
    ours, plain = (generate(model, inputs, tokens=30, eos_token_id=end) for model in both)
    assert_same(ours, plain)
    assert len(ours.logits) <= 4 and ours[CACHE].get_seq_length() == ours.sequences.shape[1] - 1


def test_a_users_processor_and_criterion_see_each_step_once(both):
    def run(model):
        seen = []

        def processor(ids, scores):
            seen.append(ids.shape[1])
            return scores + 100 * (torch.arange(96, device=ids.device) == 50) * (len(seen) == 2)

        def criterion(ids, scores, **unused):
            return torch.full((len(ids),), ids.shape[1] == 12, device=ids.device)

        return generate(model, tokens=20, logits_processor=[processor], stopping_criteria=[criterion]), seen

    (ours, seen), (plain, _) = map(run, both)
    assert_same(ours, plain)
    assert seen == [9, 10, 11] and ours.sequences[:, 10].tolist() == [50, 50]


def test_assisted_and_prompt_lookup_decoding(both, device):
    ours, plain = both
    expected = generate(plain, single(plain), tokens=12).sequences
    # The first always agrees and the second seldom. transformers 5.17's own cache fails in a sliding assistant.
    for assistant in (decoders.pair(family, device, kv_cache="int8")[0] for family in ("qwen2", "mistral")):
        assistant.generation_config.assistant_confidence_threshold = 0
        assert torch.equal(
            generate(ours, single(ours), 12, assistant_model=assistant).sequences[:, :18], expected[:, :18]
        )
    assert torch.equal(generate(ours, single(ours), 12, prompt_lookup_num_tokens=3).sequences[:, :18], expected[:, :18])


def test_inputs_embeds(both):
    inputs = decoders.prompt(both[0])
    inputs["inputs_embeds"] = both[0].get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert_same(*(generate(model, inputs) for model in both))


def test_a_returned_cache_serves_the_next_turn_and_so_does_its_copy(both):
    def two_turns(model):
        first = generate(model, single(model))
        follow_up = {"input_ids": torch.cat([first.sequences, single(model)["input_ids"][:, :3]], 1)}
        follow_up["attention_mask"] = torch.ones_like(follow_up["input_ids"])
        return [generate(model, follow_up, cache=cache) for cache in (copy.deepcopy(first[CACHE]), first[CACHE])]

    (from_copy, from_original), (expected, _) = map(two_turns, both)
    assert_same(from_original, expected)
    assert torch.equal(torch.cat(from_copy.logits), torch.cat(from_original.logits))


def test_results_outlive_later_calls(both):
    def tensors(result):
        cached = [tensor for layer in result[CACHE].layers for tensor in (layer.keys, layer.values)]
        return [*result.scores, *(state for step in result.hidden_states for state in step), *cached]

    ours, plain = (generate(model, output_scores=True, output_hidden_states=True) for model in both)
    kept = copy.deepcopy(tensors(ours))
    other = {"input_ids": models.ids(2, 20).flip(1).to(both[0].device)}
    generate(both[0], other, output_scores=True, output_hidden_states=True)
    assert all(map(torch.equal, tensors(ours), kept))
    for actual, expected in zip(tensors(ours)[:-4], tensors(plain)[:-4], strict=True):
        assert oracle.relative_error(actual, expected) < 0.03


def test_output_attentions(both, device):
    for model in both:
        model.set_attn_implementation("eager")
    ours, plain = (generate(model, output_attentions=True) for model in both)
    assert oracle.relative_error(ours.attentions[-1][1], plain.attentions[-1][1]) < 0.015
    assert device == "cpu" or "output_attentions" in hf_w8a8.summary(both[0]).graphs


def test_inference_mode_and_then_not(both):
    ours, _ = both
    with torch.inference_mode():
        first = generate(ours, single(ours))
    inputs = {"input_ids": first.sequences.clone(), "attention_mask": torch.ones_like(first.sequences)}
    assert torch.equal(generate(ours, inputs, cache=first[CACHE]).sequences, generate(ours, single(ours), 8).sequences)


@pytest.fixture
def tokenizer():
    from tokenizers import Tokenizer, pre_tokenizers
    from tokenizers.models import WordLevel

    words = Tokenizer(WordLevel({f"w{index}": index for index in range(96)}, "w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return t.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", padding_side="left")


def test_a_streamer_fed_from_a_thread(both, tokenizer):
    from concurrent.futures import ThreadPoolExecutor

    ours, plain = both
    end = generate(plain, single(plain), 6).sequences[0, -1].item()
    streamer = t.TextIteratorStreamer(tokenizer, timeout=60)
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, ours, single(ours), 20, streamer=streamer, eos_token_id=end)
        text = "".join(streamer)
    assert text == tokenizer.decode(generate(plain, single(plain), 20, eos_token_id=end).sequences[0])


def test_the_text_generation_pipeline(both, tokenizer, device):
    def run(model):
        pipeline = t.pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)
        return pipeline(["w5 w6 w7 w8", "w9 w30"], max_new_tokens=5, do_sample=False, batch_size=2)

    assert run(both[0]) == run(both[1])


def test_continuous_batching():
    ours, plain = decoders.pair()
    config = t.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    sizes = t.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
    (result,) = ours.generate_batch([[5, 6, 7]], config, sizes, progress_bar=False).values()
    assert (
        result.generated_tokens == generate(plain, {"input_ids": torch.tensor([[5, 6, 7]])}).sequences[0, 3:].tolist()
    )


def test_a_model_that_our_cache_cannot_serve_still_generates(device, recwarn):
    torch.manual_seed(0)
    model = MambaForCausalLM(MambaConfig(vocab_size=96, hidden_size=64, num_hidden_layers=1)).eval()
    ours, plain = decoders.pair(model=model, device=device, kv_cache="int8")
    assert_same(generate(ours, tokens=3), generate(plain, tokens=3), tolerance=0.03)
    result = hf_w8a8.summary(ours)
    assert result.graphs.startswith("none (") and result.kv_cache.startswith("float (its cache holds no keys")
    assert any("has no effect" in str(warning.message) for warning in recwarn)
