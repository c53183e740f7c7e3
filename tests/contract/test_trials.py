"""On an untested release, each fast path runs only after it has matched transformers. Some are planted here."""

import pytest
import torch
from transformers import GenerationMixin

import hf_w8a8
from hf_w8a8.compat import releases
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import log_once
from hf_w8a8.generation import batch_attention, loop
from tests.decode.test_batching import assert_follows, run
from tests.support import decoders, models
from tests.support.decoders import assert_same, generate

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture(autouse=True)
def untested(monkeypatch):
    monkeypatch.setattr(releases.transformers, "__version__", "5.999.0")
    releases.is_tested.cache_clear(), log_once.cache_clear()
    yield
    monkeypatch.undo()
    releases.is_tested.cache_clear()


def one_layer(device, **options):
    return decoders.pair(model=decoders.build(num_hidden_layers=1), device=device, **options)


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("5.17.0", True), ("5.22.2", True), ("5.16.1", False), ("5.22.0.dev0", False), ("6.0.0", False)],
)
def test_which_releases_are_tested(version, is_tested, monkeypatch):
    monkeypatch.setattr(releases.transformers, "__version__", version)
    assert releases.is_tested() is is_tested


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", decoders.FUSED)
def test_unchanged_code_passes(family, dtype, device, caplog):
    ours, plain = decoders.pair(family, device, dtype=dtype, kv_cache="int8")
    result = generate(ours, sequence_bias=[[[5], 1e4]])
    assert_same(result, generate(plain, sequence_bias=[[[5], 1e4]]), tolerance=0.1)
    assert isinstance(result[CACHE], hf_w8a8.Int8Cache) and "untested" not in caplog.text


def test_graphs_pass_and_leave_only_the_callers(kernel_device):
    ours, plain = one_layer(kernel_device)
    assert_same(generate(ours, tokens=2), generate(plain, tokens=2))
    assert hf_w8a8.summary(ours).graphs == "1 captured"


def test_a_loop_that_no_longer_does_what_transformers_does_is_not_used(kernel_device, monkeypatch):
    monkeypatch.setattr(loop, "last_logits", lambda outputs: -outputs.logits[:, -1].float())
    ours, plain = one_layer(kernel_device)
    assert_same(generate(ours, tokens=2), generate(plain, tokens=2))
    result = hf_w8a8.summary(ours)
    assert result.fusion == "1 of 1" and "its trial run gave other logits" in result.graphs


def test_a_method_with_other_arguments_is_passed_over(monkeypatch, caplog):
    stock = GenerationMixin._prepare_cache_for_generation

    def generate_with_another_order(self, *args, **kwargs):
        self._prepare_cache_for_generation = lambda config, options, *rest, **more: type(
            self
        )._prepare_cache_for_generation(self, options, config, *rest, **more)
        try:
            return stock_generate(self, *args, **kwargs)
        finally:
            del self._prepare_cache_for_generation

    stock_generate = GenerationMixin.generate
    monkeypatch.setattr(GenerationMixin, "generate", generate_with_another_order)
    monkeypatch.setattr(
        GenerationMixin, "_prepare_cache_for_generation", lambda self, a, b, *c, **d: stock(self, b, a, *c, **d)
    )
    ours, plain = one_layer("cpu", kv_cache="int8")
    assert_same(generate(ours), generate(plain))
    assert hf_w8a8.summary(ours).kv_cache.startswith("float in the last call (on transformers 5.999.0")
    assert "is not INT8" in caplog.text


def test_a_trial_leaves_no_trace():
    ours, plain = decoders.pair("qwen2_vl")
    first = decoders.prompt(ours, padded=False)
    results = []
    for model in (ours, plain):
        cache = model(**first, use_cache=True)[CACHE]
        ids = torch.cat([first["input_ids"], models.ids(2, 2)], 1)
        results.append(generate(model, {"input_ids": ids}, cache=cache, do_sample=True))
    assert_same(*results)


def test_a_hook_sees_no_trial():
    (ours, _), calls = one_layer("cpu"), []
    ours.model.norm.register_forward_hook(lambda *_: calls.append(1))
    generate(ours, tokens=3)
    assert len(calls) == 3


def test_continuous_batching_passes(kernel_device):
    ours, plain = one_layer(kernel_device)
    assert_follows(run(ours), plain)
    assert hf_w8a8.summary(ours).batching == "our attention kernels"


def test_an_engine_that_describes_its_batch_in_another_way_keeps_its_attention(kernel_device, monkeypatch):
    attend = batch_attention.attend_in_batch

    def misread(module, query, *args, **options):
        return attend(module, query.flip(1) if "read_index" in options else query, *args, **options)

    monkeypatch.setattr(batch_attention, "attend_in_batch", misread)
    ours, plain = one_layer(kernel_device)
    assert_follows(run(ours), plain)
    assert "its trial run gave other logits" in hf_w8a8.summary(ours).batching
