"""Whisper, T5 and BART through `generate`, against transformers' own layers, cache and loop."""

import pytest
import torch
import transformers as t

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.generation import loop
from hf_w8a8.graphs.cache import graphs_of
from tests.support import decoders, models, oracle
from tests.support.interpreter import INTERPRETED

pytestmark = pytest.mark.usefixtures("without_gradients")
IDS = {"vocab_size": 96, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 3}
BART = IDS | {"d_model": 64, "encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 64, "decoder_ffn_dim": 100}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "init_std": 0.12}
T5 = IDS | {"d_model": 64, "d_kv": 32, "d_ff": 100, "num_layers": 2, "num_heads": 2}
CONFIGS = {
    "whisper": lambda: t.WhisperConfig(
        **BART | {"encoder_attention_heads": 2}, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None
    ),
    "t5": lambda: t.T5Config(**T5, feed_forward_proj="gated-gelu"),
    "bart": lambda: t.BartConfig(**BART, forced_eos_token_id=None),
    "mt5": lambda: t.MT5Config(**T5),
    "mbart": lambda: t.MBartConfig(**BART, forced_eos_token_id=None),
    "marian": lambda: t.MarianConfig(**BART, forced_eos_token_id=None),
    "pegasus": lambda: t.PegasusConfig(**BART, forced_eos_token_id=None),
    "m2m_100": lambda: t.M2M100Config(**BART),
}
UNLIKE = ["whisper", "t5", "bart"]


def pair(family, device):
    torch.manual_seed(0)
    auto = t.AutoModelForSpeechSeq2Seq if family == "whisper" else t.AutoModelForSeq2SeqLM
    model = auto.from_config(CONFIGS[family]()).eval()
    for name, parameter in model.named_parameters():
        if "relative_attention_bias" in name:  # so that a wrong distance shows
            parameter.normal_(std=2)
    return decoders.pair(model=model, device=device)


def source(model, length=9, seed=0):
    torch.manual_seed(seed)
    if model.config.model_type == "whisper":
        return {
            "input_features": torch.randn(2, 8, 20).to(model.device),
            "attention_mask": torch.ones(2, 20).to(model.device),
        }
    mask = (torch.arange(length) < torch.tensor([[length], [3]])).long()
    return {"input_ids": torch.randint(4, 96, (2, length)).to(model.device), "attention_mask": mask.to(model.device)}


def led(model, inputs, beams=1):
    """The logits along tokens that no tie can change. Beams change places at each step."""

    def lead(ids, scores):
        wanted = torch.tensor([[0.0, -9], [1, -9]] if ids.shape[1] > 1 else [[0, -0.5]] * 2).to(scores)
        return torch.nn.functional.pad(
            wanted.repeat(len(ids) // 2, 1), (7 + ids.shape[1], 87 - ids.shape[1]), value=-1e4
        )

    options = {"num_beams": beams, "max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = model.generate(**inputs, logits_processor=t.LogitsProcessorList([lead]), **options)
    return result.sequences, torch.stack(result.logits)


def assert_same(actual, expected):
    assert torch.equal(actual[0], expected[0])
    assert max(map(oracle.relative_error, actual[1], expected[1])) < 0.03


@pytest.mark.parametrize("family", CONFIGS)
def test_steps_come_from_one_graph_whatever_the_encoder_has_read(family, kernel_device):
    ours, plain = pair(family, kernel_device)
    for length, seed in [(9, 0), (70, 1)][: 1 if INTERPRETED and family not in UNLIKE else 2]:
        assert_same(led(ours, source(ours, length, seed)), led(plain, source(plain, length, seed)))
        assert hf_w8a8.summary(ours).graphs.startswith("1 captured")


@pytest.mark.parametrize("family", UNLIKE)
def test_beams_take_both_caches_along(family, kernel_device):
    ours, plain = pair(family, kernel_device)
    assert_same(led(ours, source(ours), 2), led(plain, source(plain), 2))
    assert graphs_of(ours).count("decode") == 1


@pytest.mark.parametrize("family", UNLIKE)
def test_our_loop_and_a_graph_for_the_first_pass_give_the_same_logits(family, kernel_device, monkeypatch):
    """Later calls must leave the first one's cache alone."""
    (ours, plain), loops, decode = pair(family, kernel_device), [], loop.decode
    monkeypatch.setattr(loop, "decode", lambda *args, **kwargs: loops.append(1) or decode(*args, **kwargs))
    monkeypatch.setattr("hf_w8a8.generation.first_pass.log_once", pytest.fail)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    options["sequence_bias"] = [[[5], 50.0], [[5, 6], 100.0], [[6, 7], 200.0]]
    calls = [source(ours, length, seed) for seed, length in enumerate([9, 12, 5])]
    results = [ours.generate(**inputs, **options) for inputs in calls]
    assert len(loops) == 3 and hf_w8a8.summary(ours).prompt_graphs == hf_w8a8.summary(ours).graphs == "1 captured"
    for actual, inputs in zip(results, calls, strict=True):
        expected = plain.generate(**inputs, **options)
        assert type(actual) is type(expected) and actual.keys() == expected.keys()
        assert_same(*((each.sequences, torch.stack(each.logits)) for each in (actual, expected)))
        for name in ("self_attention_cache", "cross_attention_cache"):
            keys = [getattr(each[CACHE], name).layers[-1].keys[0] for each in (actual, expected)]
            assert keys[0].shape == keys[1].shape and oracle.relative_error(*keys) < 0.03


@pytest.mark.parametrize("family", UNLIKE)
def test_our_loop_takes_prompts_that_are_padded_on_the_left(family, kernel_device):
    prompt = torch.tensor([[3, 8, 9], [1, 3, 9]], device=kernel_device)
    options = {"decoder_input_ids": prompt, "decoder_attention_mask": (prompt != 1).long(), "max_new_tokens": 4}
    options |= {"return_dict_in_generate": True, "output_logits": True, "sequence_bias": [[[5], 50.0]]}
    # Whisper's own `generate` makes such prompts, and passes them to this one.
    results = [t.GenerationMixin.generate(each, **source(each), **options) for each in pair(family, kernel_device)]
    assert_same(*((each.sequences, torch.stack(each.logits)) for each in results))


def test_whisper_detects_the_language_and_times_long_audio(kernel_device):
    """The second window's prompts hold the first's text, and so are padded on the left."""

    def lead(ids, scores):
        seen.append(scores)
        steps = (ids.flip(1) == 81).int().argmax(1)  # since the task's token
        script = torch.tensor([[84, 10, 11, 90, 90, 2, 2], [84, 12, 94, 94, 2, 2, 2]]).to(ids)[-len(ids) :]
        return torch.full_like(scores, -1e4).scatter(1, script.gather(1, steps[:, None]), 0)

    results, both = [], pair("whisper", kernel_device)
    for model in both:
        tokens = {"lang_to_id": {"<|en|>": 79, "<|de|>": 80}, "task_to_id": {"transcribe": 81}, "is_multilingual": True}
        vars(model.generation_config).update(tokens, no_timestamps_token_id=83, prev_sot_token_id=82, max_length=40)
        audio = torch.randn(2, 8, 30, generator=torch.Generator().manual_seed(0)).to(kernel_device)
        options, seen = {"return_timestamps": True, "condition_on_prev_tokens": True, "task": "transcribe"}, []
        sequences = model.generate(
            audio,
            attention_mask=torch.ones_like(audio[:, 0]),
            logits_processor=t.LogitsProcessorList([lead]),
            **options,
        )
        results.append((sequences, [each.nan_to_num(neginf=0) for each in seen]))
    assert_same(*results)
    assert len(results[0][1]) > 7 and graphs_of(both[0]).count("decode")


def test_a_users_loop_gets_the_graph_and_all_outputs(kernel_device):
    results, tokens = [], models.ids(2, 7).to(kernel_device)
    for model in (both := pair("bart", kernel_device)):
        inputs, cache, logits = source(model), None, []
        encoded = model.get_encoder()(**inputs)
        for part in tokens.split([2, 1, 1, 2, 1], 1):
            given = {"encoder_outputs": encoded, "attention_mask": inputs["attention_mask"], CACHE: cache}
            outputs = model(decoder_input_ids=part, **given)
            assert cache is None or outputs[CACHE] is cache
            cache, logits = outputs[CACHE], [*logits, outputs.logits]
        assert outputs.encoder_last_hidden_state is encoded.last_hidden_state and cache.get_seq_length() == 7
        results.append((list(outputs), torch.cat(logits, 1)))
    assert results[0][0] == results[1][0] and oracle.relative_error(results[0][1], results[1][1]) < 0.03
    assert graphs_of(both[0]).count("decode") == 1


def test_cross_attentions_are_still_returned(kernel_device):
    ours, _ = pair("bart", kernel_device)
    ours.set_attn_implementation("eager")
    result = ours.generate(**source(ours), max_new_tokens=3, output_attentions=True, return_dict_in_generate=True)
    assert [step[0].shape for step in result.cross_attentions] == [(2, 2, 1, 9)] * 3
    assert "output_attentions is set" in hf_w8a8.summary(ours).graphs
