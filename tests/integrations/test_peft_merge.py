"""A merge gives an INT8 model that computes what the adapter did. An unmerge gives back the same bits."""

import pytest
import torch
import transformers

import hf_w8a8
from hf_w8a8.layers.rotated import own_basis, set_rotation
from hf_w8a8.ops import reference
from hf_w8a8.ops.update import add_to_codes
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import models
from tests.support.lora import adapt, assert_follows, config, disturb, logits, peft, snapshot, twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:Already following", "ignore:.*tie", "ignore:All adapters are"
)


@pytest.mark.parametrize(
    ("family", "quantized", "options"),
    [
        ("llama", {}, {}),
        ("llama", {"rotate": False, "modules_to_not_convert": ["up_proj"]}, {"use_dora": True}),
        ("llama", {}, {"target_modules": ["q_proj"], "modules_to_save": ["mlp", "o_proj", "lm_head"]}),
        ("llama", {}, {"target_modules": ["v_proj", "up_proj"], "layer_replication": [(0, 2), (1, 2)]}),
        ("gpt2", {"quantize_lm_head": True}, {"target_modules": ["c_proj", "lm_head"]}),
        ("gpt2", {}, {"lora_bias": True}),
        ("gpt2", {}, {"target_modules": ["c_attn"], "modules_to_save": ["c_proj"]}),
    ],
    ids=str,
)
def test_the_merged_model_is_int8_and_fused_and_reloads(family, quantized, options, device, tmp_path):
    ours, original = twins(family, device, **quantized)
    without, before = logits(original), hf_w8a8.summary(ours)
    expected = logits(adapt(original, **options))
    merged = adapt(ours, **options).merge_and_unload(safe_merge=family == "llama")
    assert_follows(logits(merged), expected, without)
    if "layer_replication" not in options:
        assert hf_w8a8.summary(merged) == before
        merged.save_pretrained(tmp_path)
        reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
        assert torch.equal(logits(reloaded), logits(merged))


def test_layers_with_another_tools_rotation_merge_in_their_own_basis():
    ours, original = twins(rotate=False, smooth=False, fuse=False)
    for name, layer in models.int8_layers(ours).items():
        set_rotation(layer, 4)
        rows = own_basis(layer, original.get_submodule(name).weight.detach())
        layer.weight.data, layer.weight_scale = reference.quantize_weight(rows, rotate=False)
    without, expected = logits(original), logits(adapt(original, use_dora=True))
    assert_follows(logits(ours := adapt(ours, use_dora=True)), expected, without)
    assert_follows(logits(ours.merge_and_unload()), expected, without)


def two_adapters(model):
    model = adapt(model, lora_bias=True)
    model.add_adapter("other", config(target_modules=["c_proj"], use_dora=True))
    return disturb(model, "other", seed=2).eval()


@pytest.mark.parametrize("calibrated", [False, True])
def test_several_adapters_are_rounded_once_and_come_out_exactly(calibrated, device):
    ours, original = twins("gpt2", device, calibrated)
    without = logits(original)
    ours, original = two_adapters(ours), two_adapters(original)
    unmerged = snapshot(ours)
    for model in (ours, original):
        model.merge_adapter(["default", "other"], safe_merge=True)
    assert_follows(logits(ours), logits(original), without)
    at_once = snapshot(ours)
    ours.unmerge_adapter()
    assert snapshot(ours) == unmerged

    ours.merge_adapter(["default"])
    ours.merge_adapter(["other"])
    assert snapshot(ours) == at_once
    disturb(ours, seed=3)  # subtracting the adapter would now be wrong
    switch_off(fresh := twins("gpt2", device, calibrated)[0])  # a layer that must unmerge is not fused either
    switch_off(ours.get_base_model())
    with ours.disable_adapter():
        assert torch.equal(logits(ours), logits(fresh))


def test_a_merge_ignores_autocast_and_the_global_seed():
    first, second = adapt(twins()[0]), adapt(twins()[0])
    state = torch.manual_seed(5).get_state()
    with torch.autocast("cpu"):
        first.merge_adapter()
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(6)
    second.merge_adapter()
    assert snapshot(first) == snapshot(second)


@pytest.mark.parametrize("merge", ["merge_adapter", "merge_and_unload"])
@pytest.mark.parametrize("cause", ["NaN", "has no bias", "offloaded"])
@pytest.mark.filterwarnings("ignore:`lora_bias=True`")
def test_a_refused_merge_leaves_the_model_whole(merge, cause):
    model = adapt(twins("qwen2")[0], target_modules=["q_proj", "down_proj"], lora_bias=cause == "has no bias")
    last = model.base_model.model.model.layers[1].mlp.down_proj
    if cause == "NaN":
        last.lora_B["default"].weight.data[0, 0] = torch.nan
    before, weight = snapshot(model), last.base_layer.weight
    if cause == "offloaded":
        last.base_layer.weight = torch.nn.Parameter(weight.to("meta"), requires_grad=False)
    with pytest.raises(ValueError, match=f"Cannot merge.*{cause}"):
        getattr(model, merge)()
    last.base_layer.weight = weight
    assert snapshot(model) == before


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_dequantized_model_merges_in_float(calibrated):
    ours, original = twins("gpt2", calibrated=calibrated)
    without, ours = logits(original), adapt(ours, use_dora=True)
    ours.dequantize()
    expected = logits(ours)
    assert_follows(expected, logits(adapt(original, use_dora=True)), without, share=0.3)
    torch.testing.assert_close(logits(ours.merge_and_unload()), expected, atol=1e-4, rtol=0)


def test_an_unmerge_after_dequantizing_is_refused():
    model = adapt(twins()[0])
    model.merge_adapter()
    model.dequantize()
    before = logits(model)
    with pytest.raises(ValueError, match="cannot be taken out"):
        model.unmerge_adapter()
    assert torch.equal(logits(model.merge_and_unload()), before)


@pytest.mark.parametrize("rotate", [False, True])
@pytest.mark.parametrize("steps", [0.0, 0.05, 0.2, 0.45, 0.6, 3.0, 100.0])
def test_an_update_of_any_size_is_kept(steps, rotate, device):
    """Nearest rounding keeps none of the smallest, and a quarter of the next."""
    codes, scales = reference.quantize_weight(torch.randn(1500, 1000, device=device), rotate)
    update = torch.randn(1500, 4, device=device) @ torch.randn(4, 1000, device=device)
    update *= steps * scales / update.std(1, keepdim=True)
    new_codes, new_scales = add_to_codes(codes, scales, update, rotate)
    if not steps:
        assert torch.equal(new_codes, codes) and torch.equal(new_scales, scales)
        return
    old, new = (
        reference.dequantize_weight(*each, 1000, rotate, torch.float64)
        for each in ((codes, scales), (new_codes, new_scales))
    )
    assert (((new - old) * update).sum() / update.square().sum()).item() == pytest.approx(1, abs=0.02)
    assert ((new - old - update) / new_scales).std() < min(0.42, steps**0.5)


def test_a_weighted_sum_of_adapters_merges():
    results = []
    for model in twins():
        without, model = logits(model), adapt(model)
        model.add_adapter("other", config())
        disturb(model, "other", seed=2).add_weighted_adapter(["default", "other"], [0.7, -1], "sum", "cat")
        results.append(logits(model.merge_and_unload(adapter_names=["sum"])))
    assert_follows(*results, without)


def test_a_layer_merges_by_itself_under_transformers_own_methods():
    ours, original = twins()
    without = logits(original)
    for model in (ours, original):
        model.add_adapter(config())
        disturb(model)
    for layer in ours.modules():
        if isinstance(layer, peft.tuners.lora.Linear):
            layer.merge()
    assert len(models.int8_layers(ours)) == 14
    assert_follows(logits(ours), logits(original), without)
