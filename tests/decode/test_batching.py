"""Continuous batching, against one plain forward pass over each finished request."""

import pytest
import torch
from transformers import AttentionInterface, ContinuousBatchingConfig, GenerationConfig

import hf_w8a8
from hf_w8a8.fallback import log_once
from hf_w8a8.generation import batch_attention
from hf_w8a8.ops import dispatch
from tests.support import decoders, models
from tests.support.interpreter import INTERPRETED

pytestmark = pytest.mark.usefixtures("without_gradients")

# The longest needs two steps, and the last starts as the first does, for a whole page.
PROMPTS = [models.ids(41).tolist()[start:end] for start, end in ((0, 11), (20, 21), (3, 40), (0, 18))]


def settings(**more):
    page = {"page_size" if hasattr(ContinuousBatchingConfig, "page_size") else "block_size": 8}
    return ContinuousBatchingConfig(**page, num_blocks=64, max_batch_tokens=32, return_logprobs=True, **more)


def run(model, tokens=4, options=None, **more):
    sampling = GenerationConfig(max_new_tokens=tokens, do_sample=False, eos_token_id=-1, pad_token_id=0)
    results = list(model.generate_batch(PROMPTS, sampling, options or settings(), **more).values())
    assert [(result.error, len(result.generated_tokens)) for result in results] == [(None, tokens)] * len(PROMPTS)
    return results


def assert_follows(results, model, tolerance=0.06):
    """A value next to a tie may get the other code on another path, which moves logits by about a percent."""
    for prompt, result in zip(PROMPTS, results, strict=True):
        ids = torch.tensor([prompt + result.generated_tokens], device=model.device)
        scores = model(ids[:, :-1]).logits[0, len(prompt) - 1 :].float().log_softmax(-1)
        chosen = scores.gather(1, ids[0, len(prompt) :, None])[:, 0].cpu()
        torch.testing.assert_close(torch.tensor(result.logprobs), chosen, rtol=0, atol=tolerance)
        assert (scores.amax(1).cpu() - chosen).max() < 2 * tolerance


@pytest.fixture
def calls(monkeypatch):
    """Whether each call of our attention function by the engine had a page table."""
    seen, attend = [], batch_attention.attend_in_batch

    def watched(*args, **options):
        if "block_table" in options:
            seen.append(options["block_table"] is not None)
        return attend(*args, **options)

    monkeypatch.setattr(batch_attention, "attend_in_batch", watched)
    log_once.cache_clear()
    return seen


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen2", "qwen3", "gemma3", "qwen3_moe", "granite", "cohere", "olmo3", "persimmon"]
)
def test_requests_get_the_tokens_of_a_plain_pass(any_device, family, calls, caplog):
    ours, plain = decoders.pair(family, any_device)
    assert_follows(run(ours), plain)
    assert "unfused" not in caplog.text
    assert ours.config._attn_implementation == "sdpa"
    if family != "persimmon" and dispatch.backend_for(ours.device).kernels:
        assert set(calls) == ({False} if getattr(ours.config, "sliding_window", None) else {False, True})
    else:
        assert not calls


def test_layers_that_are_not_fused_reach_the_kernels_too(kernel_device, calls):
    ours, plain = decoders.pair(device=kernel_device, modules_to_not_convert=["down_proj"])
    assert hf_w8a8.summary(ours).batching is None
    assert_follows(run(ours), plain)
    assert str(hf_w8a8.summary(ours)).endswith("Continuous batching: our attention kernels")
    assert set(calls) == {False, True}


def test_a_request_may_outgrow_its_page_table(kernel_device, calls):
    ours, plain = decoders.pair(device=kernel_device)
    assert_follows(run(ours, options=settings(max_blocks_per_request=5), tokens=6), plain)
    assert set(calls) == {False, True}


def test_another_attention_is_kept_and_logged(kernel_device, calls, caplog):
    ours, plain = decoders.pair(model=decoders.build(attn_implementation="eager"), device=kernel_device)
    assert_follows(run(ours), plain)
    assert not calls and "the model's is eager" in caplog.text
    assert hf_w8a8.summary(ours).batching.startswith("the attention of transformers (the model's is eager")


def test_a_kept_manager_lasts_until_the_model_changes(kernel_device):
    ours, plain = decoders.pair(device=kernel_device)
    run(ours, persistent_manager=True)
    kept = ours._cached_continuous_batching_manager
    assert_follows(run(ours, persistent_manager=True), plain)
    assert ours._cached_continuous_batching_manager is kept
    for model in (ours, plain):
        model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: -output)
    assert_follows(run(ours), plain)
    assert hf_w8a8.summary(ours).batching.endswith("without CUDA graphs (model.layers.0.mlp has a hook)")


def test_a_patch_ends_a_kept_manager(kernel_device, monkeypatch):
    ours, plain = decoders.pair(device=kernel_device)
    run(ours, persistent_manager=True)
    monkeypatch.setattr(type(ours.model.layers[0].mlp), "forward", lambda self, x: x)
    assert_follows(run(ours), plain)
    assert hf_w8a8.summary(ours).batching.endswith("without CUDA graphs (LlamaMLP.forward was patched)")


def test_a_direct_call_beside_a_manager_is_right_or_refused(kernel_device):
    ours, plain = decoders.pair(device=kernel_device)
    inputs = decoders.prompt(ours)
    with ours.continuous_batching_context_manager(continuous_batching_config=settings(), warmup=False) as manager:
        # The engine starts with a forward pass in its own thread, and the interpreter runs one kernel at a time.
        manager.add_request(PROMPTS[1], max_new_tokens=1)
        assert manager.get_result(timeout=120).error is None
        if batch_attention.SERVES_DIRECT_CALLS:
            torch.testing.assert_close(ours(**inputs).logits[:, -1], plain(**inputs).logits[:, -1], rtol=0, atol=0.06)
        else:
            with pytest.raises(RuntimeError, match="Stop its manager"):
                ours(**inputs)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain))


@pytest.mark.gpu
def test_decoding_steps_are_replayed(calls):
    ours, plain = decoders.pair(device="cuda", dtype=torch.float16)
    counts = []
    for tokens in (4, 24):
        assert_follows(run(ours, tokens), plain, tolerance=0.1)
        counts.append(calls.count(True))
        calls.clear()
    assert counts[0] == counts[1] > 0


@pytest.mark.gpu
def test_a_warm_up_over_a_large_cache_does_no_harm():
    ours, plain = decoders.pair(device="cuda", dtype=torch.float16)
    sampling = GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
    options = ContinuousBatchingConfig(num_blocks=512, max_batch_tokens=4096, return_logprobs=True)
    manager = ours.init_continuous_batching(sampling, options)
    manager.warmup()
    manager.start()
    names = [manager.add_request(prompt) for prompt in PROMPTS]
    results = {result.request_id: result for result in (manager.get_result(timeout=120) for _ in names)}
    manager.stop()
    assert_follows([results[name] for name in names], plain, tolerance=0.1)


@pytest.mark.gpu
def test_a_rotary_embedding_that_decides_on_the_host_gets_no_graph(calls, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    ours, plain = decoders.pair(model=decoders.build(rope_parameters=rope), device="cuda")
    assert_follows(run(ours), plain)
    assert True in calls and "chooses its frequencies on the host" in caplog.text


def test_a_dequantized_model_is_left_to_transformers(calls):
    model = hf_w8a8.quantize(decoders.build()).dequantize()
    assert_follows(run(model), model, tolerance=1e-4)
    assert not calls


def test_a_name_that_does_not_reach_our_function_is_found_out(kernel_device, monkeypatch):
    """transformers then takes eager attention, which knows nothing of pages."""
    monkeypatch.setattr(AttentionInterface, "register", lambda name, function: None)
    monkeypatch.setattr(batch_attention, "NAME", "w8a8_unknown_flash")
    monkeypatch.setattr(AttentionInterface, "get_interface", lambda self, name, default: self.get(name, default))
    ours, plain = decoders.pair(device=kernel_device)
    assert_follows(run(ours), plain)
    assert "not all layers call" in hf_w8a8.summary(ours).batching


@pytest.mark.parametrize("family", ["gemma4_moe", "deepseek_v3"] if INTERPRETED else decoders.RECENT)
def test_recent_families_are_right_wherever_transformers_is(any_device, family):
    """Its engine does not take every family. Where it follows the plain pass without us, it must with us."""
    ours, plain = decoders.pair(family, any_device)
    try:
        assert_follows(run(plain), plain)
    except Exception as error:
        pytest.skip(f"transformers' engine fails on its own layers: {error!r:.80}")
    assert_follows(run(ours), plain)
