"""Fused models against transformers' own layers."""

import re

import pytest
import torch
import transformers

import hf_w8a8
from hf_w8a8 import models
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.ops.dispatch import backend_for
from tests.support import decoders, interpreter, oracle
from tests.support.backends import each_dtype
from tests.support.interpreter import INTERPRETED
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("without_gradients")


@pytest.fixture
def fused_only(monkeypatch):
    """Fails the test if a fused layer falls back."""
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)


@each_dtype
@pytest.mark.parametrize("family", decoders.FUSED)
def test_on_the_cpu_fusing_changes_no_bit(family, dtype, fused_only):
    ours, plain = decoders.pair(family, dtype=dtype)
    inputs = {k: v.to(dtype) if v.is_floating_point() else v for k, v in decoders.prompt(ours).items()}
    assert re.match(
        {"llava": "4 of 4$", "qwen2_vl": "3 of 3"}.get(family, r"(\d) of \1$"), hf_w8a8.summary(ours).fusion
    )
    assert torch.equal(ours(**inputs).logits, plain(**inputs).logits)
    assert list(ours.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("family", decoders.FUSED)
def test_a_proof_chooses_no_backend(family):
    """It runs on the CPU, whose slower paths would be logged for a model on a GPU."""
    model = decoders.build(family)
    backend_for.cache_clear()
    hf_w8a8.quantize(model, hf_w8a8.W8A8Config(smooth=False))
    assert backend_for.cache_info().currsize == 0


def test_the_manuals_new_family_is_fused_to_the_same_bits(fused_only, monkeypatch):
    file, configs = re.findall(r"```py\n(.*?)```", (ROOT / "docs/new-family.md").read_text("utf-8"), re.DOTALL)[:2]
    exec(file + configs, names := {"t": transformers, "SMALL": decoders.SMALL})
    monkeypatch.setitem(models._FAMILIES, names["DECODERS"][0].layer_class, names["DECODERS"])
    monkeypatch.setitem(decoders.FUSED, "seed_oss", names["FUSED"]["seed_oss"])
    test_on_the_cpu_fusing_changes_no_bit("seed_oss", torch.float32, fused_only)


@pytest.mark.parametrize("family", decoders.FUSED)
def test_generating_on_the_kernels(family, kernel_device, fused_only, monkeypatch):
    # Between them, these give the GEMM, the norms and the activations all their forms.
    if INTERPRETED and family in ("llama", "qwen2", "qwen3_moe", "phi3", "gemma3", "starcoder2"):
        interpreter.install(monkeypatch, everything=True)
    ours, plain = decoders.pair(family, kernel_device)
    results = [decoders.generate(model, tokens=3) for model in (ours, plain)]
    if family.endswith("_vl"):  # a tower's roundings near a tie add to the decoder's, so the float model judges
        results.append(decoders.generate(decoders.build(family).to(kernel_device), tokens=3))
        fused, unfused, exact = (each.logits[0] for each in results)
        assert (fused - exact).norm() < 1.25 * (unfused - exact).norm()
    decoders.assert_same(*results[:2], 0.03 if family.endswith("_vl") else 0.015)
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "starcoder2", "granite", "olmo2", "cohere", "glm4"])
def test_fused_is_as_close_to_float_as_unfused(family, dtype, fused_only):
    exact = decoders.build(family).to(dtype).to("cuda", torch.float32)
    ids = torch.randint(3, 90, (8, 64), device="cuda")
    fused, unfused = (
        oracle.relative_error(model(ids).logits, exact(ids).logits)
        for model in decoders.pair(family, "cuda", dtype=dtype)
    )
    assert fused <= 1.1 * unfused


@pytest.mark.parametrize("family", decoders.INFERRED)
def test_on_the_cpu_an_inferred_layer_gives_the_same(family, fused_only):
    ours, plain = decoders.pair(family)
    assert hf_w8a8.summary(ours).fusion == "2 of 2"
    actual, expected = decoders.generate(ours), decoders.generate(plain)
    assert hf_w8a8.summary(ours).fusion == "2 of 2"
    if family in ("gpt_neox", "phi", "falcon"):  # they sum their parallel branches in another order
        decoders.assert_same(actual, expected)
    else:
        assert torch.equal(torch.cat(actual.logits), torch.cat(expected.logits))


@pytest.mark.parametrize("family", decoders.INFERRED)
def test_an_inferred_layer_on_the_kernels(family, kernel_device, fused_only, monkeypatch):
    if INTERPRETED and family in ("granite", "olmo2", "opt_post_norm"):
        interpreter.install(monkeypatch, everything=True)
    ours, plain = decoders.pair(family, kernel_device)
    decoders.assert_same(decoders.generate(ours, tokens=3), decoders.generate(plain, tokens=3))
    result = hf_w8a8.summary(ours)
    assert result.fusion == "2 of 2" and result.graphs == "1 captured"


def test_an_unknown_attention_is_called_inside_the_graph(kernel_device, fused_only):
    ours, plain = decoders.pair("persimmon", kernel_device)
    decoders.assert_same(decoders.generate(ours, tokens=3), decoders.generate(plain, tokens=3))
    result = hf_w8a8.summary(ours)
    assert result.fusion == "2 of 2 (2 x self_attn is called as it is)" and result.graphs == "1 captured"


ROPES = {
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 3.0},
    "yarn": {"factor": 2.0, "original_max_position_embeddings": 5},
    "longrope": {"original_max_position_embeddings": 10, "short_factor": [1.0] * 16, "long_factor": [3.0] * 16},
    "llama3": {"factor": 4.0, "original_max_position_embeddings": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.mark.parametrize("kind", ROPES)
def test_each_rope_type_across_and_beyond_its_maximum_length(kind, any_device, fused_only):
    rope = {"rope_type": kind, "rope_theta": 100.0} | ROPES[kind]
    ours, plain = decoders.pair(
        model=decoders.build(rope_parameters=rope, max_position_embeddings=10), device=any_device
    )
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain))
    assert len(graphs_of(ours).captured) == (INTERPRETED or any_device == "cuda")


@pytest.mark.parametrize("original_length", [6, 10], ids=["in the prompt", "while decoding"])
def test_phi3_keeps_our_cache_when_its_rope_changes(any_device, original_length):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 12, "long_factor": [3.0] * 12}
    model = decoders.build("phi3", rope_parameters=rope, original_max_position_embeddings=original_length)
    ours, plain = decoders.pair(model=model, device=any_device)
    inputs = decoders.prompt(ours, padded=False)
    cache = GrowingCache(ours.config)
    result = decoders.generate(ours, inputs, cache=cache)
    assert result[decoders.CACHE] is cache
    decoders.assert_same(result, decoders.generate(plain, inputs))
