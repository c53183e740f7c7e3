"""The plugin in a real vLLM, against the float model and the saved one in transformers."""

import functools
import importlib.util
import json
import os

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

from hf_w8a8 import W8A8Config, calibrate, quantize
from tests.integrations import vllm_scores
from tests.support.processes import python

pytestmark = [pytest.mark.vllm, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]
IDS = torch.tensor([vllm_scores.IDS])
# No width is a multiple of 64, so every layer is padded, and two processes cut a block.
SIZES = {"vocab_size": 96, "hidden_size": 160, "intermediate_size": 200, "num_hidden_layers": 2, "head_dim": 32}
SIZES |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.05}
QWEN = functools.partial(t.Qwen2Config, **SIZES | {"hidden_size": 192})
MIXTURE = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 200}
CASES = {
    "biases": (QWEN, {}),
    "padding": (lambda: t.Qwen3Config(**SIZES), {}),
    "tied_head": (lambda: t.Qwen3Config(**SIZES, tie_word_embeddings=True), {"quantize_lm_head": True}),
    "static": (QWEN, {"activations": "static"}),
    "float_layers": (QWEN, {"modules_to_not_convert": ["o_proj", "layers.1"]}),
    "conv1d": (lambda: t.GPT2Config(vocab_size=96, n_embd=128, n_layer=2, n_head=4, n_positions=64), {}),
    "experts": (lambda: t.Qwen3MoeConfig(**SIZES | MIXTURE), {}),
    "shared_expert": (lambda: t.Qwen2MoeConfig(**QWEN().to_diff_dict() | MIXTURE | {"model_type": "qwen2_moe"}), {}),
    "mixtral": (lambda: t.MixtralConfig(**SIZES, num_local_experts=4), {"quantize_lm_head": True}),
    "gpt_oss": (lambda: t.GptOssConfig(**SIZES | {"head_dim": 64}, num_local_experts=4, num_experts_per_tok=2), {}),
    "llama4": (lambda: t.Llama4TextConfig(**SIZES, num_local_experts=4, intermediate_size_mlp=200), {}),
}
ON_THIS_MACHINE = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP"), "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def scores_of(model):
    return model(IDS).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0]


@torch.no_grad()
def saved(name, folder):
    """The scores of the float model and of the saved one. The norms have outliers, so that divisors matter."""
    torch.manual_seed(0)
    config, options = CASES[name]
    model = t.AutoModelForCausalLM.from_config(config()).eval()
    for key, parameter in model.named_parameters():
        if key.endswith("bias"):
            parameter.normal_(0, 0.1)
        elif "layernorm" in key or (".ln_" in key and "ln_f" not in key):
            parameter[::40] *= 8
    expected = scores_of(model)
    if "activations" in options:
        options = options | {"calibration": calibrate(model, [{"input_ids": IDS}])}
    quantize(model, W8A8Config(**options)).save_pretrained(folder)
    return expected, scores_of(model)


def in_vllm(*folders, options=None, **environment):
    printed = python(vllm_scores.__file__, json.dumps(options or {}), *folders, **ON_THIS_MACHINE | environment)
    results = json.loads(printed.rpartition("\nRESULTS")[2].splitlines()[0])
    return [results[os.fspath(folder)] for folder in folders]


def distance(actual, expected):
    return (torch.as_tensor(actual) - expected).abs().median()


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("vllm")
    expected = [saved(name, root / name) for name in CASES]
    return dict(zip(CASES, zip(in_vllm(*(root / name for name in CASES)), expected, strict=True), strict=True))


@pytest.mark.parametrize("name", CASES)
def test_a_saved_model_gives_its_scores(name, served):
    result, (of_float, of_ours) = served[name]
    assert "error" not in result, result["error"]
    assert distance(result["scores"], of_ours) < distance(of_ours, of_float)
    assert distance(result["scores"], of_float) < 1.5 * distance(of_ours, of_float) < 0.2
    assert result["imported"] and not result["stand_ins"]


@pytest.mark.parametrize("name", ["biases", "mixtral", "gpt_oss"])
def test_two_processes_are_as_close_to_float_as_one(name, tmp_path):
    of_float, of_ours = saved(name, tmp_path)
    (result,) = in_vllm(tmp_path, options={"tensor_parallel_size": 2}, VLLM_ENABLE_V1_MULTIPROCESSING="1")
    assert distance(result["scores"], of_float) < 1.5 * distance(of_ours, of_float)


def test_a_compiled_model_is_as_close_to_float(tmp_path):
    of_float, of_ours = saved("shared_expert", tmp_path / "model")
    (result,) = in_vllm(tmp_path / "model", options={"enforce_eager": False}, VLLM_CACHE_ROOT=str(tmp_path))
    assert distance(result["scores"], of_float) < 1.5 * distance(of_ours, of_float)


def test_other_models_are_left_alone_and_what_cannot_run_is_refused(tmp_path):
    plain, halved, damaged = (tmp_path / name for name in ("plain", "halved", "damaged"))
    (model := t.Qwen2ForCausalLM(QWEN())).save_pretrained(plain)
    quantize(model, W8A8Config(["k_proj"])).save_pretrained(halved)
    saved("biases", damaged)
    tensors = load_file(damaged / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.input_divisor"]
    save_file(tensors, damaged / "model.safetensors")
    of_plain, of_halved, of_damaged = in_vllm(plain, halved, damaged)
    assert of_plain["scores"] and not of_plain["imported"]
    assert "only some of its parts are INT8" in of_halved["error"]
    assert "input_divisor of model.layers.1.self_attn.qkv_proj" in of_damaged["error"]


def test_without_the_plugin_a_saved_model_fails(tmp_path):
    saved("biases", tmp_path)
    (result,) = in_vllm(tmp_path, VLLM_PLUGINS="")
    assert "hf_w8a8" in result["error"] and not result["imported"]
