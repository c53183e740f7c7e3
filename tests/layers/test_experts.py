"""Models with stacked experts, against their float originals."""

import copy
import json
import pickle

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import decoders, models, oracle

SMALL = decoders.SMALL | {"initializer_range": 0.05}
MIXTURE = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
OF_QWEN = SMALL | MIXTURE | {"num_experts": 3}
ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
CONFIGS = {
    "mixtral": lambda: t.MixtralConfig(**SMALL, num_local_experts=2),
    # More than ten, whose names do not sort as their numbers do.
    "qwen3_moe": lambda: t.Qwen3MoeConfig(**OF_QWEN | {"num_experts": 12, "num_experts_per_tok": 12}),
    "with a shared expert": lambda: t.Qwen2MoeConfig(**OF_QWEN, shared_expert_intermediate_size=32),
    "transposed, with biases and its own gate": lambda: t.GptOssConfig(
        **SMALL, head_dim=32, num_local_experts=2, num_experts_per_tok=2
    ),
    "stacked in its files": lambda: t.Qwen3VLMoeConfig(
        text_config=OF_QWEN | {"head_dim": 32, "rope_parameters": ROPE},
        vision_config=decoders.TOWER | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": [0]},
    ),
}
each_kind = pytest.mark.parametrize("kind", CONFIGS)
pytestmark = pytest.mark.filterwarnings("error:Stacked expert")


def build(kind="qwen3_moe"):
    torch.manual_seed(0)
    config = CONFIGS[kind]()
    auto = t.AutoModelForImageTextToText if hasattr(config, "vision_config") else t.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_(std=0.1)
    return model


def experts_of(model):
    return model.get_decoder().layers[0].mlp.experts


def routed(count=2, device="cpu"):
    index = torch.stack([torch.randperm(count)[:2] for _ in range(7)])
    return torch.randn(7, 64).to(device), index.to(device), torch.rand(7, 2).to(device)


@each_kind
@pytest.mark.parametrize("rotate", [True, False])
def test_experts_and_their_gradients_follow_the_float_ones(kind, rotate, device):
    model = build(kind).to(device)
    stock, ours = copy.deepcopy(experts_of(model)), experts_of(hf_w8a8.quantize(model, W8A8Config(rotate=rotate)))
    stock.config._experts_implementation = "eager"
    assert ours.gate_up_proj.dtype == ours.down_proj.dtype == torch.int8
    x, index, weights = routed(device=device)
    with torch.no_grad():
        assert 0 < oracle.relative_error(ours(x, index, weights), stock(x, index, weights)) < 0.03
    x.requires_grad_(), weights.requires_grad_()

    def gradients(module):
        biases = [parameter for name, parameter in module.named_parameters() if name.endswith("bias")]
        return torch.autograd.grad(module(x, index, weights).square().sum(), [x, weights, *biases])

    for actual, expected in zip(gradients(ours), gradients(stock), strict=True):
        assert oracle.relative_error(actual, expected) < 0.05


@each_kind
def test_loading_converting_saving_and_dequantizing_agree(kind, device, tmp_path):
    model = build(kind).to(device)
    model.save_pretrained(tmp_path / "float")
    floats, load = models.run(model), type(model).from_pretrained
    loaded = load(tmp_path / "float", quantization_config=W8A8Config(), device_map=device)
    assert experts_of(loaded).down_proj.dtype == torch.int8
    assert oracle.relative_error(expected := models.run(loaded), floats) < 0.05
    assert torch.equal(models.run(hf_w8a8.quantize(model)), expected)
    assert torch.equal(models.run(pickle.loads(pickle.dumps(model))), expected)
    for name, quantized in {"loaded": loaded, "converted": model}.items():
        quantized.save_pretrained(tmp_path / name)
        entry = json.loads((tmp_path / name / "config.json").read_text())["quantization_config"]
        assert entry["hf_w8a8"]["format_version"] == 4
        assert torch.equal(models.run(reloaded := load(tmp_path / name, device_map=device)), expected)
    assert experts_of(reloaded.dequantize()).down_proj.dtype == torch.float32
    assert oracle.relative_error(models.run(reloaded), floats) < 0.04


def test_files_hold_each_expert_with_its_own_scales(tmp_path):
    hf_w8a8.quantize(model := build()).save_pretrained(tmp_path)
    stored, name = load_file(tmp_path / "model.safetensors"), "model.layers.0.mlp.experts.10.up_proj.weight"
    assert torch.equal(stored[name], experts_of(model).gate_up_proj[10, 48:])
    assert torch.equal(stored[f"{name}_scale"], experts_of(model).gate_up_proj_scale[10, 48:])


@pytest.mark.parametrize("lost", ["3.up_proj.weight_scale", "3.down_proj.weight", "11.", "down_proj.weight_scale"])
def test_a_lost_tensor_is_refused(lost, tmp_path):
    hf_w8a8.quantize(build()).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in stored.items() if not ("0.mlp.experts" in name and lost in name)}
    save_file(kept, file, {"format": "pt"})
    with pytest.raises((ValueError, RuntimeError), match=r"experts|above report"):
        t.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_checkpoint_with_float_experts_keeps_them(tmp_path):
    model = hf_w8a8.quantize(build(), W8A8Config(["experts"]))
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["quantization_config"]["hf_w8a8"]["format_version"] == 4
    config["quantization_config"]["hf_w8a8"]["modules_to_not_convert"] = []  # as the first releases wrote it
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="expert weights stay float"):
        assert torch.equal(models.run(t.AutoModelForCausalLM.from_pretrained(tmp_path)), models.run(model))


def test_the_summary_counts_experts_and_routers_stay_float():
    model = hf_w8a8.quantize(build().bfloat16())
    report = {layer.name: layer for layer in hf_w8a8.summary(model).layers}
    stack = report["model.layers.0.mlp.experts.gate_up_proj"]
    assert (stack.quantized, stack.bytes_before, stack.bytes_after) == (
        True,
        12 * 96 * 64 * 2,
        12 * 96 * (64 + 4) + 64 * 4,
    )
    assert model.model.layers[0].mlp.gate.weight.dtype == torch.bfloat16


def test_router_logits_are_recorded_from_fused_layers(device, without_gradients):
    ours, plain = decoders.pair("mixtral", device)
    actual, expected = (model(models.ids(2, 9).to(device), output_router_logits=True) for model in (ours, plain))
    assert len(actual.router_logits) == 2
    assert oracle.relative_error(torch.cat(actual.router_logits), torch.cat(expected.router_logits)) < 0.02


def test_a_calibrated_mixture_stays_fused_and_close(tmp_path):
    floats = models.run(model := build())
    calibration = hf_w8a8.calibrate(model, [models.text()])
    hf_w8a8.quantize(model, W8A8Config(calibration=calibration, activations="static")).save_pretrained(tmp_path)
    assert hf_w8a8.summary(model).fusion == "2 of 2"
    assert oracle.relative_error(models.run(model), floats) < 0.06
    assert torch.equal(models.run(t.AutoModelForCausalLM.from_pretrained(tmp_path)), models.run(model))


def test_the_compiler_takes_the_experts_in_one_graph(device, without_gradients):
    module, inputs = experts_of(hf_w8a8.quantize(build().to(device))), routed(12, device)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert oracle.relative_error(compiled(*inputs), module(*inputs)) < 0.01


def test_wrong_tensors_are_refused_before_a_kernel_sees_them():
    module, (x, index, weights) = experts_of(hf_w8a8.quantize(build())), routed()
    with pytest.raises(ValueError, match=r"take tokens \(T, 64\)"):
        module(x[:, :60], index, weights)
    with pytest.raises(TypeError, match=r"cannot take torch\.float32"):
        module.load_state_dict({"down_proj": torch.zeros(12, 64, 64)}, strict=False)
    assert module(x[:0], index[:0], weights[:0]).shape == (0, 64)
    module.down_proj.data = module.down_proj.data[:5]
    with pytest.raises(TypeError, match=r"down_proj of INT8 experts needs .* \(12, 64, 64\)"):
        module(x, index, weights)


def test_experts_of_another_interface_stay_float_and_a_warning_gives_their_share():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 96}
    model = t.JetMoeForCausalLM(t.JetMoeConfig(**sizes, num_key_value_heads=2, kv_channels=16, num_local_experts=4))
    stacks = {name: tensor.nbytes for name, tensor in model.named_parameters() if tensor.ndim == 3}
    with pytest.warns(UserWarning, match="Stacked expert") as caught:
        hf_w8a8.quantize(model)
    share = sum(stacks.values()) / sum(tensor.nbytes for tensor in model.parameters())
    assert len(stacks) == 4 and f"They are {share:.0%} of" in str(caught[0].message)
    assert {layer.name for layer in hf_w8a8.summary(model).layers if "interface" in (layer.reason or "")} == set(stacks)
