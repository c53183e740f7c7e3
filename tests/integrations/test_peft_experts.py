"""Adapters on stacked INT8 experts do what they do on float ones."""

import pytest
import torch
import transformers
from safetensors.torch import save_file

import hf_w8a8
from tests.support import models
from tests.support.lora import (
    adapt,
    assert_follows,
    config,
    disturb,
    gradient_error,
    logits,
    peft,
    snapshot,
    twins,
)
from tests.support.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:Stacked expert", "ignore:Unsupported layer type")
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def mixtures(family, device="cpu", **options):
    """Each token takes all experts, each in its own order, so that rounding cannot change a router's choice."""
    if family == "gpt_oss":  # transposed stacks with biases, and a gate of its own
        sizes = {"hidden_size": 64, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 3}
        torch.manual_seed(0)
        family = transformers.GptOssForCausalLM(
            transformers.GptOssConfig(**sizes | heads | models.TOKENS, initializer_range=0.08)
        ).eval()
    pair = twins(family, device, **options)
    for module in (*pair[0].modules(), *pair[1].modules()):
        if hasattr(module, "top_k") and hasattr(module, "num_experts"):
            module.top_k = module.num_experts
    return pair


@pytest.mark.parametrize(
    ("family", "quantized", "options"),
    [
        ("mixtral", {}, {"target_modules": "all-linear"}),
        ("mixtral", {"rotate": False}, {"target_modules": ["w1", "w2", "w3"]}),
        ("mixtral", {}, {"target_modules": ["q_proj", "v_proj", "gate"]}),
        ("mixtral", {"modules_to_not_convert": ["experts"]}, STACKS),
        ("qwen3_moe", {"calibrated": True}, {"target_modules": "all-linear"}),
        ("qwen3_moe", {}, {"lora_alpha": 32, "target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("gpt_oss", {}, STACKS),
    ],
    ids=str,
)
def test_outputs_gradients_and_the_merge_follow_the_float_model(family, quantized, options, device, tmp_path):
    ours, original = mixtures(family, device, **quantized)
    without, before, original = logits(original), hf_w8a8.summary(ours), adapt(original, size=0.1, **options)
    original.save_pretrained(tmp_path)
    ours, expected = peft.PeftModel.from_pretrained(ours, tmp_path, is_trainable=True).eval(), logits(original)
    assert_follows(logits(ours), expected, without, share=0.3)
    assert gradient_error(ours, original) < 0.04  # the float experts do not round between their two products
    merged = ours.merge_and_unload()
    assert_follows(logits(merged), expected, without, share=0.3)
    assert hf_w8a8.summary(merged) == before


def test_an_adapter_with_a_tensor_for_each_expert_loads(tmp_path):
    """As those trained before transformers stacked them."""
    ours, original = mixtures("mixtral")
    without, count = logits(original), original.config.num_local_experts
    tensors = {}
    for layer, block in enumerate(original.model.layers):
        gate, up = block.mlp.experts.gate_up_proj.data.chunk(2, 1)
        for name, stack in {"w1": gate, "w3": up, "w2": block.mlp.experts.down_proj.data}.items():
            for expert in range(count):
                first, second = 0.1 * torch.randn(4, stack.shape[2]), 0.1 * torch.randn(stack.shape[1], 4)
                stack[expert] += 2 * second @ first
                key = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
                tensors |= {f"{key}.lora_A.weight": first, f"{key}.lora_B.weight": second}
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    config(target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    ours.load_adapter(tmp_path)
    assert_follows(logits(ours), logits(original), without)
    assert_follows(logits(peft.PeftModel.from_pretrained(mixtures("mixtral")[0], tmp_path)), logits(original), without)


def test_several_adapters_switch_add_up_and_come_out_exactly():
    ours, original = mixtures("mixtral", fuse=False)
    plain, without = logits(ours), logits(original)
    ours, original = (adapt(model, size=0.1, **STACKS) for model in (ours, original))
    for model in (ours, original):
        model.add_adapter("other", config(r=2, **STACKS))
        disturb(model, "other", seed=2, size=0.1).eval()
    for names in ("other", ["default", "other"]):
        for model in (ours, original):
            model.base_model.set_adapter(names)
        assert_follows(logits(ours), logits(original), without)
    unmerged = snapshot(ours)
    ours.merge_adapter()
    assert_follows(logits(ours), logits(original), without)
    ours.unmerge_adapter()
    assert snapshot(ours) == unmerged
    with ours.disable_adapter():
        assert torch.equal(logits(ours), plain)

    ours.base_model.set_adapter(names)
    ours.dequantize()
    assert_follows(expected := logits(ours), logits(original), without)
    torch.testing.assert_close(logits(ours.merge_and_unload()), expected, atol=1e-4, rtol=0)


def test_tokens_meet_only_the_adapters_of_their_own_experts(device):
    ours, original = twins("mixtral", device)
    original.set_experts_implementation("eager")
    ours, original = (adapt(each.to(torch.bfloat16), size=0.1, **STACKS) for each in (ours, original))
    x, weights = torch.randn(9, original.config.hidden_size).to(device, torch.bfloat16), torch.rand(9, 2, device=device)
    index = torch.rand(9, 4, device=device).argsort()[:, :2]
    actual, expected = (
        each.base_model.model.model.layers[0].mlp.experts(x, index, weights) for each in (ours, original)
    )
    assert actual.dtype == torch.bfloat16 and relative_error(actual, expected) < 0.04


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj"], "modules_to_save": ["experts"]}, "experts.*modules_to_not_convert"),
        ({"target_modules": ["q_proj"], "target_parameters": ["down_proj_bias"]}, "cannot adapt its down_proj_bias"),
        (STACKS | {"init_lora_weights": "pissa"}, "experts.*pissa"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_by_name(options, message):
    model = mixtures("gpt_oss")[0]
    before = snapshot(model)
    with pytest.raises(NotImplementedError, match=message):
        adapt(model, **options)
    assert snapshot(model) == before
