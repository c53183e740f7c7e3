"""Whatever a user does to a layer still takes effect, and the fall-back is visible."""

import copy
import functools
import io
import weakref

import pytest
import torch
import transformers as t
from torch import nn
from transformers import activations
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

import hf_w8a8
from hf_w8a8.fallback import log_once
from tests.support import decoders, models, oracle


def hook(layer, monkeypatch):
    layer.mlp.up_proj.register_forward_hook(lambda module, inputs, output: 2 * output)


def pre_hook(layer, monkeypatch):
    layer.self_attn.o_proj.register_forward_pre_hook(lambda module, inputs: (-inputs[0],))


def own_forward(layer, monkeypatch):
    layer.mlp.forward = lambda x: x


def patched_class(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x)


def patched_layer_class(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaDecoderLayer, "forward", lambda self, x, **unused: -x)


def doubled(function):
    return functools.wraps(function)(lambda *args, **kwargs: 2 * function(*args, **kwargs))


def wrapped_class(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", doubled(modeling_llama.LlamaRMSNorm.forward))


def forward_of_another_class(layer, monkeypatch):
    monkeypatch.setattr(activations.SiLUActivation, "forward", activations.NewGELUActivation.forward)


def patched_call(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaMLP, "__call__", doubled(nn.Module.__call__))


def patched_rope(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *unused, **more: (q, k))


def helper_of_another_family(layer, monkeypatch):
    monkeypatch.setattr(modeling_llama, "rotate_half", modeling_glm.rotate_half)


def patched_functional(layer, monkeypatch):
    monkeypatch.setattr(nn.functional, "silu", nn.functional.gelu)


def other_norm(layer, monkeypatch):
    layer.input_layernorm = nn.Identity()


def removed_mlp(layer, monkeypatch):
    layer.mlp = nn.Identity()


def other_activation(layer, monkeypatch):
    layer.mlp.act_fn = nn.Tanh()


def one_bias(layer, monkeypatch):
    layer.self_attn.k_proj.bias = nn.Parameter(torch.ones_like(layer.self_attn.k_proj.weight_scale[:, 0]))


CHANGES = {
    hook: "mlp.up_proj has a hook",
    pre_hook: "self_attn.o_proj has a hook",
    own_forward: "mlp has a replaced forward",
    patched_class: "LlamaMLP.forward was patched",
    patched_layer_class: "LlamaDecoderLayer.forward was patched",
    wrapped_class: "LlamaRMSNorm.forward was patched",
    forward_of_another_class: "SiLUActivation.forward was patched",
    patched_call: "LlamaMLP.__call__ was patched",
    patched_rope: "modeling_llama.apply_rotary_pos_emb was patched",
    helper_of_another_family: "modeling_llama.rotate_half was patched",
    patched_functional: "functional.silu was patched",
}


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_a_change_takes_effect_and_is_reported_once(change, device, monkeypatch, caplog):
    ours, plain = decoders.pair(device=device)
    before = models.run(ours)
    for layer in (*ours.model.layers, *plain.model.layers):
        change(layer, monkeypatch)
    log_once.cache_clear()
    assert torch.equal(models.run(ours), models.run(plain))
    assert not torch.equal(models.run(ours), before)
    assert sum(CHANGES[change] in line and "graph" not in line for line in caplog.messages) == 1
    assert CHANGES[change] in hf_w8a8.summary(ours).fusion


# The layer follows these, and stays fused.
REBUILT = {
    other_norm: "2 of 2",
    other_activation: "2 of 2 (2 x mlp.act_fn is called as it is)",
    one_bias: "2 of 2",
    removed_mlp: "0 of 2 (2 x it has no mlp.act_fn)",
}


@pytest.mark.parametrize("change", REBUILT, ids=lambda change: change.__name__)
def test_a_rebuilt_layer_is_proved_anew(change, device, monkeypatch):
    ours, plain = decoders.pair(device=device)
    before = models.run(ours)
    for layer in (*ours.model.layers, *plain.model.layers):
        change(layer, monkeypatch)
    assert oracle.relative_error(models.run(ours), models.run(plain)) <= (0.015 if device == "cuda" else 0)
    assert oracle.relative_error(models.run(ours), before) > 0.05 or change is one_bias
    assert hf_w8a8.summary(ours).fusion == REBUILT[change]


def test_recorded_outputs_and_hub_kernels_and_device_hooks_do_not_end_fusion():
    from accelerate.hooks import attach_execution_device_hook

    ours, plain = decoders.pair()
    with torch.no_grad():
        actual, expected = (model(**models.text(), output_hidden_states=True).hidden_states for model in (ours, plain))
    assert len(actual) == 3 and all(map(torch.equal, actual, expected))
    norm = ours.model.layers[0].input_layernorm
    vars(norm).update(forward=lambda x: x, _kernel_repo="as the kernels library marks it")
    attach_execution_device_hook(ours.model.layers[1], "cpu")
    assert hf_w8a8.summary(ours).fusion == "2 of 2"


def transposed(layer):
    layer.self_attn.q_proj.weight.data = layer.self_attn.q_proj.weight.data.T


QUIET_CHANGES = {
    "weights in place": lambda layer: layer.mlp.up_proj.weight.neg_(),
    "other memory": lambda layer: setattr(layer.mlp.up_proj.weight, "data", -layer.mlp.up_proj.weight.data),
    "an entry of the table": lambda layer: layer.mlp.up_proj._buffers.update(
        weight_scale=-layer.mlp.up_proj.weight_scale
    ),
    "a child of the table": lambda layer: layer._modules.update(input_layernorm=layer.post_attention_layernorm),
    "a hook without a handle": lambda layer: layer.mlp._forward_hooks.update({-1: lambda _, __, out: -out}),
    "eps": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "another view": transposed,
}


@pytest.mark.parametrize("change", QUIET_CHANGES)
def test_a_change_that_passes_by_torchs_hooks_is_seen_by_the_next_call(change, any_device):
    ours, plain = decoders.pair(device=any_device)
    before = models.run(ours)
    with torch.no_grad():
        for model in (ours, plain):
            QUIET_CHANGES[change](model.model.layers[0])
    assert (
        oracle.relative_error(models.run(ours), models.run(plain))
        < 0.015
        < oracle.relative_error(models.run(ours), before)
    )


@pytest.mark.parametrize("how", ["deleting", "moving", "replacing", "offloading"])
def test_a_fused_layer_keeps_no_old_weight_alive(how):
    from accelerate import cpu_offload

    ours = decoders.pair()[0]
    models.run(ours)
    weight = weakref.ref(ours.model.layers[0].mlp.up_proj.weight)
    if how == "deleting":
        del ours
    elif how == "moving":
        ours.to("meta")
    elif how == "replacing":
        ours.load_state_dict({name: value.clone() for name, value in ours.state_dict().items()}, assign=True)
    else:
        cpu_offload(ours, "cpu", state_dict={name: value.clone() for name, value in ours.state_dict().items()})
    assert weight() is None


def test_gradients_reach_the_input_and_the_norms():
    gradients = []
    for model in decoders.pair():
        model(**models.text()).logits.square().sum().backward()
        gradients.append([model.model.layers[0].input_layernorm.weight.grad, model.model.embed_tokens.weight.grad])
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("name", ["q_proj", "k_proj", "o_proj", "gate_proj", "up_proj", "down_proj"])
def test_a_float_layer_loses_only_its_own_fusion(name, any_device, monkeypatch):
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)
    path = f"self_attn.{name}" if len(name) == 6 else f"mlp.{name}"
    ours, plain = decoders.pair(device=any_device, modules_to_not_convert=f"layers.1.{path}")
    decoders.assert_same(decoders.generate(ours, tokens=2), decoders.generate(plain, tokens=2))
    assert hf_w8a8.summary(ours).fusion == f"2 of 2 (1 x {path} is called as it is)"


def test_fuse_false_and_dequantize_leave_the_original_classes():
    unfused, _ = decoders.pair(fuse=False)
    restored = decoders.pair()[0].dequantize()
    assert {type(model.model.layers[0]) for model in (unfused, restored)} == {modeling_llama.LlamaDecoderLayer}
    assert type(restored) is t.LlamaForCausalLM
    assert "fuse=False" in hf_w8a8.summary(unfused).fusion


def test_a_model_survives_pickling_and_copying(device):
    ours, _ = decoders.pair(device=device, kv_cache="int8")
    expected = decoders.generate(ours)
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(ours)):
        assert type(twin) is type(ours) and hf_w8a8.summary(twin).fusion == "2 of 2"
        assert torch.equal(torch.cat(decoders.generate(twin).logits), torch.cat(expected.logits))


def test_a_custom_4d_mask_and_a_strided_input(device):
    ours, plain = decoders.pair(device=device)
    embeds = torch.randn(6, 2, 64, device=device).transpose(0, 1)
    with torch.no_grad():
        mask = torch.randn(2, 1, 6, 6, device=device)
        actual, expected = (model(inputs_embeds=embeds, attention_mask=mask).logits for model in (ours, plain))
    assert oracle.relative_error(actual, expected) < 0.015
