"""The all-INT8 OPT decoder, against float64 simulations and the float model."""

import copy

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

import hf_w8a8
from hf_w8a8 import Int8Cache, W8A8Config
from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import decoders, models, opt
from tests.support.oracle import relative_error

pytestmark = pytest.mark.usefixtures("without_gradients")
each_variant = pytest.mark.parametrize("variant", opt.VARIANTS)
IDS = torch.randint(3, 90, (2, 37), generator=torch.Generator().manual_seed(7))


def assert_same_within_rounding(actual, expected):
    """A value next to a tie may get the other code, which moves the tokens after it by a percent or so."""
    errors = (actual.cpu().double() - expected.cpu()).norm(dim=-1) / expected.cpu().norm(dim=-1)
    assert errors.max() < 0.06 and errors.quantile(0.25) < 1e-5


@each_variant
@pytest.mark.parametrize("fuse", [True, False])
def test_it_equals_a_float64_simulation(variant, fuse, any_device, caplog):
    model = opt.quantized(variant, any_device, fuse=fuse)
    assert_same_within_rounding(model(IDS.to(any_device)).logits, opt.simulate(model, IDS))
    assert ("2 of 2" in hf_w8a8.summary(model).fusion) == fuse and "unfused" not in caplog.text


def test_it_is_closer_to_float_than_the_original_scheme(device):
    original = opt.build()
    expected = original(IDS).logits
    theirs = relative_error(opt.simulate_original(opt.export(original), original.config, IDS), expected)
    for dtype in (torch.float32, torch.float16):
        assert (
            relative_error(opt.quantized(device=device, dtype=dtype)(IDS.to(device)).logits, expected) < theirs < 0.15
        )
    # The outliers are real: without smoothing, even scales for each token do worse.
    assert (
        relative_error(hf_w8a8.quantize(original, W8A8Config(rotate=False, smooth=False))(IDS).logits, expected)
        > 2 * theirs
    )


@each_variant
def test_it_is_close_to_float(variant):
    assert relative_error(opt.quantized(variant)(IDS).logits, opt.build(variant)(IDS).logits) < 0.06


@pytest.mark.parametrize("options", [{"activations": "static"}, {"rotate": False}])
def test_other_settings_keep_float_attention(options):
    model = opt.build()
    hf_w8a8.quantize(model, W8A8Config(calibration=hf_w8a8.calibrate(model, opt.SAMPLES), **options))
    assert model(IDS, use_cache=True)[CACHE].layers[0].keys.dtype == torch.float32


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_left_padding_changes_nothing(attention, any_device):
    model = opt.quantized(device=any_device)
    model.set_attn_implementation(attention)
    ids, mask = IDS.to(any_device, copy=True), torch.ones_like(IDS, device=any_device)
    ids[0, :11] = mask[0, :11] = 0
    logits = model(ids, attention_mask=mask).logits
    assert logits.isfinite().all()
    assert_same_within_rounding(logits[:1, 11:], opt.simulate(model, IDS[:1, 11:]))
    assert_same_within_rounding(logits[1:], opt.simulate(model, IDS[1:]))


CACHES = {
    "dynamic": lambda config: DynamicCache(config=config),
    "static": lambda config: StaticCache(config, max_cache_len=50),
    "int8": Int8Cache,
}


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("fuse", [True, False])
def test_every_cache_holds_codes_and_changes_nothing(kind, fuse, any_device):
    model = opt.quantized(device=any_device, fuse=fuse)
    cache = CACHES[kind](model.config)
    pieces = [model(piece, **{CACHE: cache}).logits for piece in IDS.to(any_device).split([30, 1, 5, 1], 1)]
    assert_same_within_rounding(torch.cat(pieces, 1), opt.simulate(model, IDS))
    assert cache.layers[0].keys.dtype == cache.layers[1].values.dtype == torch.int8


@pytest.mark.parametrize(("variant", "padded"), [("pre_norm", False), ("post_norm", True), ("gelu", True)])
def test_generate_replays_graphs(variant, padded, kernel_device):
    ours = opt.quantized(variant, kernel_device)
    plain = copy.deepcopy(ours)
    switch_off(plain)
    inputs = decoders.prompt(ours, padded)
    decoders.assert_same(*(decoders.generate(model, inputs, 5) for model in (ours, plain)), tolerance=0.03)
    assert hf_w8a8.summary(ours).graphs == "1 captured"


@pytest.mark.parametrize("options", [{}, {"kv_cache": "int8"}])
def test_generate_gives_the_tokens_of_the_simulation(options, any_device):
    model = opt.quantized(device=any_device, **options)
    result = decoders.generate(model, decoders.prompt(model, padded=False), 5)
    assert_same_within_rounding(torch.stack(result.logits, 1), opt.simulate(model, result.sequences.cpu())[:, 8:-1])


def test_beam_search_reorders_the_codes(device):
    model = opt.quantized(device=device)
    cached, uncached = (decoders.generate(model, num_beams=3, use_cache=use) for use in (True, False))
    decoders.assert_same(cached, uncached, tolerance=0.03)


@each_variant
def test_loading_saving_and_reloading_agree(variant, device, tmp_path):
    opt.build(variant).save_pretrained(tmp_path / "float")
    config, ids = opt.all_int8(opt.build(variant)), IDS.to(device)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "float", quantization_config=config, device_map=device)
    assert torch.equal(loaded(ids).logits, opt.quantized(variant, device)(ids).logits)
    loaded.save_pretrained(tmp_path / "int8")
    again, info = AutoModelForCausalLM.from_pretrained(tmp_path / "int8", device_map=device, output_loading_info=True)
    assert not any(info.values()) and torch.equal(again(ids).logits, loaded(ids).logits)
    assert torch.equal(AutoModel.from_pretrained(tmp_path / "int8", device_map=device)(ids)[0], loaded.model(ids)[0])


def test_a_cast_leaves_the_scales_and_dequantize_undoes_it_all():
    model, expected = opt.quantized().to(torch.float16), opt.build()(IDS).logits
    assert {buffer.dtype for buffer in model.buffers()} == {torch.float32}
    assert relative_error(model(IDS).logits, expected) < 0.06
    model.dequantize(torch.float32)
    assert model.state_dict().keys() == opt.build().state_dict().keys()
    assert not any(isinstance(module, Int8Attention) for module in model.modules())
    assert relative_error(model(IDS).logits, expected) < 0.04


def test_a_block_that_is_partly_float_still_runs():
    for kept in ("layers.0.fc2", "layers.1.self_attn.k_proj", "layers.0.self_attn.out_proj"):
        model = opt.quantized(modules_to_not_convert=kept)
        assert relative_error(model(IDS).logits, opt.build()(IDS).logits) < 0.06


def test_attention_weights_and_gradients_are_those_of_the_float_model(device):
    results = []
    for model in (opt.quantized(device=device), opt.build().to(device)):
        model.set_attn_implementation("eager")
        weights = model(IDS.to(device), output_attentions=True).attentions[1]
        with torch.enable_grad():
            embedded = model.get_input_embeddings()(IDS.to(device)).detach().requires_grad_()
            model(inputs_embeds=embedded, labels=IDS.to(device)).loss.backward()
        results.append((weights, embedded.grad))
    assert all(relative_error(*pair) < bar for pair, bar in zip(zip(*results, strict=True), (0.06, 0.25), strict=True))


def test_it_compiles_into_one_graph():
    model = opt.quantized()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_within_rounding(compiled(IDS, use_cache=False).logits, opt.simulate(model, IDS))


def test_a_float_cache_is_refused():
    cache = opt.build()(IDS, use_cache=True)[CACHE]
    with pytest.raises(ValueError, match="keeps codes"):
        opt.quantized()(models.ids(2, 1), **{CACHE: cache})
