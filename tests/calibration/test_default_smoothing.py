"""The smoothing of `W8A8Config()`: what it gains, where it gives way, and what must go on working."""

import copy
import json
import weakref

import pytest
import torch
import transformers as t
from safetensors.torch import load_file
from torch import nn

import hf_w8a8
from benchmarks.quality import plant_outliers
from hf_w8a8 import W8A8Config, quantize, summary
from hf_w8a8.calibration import smoothing, streaming
from hf_w8a8.fallback import log_once
from hf_w8a8.layers.folds import folds_of
from tests.support import decoders, models
from tests.support.converting import assert_same_tensors
from tests.support.oracle import relative_error

pytestmark = [pytest.mark.usefixtures("without_gradients"), pytest.mark.filterwarnings("ignore:Stacked expert")]
WIDE = {"intermediate_size": 128}


def divisors(model):
    return {
        name.removesuffix(".input_divisor"): each for name, each in model.named_buffers() if "input_divisor" in name
    }


def with_outliers(model, norms):
    """Four channels of each named norm grow a hundredfold, and all that reads them shrinks alike."""
    for name, block in model.named_modules():
        for norm, readers in norms.items() if name[-1:].isdigit() else ():
            if norm in dict(block.named_modules()):
                for parameter in block.get_submodule(norm).parameters():
                    parameter[3:7] *= 100
                for key, weight in block.named_parameters():
                    if key.endswith(readers):
                        weight[..., 3:7] /= 100
    return model


QKV = {"input_layernorm": ("q_proj.weight", "k_proj.weight", "v_proj.weight")}
GATED = {"post_attention_layernorm": ("gate_proj.weight", "up_proj.weight")}
ROUTED = {"post_attention_layernorm": ("gate.weight", "gate_up_proj")}


def mixtral():
    """Every token takes all of the first two experts, so that no rounding sends it to another."""
    return t.MixtralForCausalLM(t.MixtralConfig(**models.DECODER, num_local_experts=2, initializer_range=0.1))


def switch():
    sizes = {"d_model": 64, "d_kv": 16, "d_ff": 100, "num_heads": 4, "num_layers": 2, "num_decoder_layers": 2}
    sparse = {"num_sparse_encoder_layers": 2, "num_sparse_decoder_layers": 2, "num_experts": 200}
    return t.SwitchTransformersEncoderModel(t.SwitchTransformersConfig(**sizes, **sparse, vocab_size=96))


@pytest.mark.parametrize(
    ("build", "norms"),
    [
        (decoders.build, QKV | GATED),
        (lambda: t.GraniteForCausalLM(t.GraniteConfig(**models.DECODER, initializer_range=0.1)), QKV | GATED),
        (mixtral, ROUTED),
        (lambda: models.build("bloom"), {"input_layernorm": "query_key_value.weight"}),
        (lambda: models.build("mamba"), {"norm": "in_proj.weight"}),
        (lambda: models.build("llava"), QKV | GATED),
    ],
    ids=["llama", "granite", "mixtral", "bloom", "mamba", "llava"],
)
def test_outlier_channels_cost_nothing(build, norms, device):
    original = build().eval().to(device)
    expected, planted = models.run(original), with_outliers(copy.deepcopy(original), norms)
    assert relative_error(models.run(planted), expected) < 1e-4

    def error(model, **options):
        return relative_error(models.run(quantize(copy.deepcopy(model), W8A8Config(**options))), expected)

    assert error(planted) < 1.25 * error(original, smooth=False) < 0.7 * error(planted, smooth=False)


def test_the_divisors_are_those_of_the_formula():
    """In float64, from the float model's own hooks. A layer of this family cannot fold, so it shares nothing."""
    original, seen = with_outliers(models.build("bloom"), {"input_layernorm": "query_key_value.weight"}), []
    layer = original.transformer.h[1].self_attention.query_key_value
    ids = torch.randint(96, (8, 64), generator=torch.Generator().manual_seed(0))
    ids[::2, 0] = original.config.bos_token_id
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].double().flatten(0, 1))):
        original(ids)
    expected = (seen[0].square().mean(0) / layer.weight.double().square().mean(0)) ** 0.25
    ratio = divisors(quantize(original))["transformer.h.1.self_attention.query_key_value"] / expected
    assert ratio[7:].std() < 1e-5 * ratio.mean() and 0.8 < ratio[3:7].min() / ratio.median() < 1.01
    assert 1 <= layer.input_divisor.min() < 2


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "split_qkv", "t5", "mixtral", "mamba", "tied_qwen2"])
def test_every_way_gives_the_same_tensors(family, load, float_folder, device):
    model = load(family, device_map=device)
    assert len(divisors(model)) == len(hf_w8a8.selection.rules.int8_modules(model))
    original = models.build(family).to(device)
    torch.manual_seed(123)
    state = torch.get_rng_state()
    with torch.autocast(device, torch.bfloat16):
        in_memory = quantize(copy.deepcopy(original).train())
    assert torch.equal(torch.get_rng_state(), state) and in_memory.training
    tensors = load_file(float_folder(family) / "model.safetensors")
    options = {"config": original.config, "quantization_config": W8A8Config(), "device_map": device}
    from_tensors = type(original).from_pretrained(None, state_dict=tensors, attn_implementation="eager", **options)
    for other in (in_memory, from_tensors):
        assert_same_tensors(other.state_dict(), model.state_dict())


def test_layers_that_read_the_same_rows_share_their_divisors(load):
    found = divisors(load("bert"))
    query, key, value = (found[f"bert.encoder.layer.0.attention.self.{name}"] for name in ("query", "key", "value"))
    assert torch.equal(query, key) and torch.equal(query, value)


def test_experts_that_no_token_reaches_go_by_their_blocks_tokens():
    model = with_outliers(switch().eval(), {"layer.1.layer_norm": ("wi.weight", "classifier.weight")})
    found = divisors(quantize(model))
    firsts = [each for name, each in found.items() if name.endswith(".wi") and ".experts." in name]
    blocks = {name.partition(".experts.")[0] for name in found if ".experts." in name}
    assert len(firsts) == 200 * len(blocks) > sum(name.endswith(".wo") for name in found)
    assert all(each[3:7].min() > 30 * each.median() for each in firsts)


def test_the_text_side_of_a_model_that_needs_an_image():
    config = t.CLIPConfig(text_config=models.TEXT, vision_config=models.IMAGES, projection_dim=32)
    model = quantize(t.CLIPModel(config))
    assert set(divisors(model)) == {name for name in models.int8_layers(model) if name.startswith("text_model.")}
    assert summary(model).smoothing == "12 of 24 INT8 modules, from random tokens"


def test_the_int8_head():
    original = models.build()
    original.model.norm.weight[3:7] *= 100
    original.lm_head.weight[:, 3:7] /= 100
    configs = W8A8Config(quantize_lm_head=True), W8A8Config(quantize_lm_head=True, smooth=False)
    ours, plain = (
        relative_error(models.run(quantize(copy.deepcopy(original), c)), models.run(original)) for c in configs
    )
    assert 3 * ours < plain


def test_the_summary_says_why_there_is_none(load, monkeypatch, caplog):
    unsmoothed = quantize(models.build(), W8A8Config(smooth=False))
    assert summary(unsmoothed).smoothing == "none (smooth=False)"
    for family in ("vit", "whisper"):
        assert summary(load(family)).smoothing == "none (no part of it runs on tokens alone)"
    log_once.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(t.models.llama.modeling_llama.LlamaRotaryEmbedding, "forward", lambda *args, **kwargs: 1 / 0)
        model = load()
    assert summary(model).smoothing.startswith("none (a pass over random tokens raises ZeroDivisionError")
    assert "is not smoothed" in caplog.text
    assert_same_tensors(model.state_dict(), unsmoothed.state_dict())


def test_a_lack_of_memory_is_raised_and_changes_nothing(monkeypatch):
    def fail(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(t.models.llama.modeling_llama.LlamaMLP, "forward", fail)
    with pytest.raises(torch.OutOfMemoryError):
        quantize(model := models.build())
    assert not models.int8_layers(model)


def test_tokens_that_overflow_are_left_out():
    original = models.build()
    original.model.embed_tokens.weight[1] = 1e30  # every other sequence begins with it
    original.model.layers[0].input_layernorm = nn.Identity()
    original.set_attn_implementation("eager")
    assert not original(torch.tensor([[1, 5]])).logits.isfinite().all()
    found = divisors(quantize(original))
    assert len(found) == 14 and all(each.isfinite().all() for each in found.values())


@pytest.mark.parametrize("method", ["index_add", "index_add_"])
def test_the_pass_adds_rows_in_a_fixed_order(method, device):
    index, rows = torch.randint(3, (4000,), device=device), torch.randn(4000, 8, device=device)
    with smoothing._OrderedSums():
        first, second = (getattr(rows.new_ones(3, 8), method)(0, index, rows) for _ in range(2))
    assert torch.equal(first, second)
    torch.testing.assert_close(first, 1 + nn.functional.one_hot(index).T.float() @ rows, atol=1e-2, rtol=0)


def test_the_users_hooks_do_not_see_the_pass():
    model, calls = models.build(), []
    model.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    assert divisors(quantize(model)) and not calls


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_one_float_weight_is_held_at_a_time(family, load, monkeypatch):
    alive, counts, stock = weakref.WeakSet(), [], streaming._Source.load

    def counting(source, index=None):
        if (tensor := stock(source, index).clone()).ndim > 1 and "gate.weight" not in source._name:
            assert tensor.ndim == 2  # an expert, and never a stack
            counts.append(len(alive))
            alive.add(tensor)
        return tensor

    monkeypatch.setattr(streaming._Source, "load", counting)
    assert summary(load(family)).smoothing.endswith("from random tokens")
    assert len(counts) >= 14 and max(counts) == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "opt", "phi3", "gemma2"])
def test_without_rotation_divisors_fold_into_the_files_and_come_back(family, dtype, tmp_path):
    original = with_outliers(models.build(family) if family == "opt" else decoders.build(family), QKV | GATED)
    model = quantize(original.to(dtype), W8A8Config(rotate=False))
    before = copy.deepcopy(model.state_dict())
    model.save_pretrained(tmp_path)
    entry = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert entry["quantization_status"] == "compressed" and entry["hf_w8a8"]["folded"] and divisors(model)
    assert not any("divisor" in key for key in load_file(tmp_path / "model.safetensors"))
    reloaded = type(original).from_pretrained(tmp_path)
    assert not any(map(folds_of, reloaded.modules()))
    for each in (model, reloaded):
        assert_same_tensors(each.state_dict(), before)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_folds_come_back_in_offloaded_layers_and_are_saved_again(offload_buffers, tmp_path):
    model = quantize(plant_outliers(models.build("opt")), W8A8Config(rotate=False))
    model.save_pretrained(tmp_path / "first")
    names = [f"model.decoder.{name}" for name, _ in model.model.decoder.named_children() if name != "layers"]
    places = dict.fromkeys([*names, "lm_head", "model.decoder.layers.0"], "cpu") | {"model.decoder.layers.1": "disk"}
    options = {"device_map": places, "offload_folder": tmp_path / "offload", "offload_buffers": offload_buffers}
    offloaded = t.AutoModelForCausalLM.from_pretrained(tmp_path / "first", **options)
    assert not any(map(folds_of, offloaded.modules()))
    assert relative_error(models.run(offloaded), models.run(model)) < 1e-5
    if not offload_buffers:
        offloaded.save_pretrained(tmp_path / "second")
        assert_same_tensors(*(load_file(tmp_path / name / "model.safetensors") for name in ("first", "second")))


def test_a_folded_checkpoint_that_has_lost_its_record_takes_no_adapter(tmp_path):
    peft = pytest.importorskip("peft")
    from safetensors.torch import save_file

    quantize(models.build(), W8A8Config(rotate=False)).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    save_file({name: each.clone() for name, each in load_file(file).items()}, file, {"format": "pt"})
    with pytest.raises(NotImplementedError, match="does not say how"):
        peft.get_peft_model(t.AutoModelForCausalLM.from_pretrained(tmp_path), peft.LoraConfig())


def test_a_rotated_export_folds_what_it_can_and_rounds_the_rest_again(tmp_path):
    for name, original in (
        ("llama", plant_outliers(decoders.build(**WIDE))),
        ("gemma", t.GemmaForCausalLM(t.GemmaConfig(**models.DECODER | WIDE, head_dim=16)).eval()),
    ):
        expected, model = models.run(original), quantize(original)
        with pytest.warns(UserWarning) as caught:
            hf_w8a8.export(model, tmp_path / name)
        assert any("rounded a second time" in str(each.message) for each in caught) == (name == "gemma")
        assert len(divisors(model)) == 14
        assert not any("divisor" in key for key in load_file(tmp_path / name / "model.safetensors"))
        exported = t.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert relative_error(models.run(exported), expected) < 1.5 * relative_error(models.run(model), expected)


@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize("kind", ["prefix", "modules_to_save", "bias"])
def test_adapters_that_write_to_the_float_models_channels(kind, rotate, tmp_path):
    from tests.support import lora

    original = plant_outliers(decoders.build("llama", attention_bias=True))
    quantize(copy.deepcopy(original), W8A8Config(rotate=rotate)).save_pretrained(tmp_path / "model")
    config = {
        "prefix": lora.peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
        "modules_to_save": lora.config(target_modules=["o_proj"], modules_to_save=["input_layernorm", "up_proj"]),
        "bias": lora.config(bias="all"),
    }[kind]
    without, adapted = lora.logits(original), lora.disturb(lora.peft.get_peft_model(original, config)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    ours = lora.peft.PeftModel.from_pretrained(
        t.AutoModelForCausalLM.from_pretrained(tmp_path / "model"), tmp_path / "adapter"
    )
    lora.assert_follows(lora.logits(ours), lora.logits(adapted), without)


@pytest.mark.parametrize(("build", "norms"), [(decoders.build, QKV | GATED), (mixtral, ROUTED)])
def test_dequantize_gives_the_originals_channels(build, norms):
    original = with_outliers(build().eval(), norms)
    restored = quantize(copy.deepcopy(original)).dequantize()
    assert summary(restored).smoothing is None and restored.state_dict().keys() == original.state_dict().keys()
    for name, parameter in original.named_parameters():
        assert relative_error(restored.get_parameter(name)[..., 3:7], parameter[..., 3:7]) < 0.02


def test_a_plain_module_that_takes_tokens():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.layer = nn.Embedding(50, 64), nn.Linear(64, 32)

        def forward(self, input_ids):
            return self.layer(self.embedding(input_ids))

    assert set(divisors(quantize(Model()))) == {"layer"}
