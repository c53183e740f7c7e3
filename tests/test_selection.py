"""Which layers stay float, seen through `summary`."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import hf_w8a8
from hf_w8a8 import W8A8Config
from tests.support import models


def reasons(model):
    return {layer.name: layer.reason for layer in hf_w8a8.summary(model).layers if not layer.quantized}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", {"lm_head": "output head"}),
        ("gpt2", {"lm_head": "output head"}),
        ("falcon", {"lm_head": "output head"}),
        ("bloom", {"lm_head": "output head"}),
        ("llava", {"lm_head": "output head"}),
        ("whisper", {"proj_out": "output head"}),
        ("bert_classifier", {"classifier": "output head"}),
        ("dinov2", {}),
        (
            "t5",
            {
                "encoder.block.0.layer.1.DenseReluDense.wo": "the model keeps it in float32",
                "decoder.block.0.layer.2.DenseReluDense.wo": "the model keeps it in float32",
                "lm_head": "output head",
            },
        ),
    ],
)
def test_defaults(family, expected, load):
    assert reasons(load(family)) == expected


def test_a_tied_head_stays_tied(load):
    model = load("tied_qwen2")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert torch.equal(model.lm_head.weight, models.build("tied_qwen2").lm_head.weight)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("down_proj", 2),
        ("Down_Proj", 2),
        ("mlp", 6),
        ("model.layers.1", 7),
        ("layers.1.", 7),
        (r"model\.layers\.\d+\.self_attn\.[qk]_proj", 4),
        ("model.layers.0.mlp.up_proj.weight", 1),
        ("embed_tokens", 0),
        ("re:.*mlp.*", 6),
        ("re:.*1.self_attn.[qk]_proj$", 2),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_names_add_to_the_defaults(name, count, load):
    found = reasons(load(modules_to_not_convert=[name]))
    assert found.pop("lm_head") == "output head"
    assert list(found.values()) == ["in modules_to_not_convert"] * count


def test_layer_1_is_not_layer_11():
    stack = nn.ModuleDict({"layers": nn.ModuleList(nn.Linear(8, 8) for _ in range(12))})
    assert list(reasons(hf_w8a8.quantize(stack, W8A8Config("layers.1")))) == ["layers.1"]


def test_a_name_that_matches_nothing_warns(load):
    with pytest.warns(UserWarning, match="'dwon_proj' in `modules_to_not_convert` matches no module"):
        load(modules_to_not_convert=["dwon_proj"])


def test_nothing_to_quantize(load):
    with pytest.raises(ValueError, match=r"nothing to quantize.*14 x in modules_to_not_convert"):
        load(modules_to_not_convert=["layers"])
    with pytest.raises(ValueError, match=r"no nn\.Linear or Conv1D"):
        hf_w8a8.quantize(nn.Conv2d(3, 3, 1))


def test_experts_that_must_stay_float_are_reported_with_their_share():
    model = models.build("mixtral")
    for layer in model.model.layers:
        layer.mlp.experts.gain = nn.Parameter(torch.ones(1))
    # 288 KiB of experts, beside 48 KiB of embeddings and head and 26 KiB of attention, routers and norms.
    with pytest.warns(UserWarning, match=r"expert weights stay float. They are 80% of"):
        hf_w8a8.quantize(model)
    assert reasons(model)["model.layers.0.mlp.experts.down_proj"].endswith("is more than two products and a gate")


@pytest.mark.filterwarnings("error::UserWarning")
def test_experts_can_be_left_float_by_name(load):
    model = load("mixtral", modules_to_not_convert=["layers.1.mlp.experts"])
    assert [layer.mlp.experts.down_proj.dtype for layer in model.model.layers] == [torch.int8, torch.float32]


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("plain", "functional", "sets_dtype", "sets_device", "twin", "other_twin", "gate"):
            setattr(self, name, nn.Linear(8, 8))
        self.other_twin.weight = self.twin.weight
        self.experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.doubling = Doubling(8, 8)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
        self.attention = nn.MultiheadAttention(8, 2)

    @torch.no_grad()
    def forward(self, x):
        x = x.to(self.sets_device.weight.device, self.sets_dtype.weight.dtype)
        return F.linear(x, self.functional.weight) + self.experts[1].weight.sum()


def test_layers_that_int8_would_break_stay_float():
    assert reasons(hf_w8a8.quantize(Awkward())) == {
        "functional": "Awkward reads its weight directly",
        "sets_dtype": "Awkward reads its weight directly",
        "experts.1": "Awkward reads its weight directly",
        "twin": "tied weight",
        "other_twin": "tied weight",
        "gate": "router of a mixture of experts",
        "doubling": "Doubling is more than a plain product",
        "normed": "ParametrizedLinear is more than a plain product",
        "attention.out_proj": "MultiheadAttention reads its weight directly",
    }


def project_with(x, layer):
    return F.linear(x, layer.weight)


class Indirect(nn.Module):
    def __init__(self):
        super().__init__()
        for name in ("plain", "passed_on", "aliased", "to_function", "to_method", "twice_removed", "by_name"):
            setattr(self, name, nn.Linear(8, 8))
        self.looped, self.comprehended, self.tower = (nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(3))

    def look_up(self, x, table, then):
        return then(table.weight[:, x])

    def hand_over(self, x, layer):
        return project_with(x, layer=layer)

    def mean(self):
        return sum([layer.weight.mean() for layer in self.comprehended])

    def cast(self, x):
        return x.to(next(self.tower.parameters()).dtype)

    def forward(self, x):
        alias = self.aliased
        for _, layer in enumerate(self.looped):
            x = x @ layer.weight
        x = project_with(self.plain(x), self.to_function) @ alias.weight @ getattr(self, "by_name").weight  # noqa: B009
        return self.look_up(x, self.to_method, self.passed_on) + self.hand_over(x, self.twice_removed)


def test_weights_that_are_read_through_variables_and_helpers_stay_float():
    layers = hf_w8a8.summary(hf_w8a8.quantize(Indirect())).layers
    assert {layer.name for layer in layers if layer.quantized} == {"plain", "passed_on", "tower.1"}
    assert {layer.reason for layer in layers} == {None, "Indirect reads its weight directly"}


def test_a_weight_that_is_transposed_on_save_stays_float():
    from transformers.core_model_loading import Transpose, WeightConverter

    model = models.build()
    model._weight_conversions = [WeightConverter("o_kernel", "o_proj.weight", [Transpose(0, 1)])]
    found = reasons(hf_w8a8.quantize(model))
    assert found["model.layers.0.self_attn.o_proj"] == "the checkpoint stores it in another arrangement"
