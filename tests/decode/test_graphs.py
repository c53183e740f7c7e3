"""When graphs serve, and that they never carry one call's state into another. The interpreter stands in for a GPU."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.fusion import attention
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.capture import DryRun
from hf_w8a8.ops.dispatch import kernels_for
from tests.support import decoders, models
from tests.support.decoders import assert_same, generate
from tests.support.oracle import relative_error


def prompt(model, length, batch=1):
    return {"input_ids": models.ids(batch, length).to(model.device)}


def small_pair(device, family="llama", **options):
    return decoders.pair(model=decoders.build(family, num_hidden_layers=1), device=device, **options)


def assert_identical(actual, expected):
    assert torch.equal(torch.cat(actual.logits), torch.cat(expected.logits))


@pytest.mark.parametrize("kv_cache", [None, "int8"])
def test_one_graph_serves_every_length_and_a_growing_cache_bit_for_bit(kernel_device, kv_cache):
    ours, _ = small_pair(kernel_device, kv_cache=kv_cache)
    for length in (126, 1):
        inputs = prompt(ours, length)
        assert_identical(generate(ours, inputs), generate(ours, inputs, disable_compile=True))
    assert graphs_of(ours).count("decode") == 1


def test_a_cache_that_is_no_longer_short_gets_its_other_kernel_at_the_same_step(kernel_device, monkeypatch):
    dtype = torch.bfloat16 if kernel_device == "cuda" else torch.float32
    ours, plain = decoders.pair(
        model=decoders.build("llama", num_hidden_layers=1, head_dim=64), device=kernel_device, dtype=dtype
    )
    kernels, inputs, asked = kernels_for(ours.device), prompt(ours, 9), []
    attend = kernels.attend
    monkeypatch.setattr(kernels, "short_cache", lambda *shape: 12)
    monkeypatch.setattr(kernels, "attend", lambda *given: asked.append(given[-1].is_short) or attend(*given))
    expected = generate(ours, inputs, tokens=7, disable_compile=True)
    assert asked[:6] == [True] * 3 + [False] * 3
    assert_identical(generate(ours, inputs, tokens=7), expected)
    assert [key.form[-2] for key in graphs_of(ours).captured if key.kind == "decode"] == [True, False]
    assert relative_error(torch.cat(expected.logits), plain(expected.sequences).logits[0, 8:-1]) < 0.03


def test_an_unfused_model_reads_a_sliding_int8_cache_from_its_graph(kernel_device):
    ours, plain = small_pair(kernel_device, "mistral", kv_cache="int8", fuse=False)
    assert_same(generate(ours, tokens=3), generate(plain, tokens=3, cache=hf_w8a8.Int8Cache()))
    assert hf_w8a8.summary(ours).graphs == "1 captured"


def test_a_cache_with_its_own_update_sees_every_token(kernel_device):
    class Watched(hf_w8a8.Int8Cache):
        def update(self, keys, *args, **kwargs):
            counts.append(keys.shape[2])
            return super().update(keys, *args, **kwargs)

    ours, _ = small_pair(kernel_device)
    counts = []
    generate(ours, prompt(ours, 2), 2, Watched())
    assert counts == [2, 1] and "the cache is a Watched" in hf_w8a8.summary(ours).graphs


def test_the_pool_is_bounded(kernel_device, monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.MAX_GRAPHS", 1)
    ours, _ = small_pair(kernel_device)
    for batch in (1, 2):
        generate(ours, prompt(ours, 2, batch), tokens=2)
    assert [key.form[0][0][0][0].batch for key in graphs_of(ours).captured] == [2]


def test_a_changed_model_gets_a_new_graph_and_a_hooked_one_none(kernel_device):
    ours, _ = small_pair(kernel_device)
    layer, inputs, calls = ours.model.layers[0], prompt(ours, 3), []
    generate(ours, inputs, 2)
    layer.input_layernorm.weight.data = -layer.input_layernorm.weight.data
    assert_identical(generate(ours, inputs, 2), generate(ours, inputs, 2, disable_compile=True))
    layer.self_attn.scaling *= 2
    assert_identical(generate(ours, inputs, 2), generate(ours, inputs, 2, disable_compile=True))

    with layer.register_forward_hook(lambda *arguments: calls.append(1)):
        generate(ours, inputs, 3)
        assert len(calls) == 3
        assert hf_w8a8.summary(ours).graphs == "none (model.layers.0 has a hook)"


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_call_after_a_failed_one(kernel_device, monkeypatch, error):
    ours, _ = small_pair(kernel_device, kv_cache="int8")
    inputs, attend, calls = prompt(ours, 3), attention.attend, []

    def failing(*arguments):
        calls.append(1)
        if len(calls) == 2:  # the dry run, the capture
            raise error("on purpose")
        return attend(*arguments)

    monkeypatch.setattr(attention, "attend", failing)
    with pytest.raises(error, match="on purpose"):
        generate(ours, prompt(ours, 5))
    assert_identical(generate(ours, inputs, 2), generate(ours, inputs, 2, disable_compile=True))
    assert graphs_of(ours).count("decode") == 1


def uncapturable_pair(device, monkeypatch):
    """It reads its position on the host."""

    def without_breaks(self, dry_run, step):
        with dry_run:
            step()

    monkeypatch.setattr("hf_w8a8.graphs.breaks.Breaks.run_dry", without_breaks)
    return decoders.pair("xglm", device)


def test_a_step_that_cannot_be_replayed_runs_without_a_graph(kernel_device, monkeypatch):
    ours, plain = uncapturable_pair(kernel_device, monkeypatch)
    assert_same(generate(ours, prompt(ours, 3), 3), generate(plain, prompt(ours, 3), 3))
    assert hf_w8a8.summary(ours).graphs.startswith("none in the last call (the step reads values")


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (lambda x, other: x * x.sum().item(), "reads values on the host"),
        (lambda x, other: x[x > 0], "reads values on the host"),
        (lambda x, other: x + torch.rand_like(x), "draws random numbers"),
        (lambda x, other: x + other, "no parameter, buffer or input"),
    ],
)
def test_what_a_dry_run_stops_at(step, cause):
    x, other = torch.randn(3), torch.randn(3)
    with DryRun([x], x.device):
        assert (x * 2)[torch.arange(2)].shape == (2,)
        with pytest.raises(Uncapturable, match=cause):
            step(x, other)


def test_a_copy_takes_no_graph_along_and_deleting_needs_no_collector(kernel_device):
    ours, _ = small_pair(kernel_device)
    result = generate(ours, prompt(ours, 2), 2)
    assert not graphs_of(copy.deepcopy(ours)).captured
    (step,) = map(weakref.ref, graphs_of(ours).captured.values())
    gc.collect()  # Triton's compiler leaves cycles that hold the frames which called it
    generate(ours, prompt(ours, 2), 2)
    model = weakref.ref(ours)
    gc.disable()
    try:
        del ours
        assert model() is None and step() is None and result[CACHE].get_seq_length() == 3
    finally:
        gc.enable()


@pytest.mark.gpu
def test_deleting_the_model_frees_its_gpu_memory():
    def allocated_after_a_life():
        model, _ = decoders.pair(device="cuda", kv_cache="int8")
        generate(model)
        del model, _
        gc.collect()
        return torch.cuda.memory_allocated()

    assert allocated_after_a_life() == allocated_after_a_life()  # the first also allocates cuBLAS's workspaces


@pytest.mark.gpu
def test_graphs_that_replace_each_other_give_their_memory_back(monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.MAX_GRAPHS", 1)
    (ours, _), reserved = small_pair("cuda"), []
    for batch in (1, 2) * 6:
        generate(ours, prompt(ours, 3, batch), 2)
        reserved.append(torch.cuda.memory_reserved())
    assert max(reserved[8:]) <= max(reserved[:8])


@pytest.mark.gpu
@pytest.mark.parametrize("own_streams", [False, True])
def test_threads_share_a_model_while_it_captures(own_streams):
    ours, _ = decoders.pair(device="cuda", kv_cache="int8")
    prompts = [prompt(ours, 5 + index, 1 + index % 3) for index in range(12)]
    options = {"max_new_tokens": 30, "do_sample": True, "top_k": 1}  # uses the random state, to one result
    expected = [ours.generate(**inputs, **options, disable_compile=True).tolist() for inputs in prompts]

    def run(inputs):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            return ours.generate(**inputs, **options).tolist()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, prompts)) == expected
    assert graphs_of(ours).count("decode") == 3


@torch.library.custom_op("tests::waits_for_the_gpu", mutates_args=())
def waits_for_the_gpu(x: torch.Tensor) -> torch.Tensor:
    return x * x.isfinite().all().item()


@pytest.mark.gpu
def test_a_capture_that_fails_in_the_driver_leaves_the_process_usable(monkeypatch):
    (ours, plain), attend = decoders.pair(device="cuda"), attention.attend
    monkeypatch.setattr(attention, "attend", lambda *arguments: waits_for_the_gpu(attend(*arguments)))
    assert_same(generate(ours), generate(plain))
    assert "cannot be captured" in hf_w8a8.summary(ours).graphs
    large = torch.empty(2**28, device="cuda")
    reserved = torch.cuda.memory_reserved()
    del large
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**30
    monkeypatch.undo()
    generate(ours, do_sample=True)
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("fuse", [True, False])
def test_a_mixture_of_experts_never_waits_for_the_host(family, fuse):
    ours, plain = decoders.pair(family, "cuda", fuse=fuse)
    assert_same(generate(ours), generate(plain))
    assert hf_w8a8.summary(ours).graphs == "1 captured"
    tokens = torch.randn(1, 300, 64, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.no_grad():
            ours.model.layers[1].mlp(tokens)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_graph_outlives_other_graphs_and_the_compilers_clean_up():
    """Both free cuBLAS's shared workspace, which a head of this size uses."""
    with torch.device("cuda"):
        model = decoders.build(hidden_size=4096, num_attention_heads=32, num_key_value_heads=8, vocab_size=128256)
    ours = hf_w8a8.quantize(model.bfloat16())
    expected = generate(ours, prompt(ours, 5))
    generate(decoders.pair(device="cuda")[0])
    compiled = torch.compile(lambda x: x @ x, mode="reduce-overhead")
    for _ in range(3):
        compiled(torch.ones(8, 8, device="cuda"))
    gc.collect()
    torch.cuda.empty_cache()
    assert_identical(generate(ours, prompt(ours, 5)), expected)


@pytest.mark.gpu
def test_a_long_sliding_generation_matches_the_ungraphed_one():
    ours, _ = decoders.pair("gemma3", "cuda", dtype=torch.bfloat16, kv_cache="int8")
    assert_identical(generate(ours, tokens=300), generate(ours, tokens=300, disable_compile=True))


@pytest.mark.gpu
def test_offloaded_layers_run_without_a_graph(load):
    places = {"model.layers.1": "cpu"} | dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm"], 0)
    model = load(device_map=places | {"model.rotary_emb": 0, "lm_head": 0})
    assert_same(generate(model), generate(load(device_map="cuda")))
    result = hf_w8a8.summary(model)
    assert result.graphs == "none (layers are offloaded)" and result.fusion.startswith("1 of 2")


@pytest.mark.gpu
def test_a_static_cache_still_goes_to_the_compiler():
    from transformers import CompileConfig

    ours, plain = decoders.pair(device="cuda")
    options = {"cache_implementation": "static", "compile_config": CompileConfig(backend="eager", mode=None)}
    assert_same(generate(ours, **options), generate(plain))
    assert hasattr(ours, "_compiled_call")


@pytest.mark.parametrize("hook", ["_sample", "get_compiled_call"])
def test_graphs_outlast_a_method_that_transformers_no_longer_calls(kernel_device, hook, monkeypatch):
    ours, plain = small_pair(kernel_device)
    monkeypatch.setattr(type(ours), hook, type(plain)._sample if hook == "_sample" else lambda self, _: self.__call__)
    inputs, options = prompt(ours, 2), {"tokens": 2, "output_hidden_states": True}
    generate(ours, inputs, 1, output_hidden_states=True)  # this installs transformers' hooks
    assert_same(generate(ours, inputs, **options), generate(plain, inputs, **options))
    assert hf_w8a8.summary(ours).graphs == "1 captured"
