"""Fused image towers against transformers' own layers."""

import copy
import io

import pytest
import torch
import transformers as t
from torch import nn

import hf_w8a8
from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.fallback import log_once
from hf_w8a8.layers.patch_embedding import PatchProduct, cuts_patches
from tests.support import decoders, interpreter, models, towers
from tests.support.backends import each_dtype
from tests.support.interpreter import INTERPRETED
from tests.support.oracle import relative_error
from tests.support.towers import inputs, pair, tensors_of

pytestmark = pytest.mark.usefixtures("without_gradients")
each_tower = pytest.mark.parametrize("family", towers.TOWERS)


@pytest.fixture
def fused_only(monkeypatch):
    for module in ("fusion.switch", "attention.kernels"):
        monkeypatch.setattr(f"hf_w8a8.{module}.log_once", pytest.fail)


def both(pair, **options):
    return (tensors_of(tower(**inputs(tower) | options)) for tower in pair)


@each_dtype
@each_tower
def test_on_the_cpu_fusing_changes_no_bit(family, dtype, fused_only):
    ours, plain = pair(family, dtype=dtype)
    # Qwen2-VL asks its first block's last layer for its dtype, so that one stays float.
    remark = {"qwen2_vl": " (1 x mlp.fc2 is called as it is)"}.get(family, "")
    assert hf_w8a8.summary(ours).fusion == "2 of 2" + remark or family == "gemma4_clipped"  # its clamps are called
    assert len(ours(**inputs(ours), output_hidden_states=True).hidden_states) == 3
    # Gemma 4's norm rounds once, and ours before its weight too.
    tolerance = 0.025 if family.startswith("gemma4") and dtype != torch.float32 else 0
    assert relative_error(*both((ours, plain), output_hidden_states=True)) <= tolerance
    assert list(ours.state_dict()) == list(plain.state_dict())


@each_tower
def test_int8_is_within_three_percent_of_the_float_tower(family, any_device, fused_only, monkeypatch):
    if INTERPRETED:
        if family not in ("clip", "dinov2_swiglu", "internvl_rms", "qwen2_5_vl"):
            pytest.skip("the other families cover these kernels")
        interpreter.install(monkeypatch, everything=True)
    assert 0 < relative_error(*both((pair(family, any_device)[0], towers.build(family)))) < 0.03


@pytest.mark.gpu
@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@each_tower
def test_fused_is_as_close_to_float_as_unfused(family, dtype, rotate, fused_only):
    exact, large = towers.build(family).to(dtype).to("cuda", torch.float32), {"count": 600, "grid": [(3, 50, 62)]}
    expected = tensors_of(exact(**inputs(exact, **large)))
    fused, unfused = (
        relative_error(tensors_of(tower(**inputs(tower, **large))), expected)
        for tower in pair(family, "cuda", dtype=dtype, rotate=rotate)
    )
    assert fused <= 1.05 * unfused


@pytest.mark.parametrize("family", ["clip", "siglip", "vit", "internvl", "idefics3", "dinov2", "intern_vit"])
def test_attention_weights_are_still_returned(family):
    ours, plain = pair(family)
    for tower in (ours, plain):
        tower.set_attn_implementation("eager")
    assert len(ours(**inputs(ours), output_attentions=True).attentions) == 2
    assert torch.equal(*both((ours, plain), output_attentions=True))
    assert torch.equal(*both((ours, plain)))


@pytest.mark.parametrize("kind", ["CLIP", "Siglip"])
def test_text_encoders_keep_their_masks(kind, device, fused_only):
    model = getattr(t, f"{kind}TextModel")(getattr(t, f"{kind}TextConfig")(**models.TEXT)).eval()
    ours, plain = decoders.pair(model=model, device=device, dtype=torch.float16)
    ids = models.ids(2, 9).to(device)
    for mask in (None, (torch.arange(9) < torch.tensor([[9], [5]])).to(device)):
        assert relative_error(ours(ids, attention_mask=mask)[0], plain(ids, attention_mask=mask)[0]) < 0.01


def test_padded_patches_and_masked_patches(device, fused_only):
    is_patch = (torch.arange(4) < torch.tensor([4, 3])[:, None, None]).expand(2, 4, 4).to(device)
    assert relative_error(*both(pair("idefics3", device), patch_attention_mask=is_patch.contiguous())) < 0.01
    assert relative_error(*both(pair("dinov2", device), bool_masked_pos=~is_patch.flatten(1))) < 0.01


CHANGES = {
    "mlp.fc1 has a hook": lambda layer: layer.mlp.fc1.register_forward_hook(lambda _, __, out: 2 * out),
    "mlp.activation_fn is called as it is": lambda layer: setattr(layer.mlp, "activation_fn", nn.Tanh()),
    "2 x attention is called as it is": lambda layer: setattr(layer.attention, "k_norm", nn.Identity()),
    "attention is called as it is": lambda layer: setattr(layer.attention, "k_norm", nn.LayerNorm(64, 1e-6)),
    "lambda_2 holds a tensor of another": lambda layer: setattr(layer, "lambda_2", None),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_a_change_takes_effect_and_is_reported_once(reason, caplog):
    ours, plain = pair("internvl_rms")
    before = next(both([ours]))
    for layer in (*ours.encoder.layer, *plain.encoder.layer):
        CHANGES[reason](layer)
    log_once.cache_clear()
    assert torch.equal(*both((ours, plain))) and not torch.equal(next(both([ours])), before)
    assert caplog.text.count(reason) == ("called" not in reason) and reason in hf_w8a8.summary(ours).fusion


@pytest.mark.parametrize("family", ["internvl_rms", "qwen2_5_vl"])
def test_gradients_reach_the_pixels(family, device):
    gradients = []
    for tower in pair(family, device):
        pixels, *rest = inputs(tower).values()
        with torch.inference_mode():
            tower(pixels, *rest)
        with torch.enable_grad():
            tower(pixels.requires_grad_(), *rest)[0].square().sum().backward()
        gradients.append(pixels.grad)
    assert relative_error(*gradients) < 0.02


def test_training_is_reported_once_and_not_as_a_mistake(caplog):
    ours = pair("vit")[0].train()
    log_once.cache_clear()
    for with_gradients in (True, False):
        with torch.set_grad_enabled(with_gradients):
            ours(**inputs(ours))
    assert caplog.messages == ["hf_w8a8: ViTLayer runs unfused: the model is in training mode."]


@pytest.mark.parametrize("family", ["dinov2", "qwen2_5_vl"])
def test_a_tower_survives_pickling_and_copying_and_dequantizing(family, device):
    ours, _ = pair(family, device)
    torch.save(ours, file := io.BytesIO())
    file.seek(0)
    for twin in (torch.load(file, weights_only=False), copy.deepcopy(ours)):
        assert hf_w8a8.summary(twin).fusion == "2 of 2" and torch.equal(*both((twin, ours)))
    assert list(map(type, ours.dequantize().modules())) == list(map(type, towers.build(family).modules()))


@pytest.mark.parametrize("family", ["clip", "vit", "internvl_rms"])
def test_a_tower_compiles_into_one_graph(family, device):
    ours, plain = pair(family, device)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert relative_error(compiled(**inputs(ours))[0], plain(**inputs(plain))[0]) < 0.02


@pytest.mark.gpu
def test_a_replica_for_data_parallel_runs_unfused(caplog):
    ours, plain = pair("vit", "cuda")
    (replica,) = nn.parallel.replicate(ours, [0], detach=True)
    log_once.cache_clear()
    assert relative_error(replica(**inputs(ours))[0], plain(**inputs(plain))[0]) < 0.02
    assert "runs unfused: it is a replica" in caplog.text


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ([[1, 4, 4]], "describes 16 patches, but 116 were passed"),
        ([[1, 29, 4]], "multiples of 2"),
        ([[0, 2, 2], [1, 58, 2]], "must be positive"),
        ([1, 58, 2], r"shape \[images, 3\]"),
        ([], "There is no image"),
        (None, "need their `grid_thw`"),
    ],
)
def test_a_grid_that_does_not_match_is_refused(grid, message, device):
    ours, _ = pair("qwen2_5_vl", device)
    with pytest.raises(ValueError, match=message):
        ours(inputs(ours)["hidden_states"], grid_thw=None if grid is None else torch.tensor(grid))


def test_windows_that_the_caller_worked_out_are_used_and_checked(kernel_device):
    ours, plain = pair("qwen2_5_vl", kernel_device)
    given = inputs(ours, grid=[(1, 4, 6)])
    halves = torch.tensor([0, 12, 24], device=kernel_device)
    assert relative_error(*(tower(**given, cu_seqlens=halves)[0] for tower in (ours, plain))) < 0.015
    assert relative_error(ours(**given, cu_seqlens=halves)[0], ours(**given)[0]) > 0.05
    with pytest.raises(ValueError, match="`cu_seqlens` must rise from 0 to the 24 patches"):
        ours(**given, cu_seqlens=halves[:2])


def test_images_in_one_call_do_not_see_each_other(any_device):
    ours, _ = pair("qwen2_5_vl", any_device)
    patches, grid = inputs(ours).values()
    alone = [
        ours(*each).pooler_output for each in zip(patches.split(grid.prod(1).tolist()), grid[:, None], strict=True)
    ]
    assert relative_error(ours(patches, grid).pooler_output, torch.cat(alone)) < 0.02


def test_a_custom_attention_function_is_called_for_each_window(kernel_device, monkeypatch, caplog):
    def values_only(module, queries, keys, values, *args, **kwargs):
        return values.transpose(1, 2), None

    monkeypatch.setitem(t.AttentionInterface._global_mapping, "values_only", values_only)
    ours, plain = pair("qwen2_5_vl", kernel_device)
    ours.config._attn_implementation = plain.config._attn_implementation = "values_only"
    log_once.cache_clear()
    assert relative_error(*both((ours, plain))) < 0.015
    assert caplog.text.count("runs window by window") == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "kernel", "size"), [(nn.Conv2d, (14, 7), (45, 30)), (nn.Conv3d, (2, 4, 4), (2, 4, 4))]
)
def test_the_patch_product_is_the_convolution(kind, kernel, size):
    convolution = kind(3, 24, kernel, stride=kernel).to("cuda", torch.float64)
    pixels = torch.randn(5, 3, *size, device="cuda", dtype=torch.float64)
    expected = convolution(pixels)
    mix_in(convolution, PatchProduct)
    torch.testing.assert_close(convolution(pixels), expected)


def test_only_convolutions_that_tile_their_input_become_products():
    assert cuts_patches(nn.Conv2d(4, 8, 2, stride=2, padding="valid"))
    for change in ({"stride": 1}, {"padding": 1}, {"groups": 2}, {"dilation": 2}):
        assert not cuts_patches(nn.Conv2d(4, 8, 2, **{"stride": 2} | change))
