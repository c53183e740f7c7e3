"""Text encoders against their float models and against transformers' own layers, at masked positions too."""

import gc
import weakref

import pytest
import torch

import hf_w8a8
from hf_w8a8.attention import interface, kernels
from hf_w8a8.attention.problem import Dense
from hf_w8a8.fusion.switch import fusion_of
from hf_w8a8.graphs import text_encoder
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.ops import cpu
from tests.support import decoders
from tests.support.interpreter import INTERPRETED
from tests.support.text_encoders import ENCODERS, batch, build, pair, state, worst_row

pytestmark = pytest.mark.usefixtures("without_gradients")
TIE = 0.02  # what a few values next to ties can move a row by
UNLIKE = ["bert", "mpnet", "modernbert", "t5", "siglip", "qwen3"]


@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", ENCODERS)
def test_on_the_cpu_every_layer_is_fused_and_follows_the_float_model(family, attention, monkeypatch):
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)
    if cpu.instruction_sets():  # so that no other backend can serve
        monkeypatch.setitem(interface.BACKENDS, Dense, (kernels.on_the_cpu,))
    (ours, plain), original = pair(family, attention=attention), build(family, attention)
    for inputs in (batch("cpu"), {"input_ids": batch("cpu", 1, 20)["input_ids"]}):
        outputs = ours(**inputs, output_hidden_states=True)
        assert worst_row(outputs, plain(**inputs, output_hidden_states=True)) < TIE
        assert 0 < worst_row(outputs, original(**inputs, output_hidden_states=True)) < 0.1
    assert hf_w8a8.summary(ours).fusion.startswith("2 of 2")


def test_t5_hands_its_position_bias_to_fused_attention():
    ours, _ = pair("t5")
    ours(**batch("cpu"))
    assert "1 x layer.0.SelfAttention is called as it is" in hf_w8a8.summary(ours).fusion  # the first computes it


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_t5_in_float16_keeps_its_stream_in_float32(attention, any_device, tmp_path):
    original = build("t5").to(any_device)
    for block in original.encoder.block:  # as in the published models, the stream passes float16's range
        block.layer[-1].DenseReluDense.wo.weight *= 1e6
    original.save_pretrained(tmp_path)
    options = {"dtype": torch.float16, "device_map": any_device, "attn_implementation": attention}
    ours = type(original).from_pretrained(tmp_path, quantization_config=hf_w8a8.W8A8Config(), **options)
    assert worst_row(ours(**batch(any_device)), original(**batch(any_device))) < 0.1


def test_a_decoders_stack_that_fills_a_cache_keeps_the_bits_of_its_own_code():
    assert torch.equal(*(model(**batch("cpu"), use_cache=True)[0] for model in pair("qwen3")))


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_a_row_without_tokens_keeps_the_float_models_values(family, any_device):
    ours, plain = pair(family, any_device)
    inputs = batch(any_device)
    inputs["attention_mask"][0] = 0
    assert all(worst_row(ours(**inputs), plain(**inputs)) < TIE for _ in range(2))


@pytest.mark.parametrize("family", UNLIKE if INTERPRETED else ENCODERS)
def test_one_graph_serves_a_bucket_and_leaves_earlier_results_alone(family, kernel_device, monkeypatch):
    monkeypatch.setattr("hf_w8a8.graphs.cache.log_once", pytest.fail)
    monkeypatch.setattr(text_encoder, "bucket", lambda count: count + -count % 3)
    ours, plain = pair(family, kernel_device)
    assert state(ours) == "captured on second use"
    lengths = [11] * 3 if family in ("clip", "siglip") else [11, 11, 7]
    calls = [batch(kernel_device, rows, length, rows) for rows, length in zip([2, 2, 3], lengths, strict=True)]
    results = [ours(**inputs) for inputs in calls]
    assert state(ours) == "1 captured"
    assert worst_row(results[1], results[0]) == 0
    assert all(worst_row(result, plain(**inputs)) < TIE for result, inputs in zip(results, calls, strict=True))


@pytest.mark.parametrize("family", ["modernbert", "qwen3"])
def test_eager_attention_keeps_what_a_query_gets_that_sees_no_key(family, kernel_device):
    ours, plain = pair(family, kernel_device, "eager")
    inputs = batch(kernel_device)
    assert all(worst_row(ours(**inputs), plain(**inputs)) < TIE for _ in range(2))
    assert state(ours) == "1 captured"


def test_other_forms_of_call_get_their_own_graphs(kernel_device):
    ours, plain = pair("bert", kernel_device)
    ids, mask = batch(kernel_device, 1, 5).values()
    for args, options in [((ids, mask, mask), {"output_hidden_states": True}), ((ids,), {"return_dict": False})]:
        assert all(worst_row(ours(*args, **options), plain(*args, **options)) < TIE for _ in range(3))
    assert state(ours) == "2 captured"


def test_a_length_whose_bucket_has_no_positions_is_not_padded(kernel_device):
    ours, plain = pair("roberta", kernel_device)
    inputs = {"input_ids": torch.full((1, 38), 5, device=kernel_device)}
    assert all(worst_row(ours(**inputs), plain(**inputs)) < TIE for _ in range(2))
    assert state(ours) == "1 captured"


@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("bert", lambda ids: {"position_ids": torch.zeros_like(ids)}, "the call takes position_ids"),
        ("qwen3", lambda ids: {"use_cache": True}, "it returns a KV cache"),
    ],
)
def test_a_call_that_padding_would_change_runs_plainly_and_says_so(family, options, reason, kernel_device):
    ours, plain = pair(family, kernel_device)
    ids = batch(kernel_device, 1, 5)["input_ids"]
    assert all(worst_row(ours(ids, **options(ids))[0], plain(ids, **options(ids))[0]) < TIE for _ in range(2))
    assert reason in state(ours)


def test_a_hook_sees_no_padding_and_a_new_weight_takes_effect(kernel_device):
    (ours, plain), inputs, shapes = pair("bert", kernel_device), batch(kernel_device, 1, 5), []
    with ours.embeddings.register_forward_hook(lambda _, __, out: shapes.append(out.shape[1])):
        ours(**inputs), ours(**inputs)
    assert shapes == [5, 5]
    ours(**inputs), ours(**inputs)
    assert graphs_of(ours).count("encoder") == 1
    for model in (ours, plain):
        model.embeddings.LayerNorm.weight = torch.nn.Parameter(-model.embeddings.LayerNorm.weight)
    assert worst_row(ours(**inputs), plain(**inputs)) < TIE


def test_a_move_that_moves_nothing_keeps_the_graphs_and_the_bound_layers(kernel_device):
    """sentence-transformers makes one for each query."""
    ours, inputs = pair("bert", kernel_device)[0], batch(kernel_device, 1, 5)
    for _ in range(2):
        ours.to(kernel_device).eval()(**inputs)
    ours.to(kernel_device).eval()
    assert graphs_of(ours).count("encoder") == 1 and fusion_of(ours.encoder.layer[0]).bindings
    ours.to("meta")
    assert graphs_of(ours).count("encoder") == 0 and not fusion_of(ours.encoder.layer[0]).bindings


def test_the_stack_of_a_model_that_generates_is_no_text_encoder():
    assert state(decoders.pair()[0]) is None


def test_a_deleted_model_whose_parts_are_fused_is_freed_at_once():
    ours = decoders.pair("gemma3n")[0]
    ours(batch("cpu")["input_ids"])
    gc.collect()
    weight = weakref.ref(ours.model.layers[0].self_attn.q_proj.weight_scale)
    gc.disable()
    try:
        del ours
        assert weight() is None
    finally:
        gc.enable()
