"""A sample of the sweep of architectures, the faults that it has found, and proof that it can find one."""

import pytest
import torch
from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

import hf_w8a8
from benchmarks.architectures import page, tiny, workers
from benchmarks.architectures.catalog import cases
from benchmarks.architectures.result import MATCHES, REFUSED, UNTESTED, WRONG, Result, append, read
from benchmarks.architectures.trial import TOLERANCE, try_case
from hf_w8a8.kv_cache.layer import GrowingLayer
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.quantizer import loading
from hf_w8a8.selection import rules

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize(
    "name",
    [
        "causal/deepseek_v3",  # latent attention and experts
        "causal/qwen3_next",  # a cache with more than keys and values
        "causal/dbrx",  # parts of its config refuse unknown keys
        "encoder/modernbert",
        "seq2seq/bart",
        "seq2seq/marian",  # its checkpoint leaves out the table of positions
        "image-text/qwen2_5_vl",
        "vision/swinv2",  # computes a buffer in the dtype of a layer's first parameter
        "base/layoutlmv3",  # hands a layer to a method that indexes its weight
    ],
)
def test_it_matches_its_float_model(name):
    result = try_case(cases()[name])
    assert result.outcome == MATCHES, result
    assert 0 < result.error < TOLERANCE and result.share > 0.2 and result.reached > 0.9
    assert result.generation == (MATCHES if name.startswith(("causal", "seq2seq", "image-text")) else None)


def test_a_model_that_generates_without_a_decoder_has_no_use_for_the_cache():
    model = tiny.build(cases()["speech/parakeet_ctc"]).model
    with pytest.warns(UserWarning, match="has no effect.*describes no decoder layers"):
        hf_w8a8.quantize(model, hf_w8a8.W8A8Config(kv_cache="int8"))
    assert hf_w8a8.summary(model).kv_cache == "float (its config describes no decoder layers)"


def test_a_model_without_linear_layers_is_refused():
    result = try_case(cases()["backbone/resnet"])
    assert (result.outcome, "it has no nn.Linear" in result.detail) == (REFUSED, True)


@pytest.mark.parametrize("outputs", [32, 256], ids=["keys and values", "gates"])
def test_a_wrong_layer_is_caught(outputs, monkeypatch):
    forward = W8A8Linear.forward
    monkeypatch.setattr(
        W8A8Linear, "forward", lambda self, x: forward(self, x).roll(int(self.out_features == outputs), -1)
    )
    result = try_case(cases()["causal/glm"])
    assert (result.outcome, "from the float model's" in result.detail) == (WRONG, True), result


def test_a_weight_that_is_read_directly_is_caught_however_little_it_matters(monkeypatch):
    monkeypatch.setattr(rules, "directly_read_layers", lambda model: {})
    monkeypatch.setattr(loading, "directly_read_layers", lambda model: {})
    forward = Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x) + 1e-5 * self.up_proj.weight[0, 0])
    result = try_case(cases()["causal/olmo2"])
    assert (result.outcome, "without calling the layer" in result.detail) == (WRONG, True), result


def test_a_wrong_cache_is_caught(monkeypatch):
    visible = GrowingLayer.visible_to
    monkeypatch.setattr(GrowingLayer, "visible_to", lambda *args: visible(*args)[::-1])
    result = try_case(cases()["causal/olmo2"])
    assert (result.outcome, "generation with the INT8 cache" in result.detail) == (WRONG, True), result


def test_a_checkpoint_with_int8_in_a_layer_that_is_read_loads_right(tmp_path, monkeypatch):
    model, inputs, *_ = tiny.build(cases()["vision/swinv2"])
    expected, buffers = tiny.run(model, inputs), dict(model.named_buffers())
    with monkeypatch.context() as patch:
        patch.setattr(rules, "directly_read_layers", lambda model: {})
        hf_w8a8.quantize(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path)
    assert all(torch.equal(loaded.get_buffer(name), buffer) for name, buffer in buffers.items())
    assert tiny.distance(tiny.run(loaded, inputs), expected) < TOLERANCE


@pytest.mark.parametrize(
    ("limits", "detail"), [((0, 6), "it ran for more than 0 s"), ((60, 0), "it took more than 0 GiB")]
)
def test_a_case_that_exceeds_a_limit_is_reported(limits, detail):
    (result,) = workers.results([cases()["causal/llama"]], 1, workers.Limits(*limits), "cpu", torch.float32)
    assert (result.outcome, result.detail) == (WRONG, detail)


def test_the_page_lists_each_model_once_by_its_latest_result(tmp_path):
    for result in (
        Result("causal/fast", WRONG, "before the fix"),
        Result("causal/fast", share=0.9, reached=1, fusion="2 of 2", structure="dense", generation=MATCHES),
        Result(
            "image-text/partial",
            share=0.25,
            reached=0.5,
            fusion="1 of 2 (1 x mlp is called as it is)",
            generation="fails in float",
        ),
        Result("vision/foreign", UNTESTED, "building it: ImportError: it requires the natten library"),
    ):
        append(tmp_path / "results", result)
    text = page.page([list(read(tmp_path / "results").values())])
    assert "| 2 | 0 | 1 | 0 |" in text and "| Dense | 1 | 1 (100%) | 1 |" in text and "before the fix" not in text
    assert all(
        part in text for part in ("\n**fast**\n", "\n*partial*°†‡ (25%)\n", "natten, which was not installed: vision")
    )
