"""Hybrids, latent attention, shared caches and sinks through `generate`, against transformers' own layers and cache."""

import copy
import itertools
from unittest import mock

import pytest
import torch
from transformers import (
    DynamicCache,
    GitConfig,
    GitForCausalLM,
    LogitsProcessorList,
    OpenAIGPTConfig,
    OpenAIGPTLMHeadModel,
)

import hf_w8a8
from hf_w8a8 import Int8Cache
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fusion.description import Delta, Latent, Mixture
from hf_w8a8.fusion.switch import fusion_of
from hf_w8a8.graphs import breaks
from hf_w8a8.graphs.cache import graphs_of
from tests.support import decoders, models, oracle
from tests.support.interpreter import INTERPRETED

pytestmark = pytest.mark.usefixtures("without_gradients")
# The absorbed form never rounds the latents, and so differs from the plain layers by one rounding's noise.
LATENT = ("deepseek_v3", "glm4_moe_lite", "mistral4")
ONE_OF_EACH = ["qwen3_5", "gemma4", "gpt_oss", "deepseek_v3", "nemotron_h", "falcon_h1", "gpt_neo"]


def gpu_only(families, *but):
    """The interpreter takes seconds for each step."""
    return [each for each in families if each in but or not INTERPRETED]


def forced(model, inputs=None, tokens=4, **options):
    """It stays in our loop, and no tie can part two runs."""
    return decoders.generate(model, inputs, tokens, sequence_bias=[[[7], 1e4]], **options)


def assert_close(actual, expected, tolerance=0.04):
    """By the median row, since a token that is routed to another expert changes its own a lot."""
    rows = zip(torch.cat(actual.logits), torch.cat(expected.logits), strict=True)
    errors = sorted(oracle.relative_error(*pair) for pair in rows)
    assert errors[len(errors) * 2 // 3] < tolerance and errors[-1] < 0.5


@pytest.mark.parametrize("family", decoders.RECENT)
def test_on_the_cpu_every_layer_is_fused_and_gives_the_same(family, monkeypatch):
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)
    ours, plain = decoders.pair(family)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain), 1e-5)
    layers = ours.config.num_hidden_layers
    assert hf_w8a8.summary(ours).fusion == f"{layers} of {layers}"
    bodies = [
        branch.body
        for layer in ours.model.layers
        for proof in fusion_of(layer).proofs.values()
        for branch in proof.description.branches
    ]
    assert any(isinstance(body, Delta) for body in bodies) == family.startswith("qwen3")
    assert any(isinstance(body, Latent) for body in bodies) == (family in LATENT)
    assert all(body.router.routing or family == "gemma4_moe" for body in bodies if isinstance(body, Mixture))


def test_a_layer_that_is_no_sum_of_branches_has_its_attention_and_mlp_fused(monkeypatch):
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)
    ours, plain = decoders.pair("gemma3n")
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain), 1e-5)
    fusion = hf_w8a8.summary(ours).fusion
    assert fusion.startswith("0 of 4") and all(
        f"4 x {part} is fused by itself" in fusion for part in ("self_attn", "mlp")
    )


@pytest.mark.parametrize("family", decoders.RECENT)
def test_a_saved_model_follows_its_float_original(family, device, tmp_path):
    original = decoders.build(family).to(device)
    original.save_pretrained(tmp_path / "float")
    load = type(original).from_pretrained
    ours = load(tmp_path / "float", quantization_config=hf_w8a8.W8A8Config(), device_map=device)
    ours.save_pretrained(tmp_path / "int8")
    assert_close(result := forced(ours), forced(original), 0.1)
    assert torch.equal(torch.cat(forced(load(tmp_path / "int8", device_map=device)).logits), torch.cat(result.logits))


@pytest.mark.parametrize(
    "family", gpu_only(decoders.RECENT | decoders.UNFUSED, *ONE_OF_EACH, "qwen3_next", "gemma3n", "llama4")
)
def test_a_padded_batch_decodes_from_a_graph(family, kernel_device):
    ours, plain = decoders.pair(family, kernel_device)
    # The plain layers of this one send two tokens to other experts than its float model does.
    reference = decoders.build(family).to(kernel_device) if family == "mistral4" else plain
    assert_close(forced(ours, tokens=3), forced(reference, tokens=3), 0.06 if family == "mistral4" else 0.04)
    assert hf_w8a8.summary(ours).graphs == "1 captured"
    (key,) = graphs_of(ours).captured
    assert bool(key.form[-1]) == (family in ("deepseek_v2", "gpt_neo", "bloom", "llama4"))


@pytest.mark.gpu
@pytest.mark.parametrize("family", decoders.RECENT)
def test_in_16_bits_fused_is_as_close_to_float_as_unfused(family):
    exact, ids = decoders.build(family).bfloat16().to("cuda", torch.float32), models.ids(8, 80).cuda()
    pair = decoders.pair(family, "cuda", dtype=torch.bfloat16)
    fused, unfused = ((model(ids).logits - exact(ids).logits).norm(dim=-1).median() for model in pair)
    assert fused <= 1.15 * unfused
    assert hf_w8a8.summary(pair[0]).prompt_graphs == "captured on second use"


@pytest.mark.parametrize("family", gpu_only(decoders.RECENT, "qwen3_5"))
def test_prompts_and_turns_come_from_graphs_and_leave_out_their_padding(family, kernel_device):
    ours, plain = decoders.pair(family, kernel_device)
    ids = models.ids(1, 22).to(kernel_device)
    for _ in range(2):
        caches = [DynamicCache(config=model.config) for model in (ours, plain)]
        for part in ids.split([11, 10, 1], 1):
            actual, expected = (
                model(part, **{CACHE: cache}).logits[0] for model, cache in zip((ours, plain), caches, strict=True)
            )
            assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.04 or (
                family in LATENT and len(actual) == 1
            )
    assert graphs_of(ours).count("prefill") == 2 and graphs_of(ours).count("decode") == 1


@pytest.mark.parametrize("family", gpu_only(ONE_OF_EACH, "qwen3_5", "falcon_h1"))
def test_a_step_that_ran_ahead_leaves_nothing_in_the_cache(family, kernel_device):
    """Our loop starts a step before it knows that the token before it was the last."""
    results = []
    for model in decoders.pair(family, kernel_device):
        first = forced(model, decoders.prompt(model, padded=False), 6, eos_token_id=7, min_new_tokens=2)
        assert first.sequences.shape[1] == 12 and first[CACHE].get_seq_length() == 11
        turn = torch.cat([first.sequences, models.ids(2, 2).to(kernel_device)], 1)
        results.append(
            forced(
                model,
                {"input_ids": turn, "attention_mask": torch.ones_like(turn)},
                2,
                cache=copy.deepcopy(first[CACHE]),
            )
        )
    assert_close(*results)


@pytest.mark.parametrize("family", gpu_only(ONE_OF_EACH, "qwen3_5"))
def test_beams_take_their_states_along(family, kernel_device):
    def in_turns(ids, scores):
        """Two beams that change places at each step."""
        wanted = torch.tensor([[0.0, -9], [1, -9]] if ids.shape[1] > 9 else [[0, -0.5]] * 2)
        return torch.nn.functional.pad(wanted.to(scores), (7, scores.shape[1] - 9), value=-1e4)

    pair, options = (
        decoders.pair(family, kernel_device),
        {"num_beams": 2, "logits_processor": LogitsProcessorList([in_turns])},
    )
    assert_close(
        *(decoders.generate(model, {"input_ids": models.ids(1, 9).to(kernel_device)}, 4, **options) for model in pair)
    )
    assert graphs_of(pair[0]).count("decode") == 1


@pytest.mark.parametrize("family", gpu_only(ONE_OF_EACH, "gemma4", "gpt_neo"))
def test_the_int8_cache_serves_the_attention_layers(family, any_device):
    ours, plain = decoders.pair(family, any_device, kv_cache="int8")
    result = forced(ours, tokens=3)
    assert_close(result, forced(plain, tokens=3), 0.08)
    assert type(result[CACHE]) is Int8Cache and all(layer.int8 for layer in result[CACHE].key_layers)
    assert hf_w8a8.summary(ours).kv_cache == "INT8"
    assert graphs_of(ours).count("decode") == (INTERPRETED or any_device == "cuda")


def test_a_padded_step_goes_on_in_a_wider_graph(kernel_device, monkeypatch):
    monkeypatch.setattr("hf_w8a8.generation.spans.MIN_SPAN", 4)
    ours, plain = decoders.pair("gpt_neo", kernel_device)
    inputs = {"input_ids": models.ids(1, 3).to(kernel_device)}
    assert_close(forced(ours, inputs, 8), forced(plain, inputs, 8))
    assert [key.form[-1] for key in graphs_of(ours).captured] == [8, 16]


@pytest.mark.parametrize(("family", "remark"), [("xglm", "PositionalEmbedding run from Python"), ("mpt", "1 captured")])
def test_a_graph_breaks_around_work_on_the_host(family, remark, kernel_device):
    ours, plain = decoders.pair(family, kernel_device)
    assert_close(forced(ours), forced(plain), 1e-3)
    assert hf_w8a8.summary(ours).graphs.endswith(remark)
    assert not any("forward" in vars(module) for module in ours.modules())


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_sparse_attention_chooses_the_same_tokens_in_a_padded_step(options, kernel_device):
    ours, plain = decoders.pair("sparse", kernel_device)
    assert_close(forced(ours, **options), forced(plain, **options), 0.02)
    assert graphs_of(ours).count("decode") == hasattr(DynamicCache, "update_indexer")  # newer releases compress them


def test_a_loop_over_experts_follows_each_steps_choice(kernel_device):
    ours, plain = decoders.pair("aria", kernel_device)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain), 0.04)
    assert graphs_of(ours).count("decode") == 1


def test_a_step_that_would_take_another_branch_is_run_plainly(kernel_device):
    """MPT asks whether its sequence is longer than its table of biases."""
    (ours, plain), calls = decoders.pair("mpt", kernel_device), itertools.count()
    check = breaks._check
    with mock.patch.object(breaks, "_check", lambda question, was: check(question, was != (next(calls) >= 4))):
        assert_close(forced(ours, tokens=6), forced(plain, tokens=6), 1e-3)
    assert "takes another branch" in hf_w8a8.summary(ours).graphs


def test_a_model_without_a_cache_says_that_it_has_no_graph(kernel_device):
    config = OpenAIGPTConfig(vocab_size=96, n_embd=32, n_layer=1, n_head=2)
    model = hf_w8a8.quantize(OpenAIGPTLMHeadModel(config).eval().to(kernel_device))
    model.generate(models.ids(1, 3).to(kernel_device), max_new_tokens=5)
    assert hf_w8a8.summary(model).graphs.startswith("none")


@pytest.mark.parametrize("smooth", [False, True])
def test_the_experts_of_llama_4_are_int8(smooth, any_device, tmp_path):
    original, ids = decoders.build("llama4").to(any_device), models.ids(2, 9).to(any_device)
    original.save_pretrained(tmp_path / "float")
    load, config = type(original).from_pretrained, hf_w8a8.W8A8Config(smooth=smooth)
    ours = load(tmp_path / "float", quantization_config=config, device_map=any_device)
    block, own = (model.model.layers[0].feed_forward for model in (ours, original))
    assert block.experts.gate_up_proj.dtype == block.experts.down_proj.dtype == torch.int8
    assert ("input_divisor" in block.experts._buffers) == smooth
    x = torch.randn(4 * 5, original.config.hidden_size).to(ids.device) * (torch.arange(20).to(ids) % 3 > 0)[:, None]
    assert oracle.relative_error(block.experts(x), own.experts(x)) < 0.03
    ours.save_pretrained(tmp_path / "int8")
    assert torch.equal(load(tmp_path / "int8", device_map=any_device)(ids).logits, ours(ids).logits)
    assert oracle.relative_error(ours.dequantize().model.layers[0].feed_forward.experts(x), own.experts(x)) < 0.03


def test_a_model_that_shifts_its_mask_gives_what_its_plain_steps_do(kernel_device):
    torch.manual_seed(0)
    config = GitConfig(**decoders.MULTI_HEAD, intermediate_size=100, vision_config=models.IMAGES)
    ours, plain = decoders.pair(model=GitForCausalLM(config).eval(), device=kernel_device)
    ids = models.ids(2, 9).to(kernel_device)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [3]])).to(ids)}
    assert_close(forced(ours, inputs), forced(plain, inputs), 0.01)


def test_a_model_that_padding_would_change_gets_no_graph(kernel_device, monkeypatch):
    ours, plain = decoders.pair("gpt_neo", kernel_device)
    monkeypatch.setattr("hf_w8a8.graphs.passes.StandInCache.get_query_offset", lambda *args: 0)
    assert_close(forced(ours), forced(plain))
    assert "gives other logits than its plain step" in hf_w8a8.summary(ours).graphs


@pytest.mark.parametrize(
    ("family", "path", "setting", "value"),
    [
        ("qwen3_5", "0.linear_attn", "activation", "gelu"),
        ("qwen3_5", "0.linear_attn.norm", "variance_epsilon", 0.5),
        ("gpt_oss", "0.mlp.experts", "limit", 0.2),
        ("gpt_oss", "1.mlp.router", "top_k", 3),
        ("deepseek_v3", "1.mlp.gate", "routed_scaling_factor", 9.0),
        ("deepseek_v3", "0.self_attn", "scaling", 1.5),
        ("gemma4", "0.self_attn.v_norm", "with_scale", None),
    ],
)
def test_a_changed_setting_takes_effect(family, path, setting, value, any_device):
    ours, plain = decoders.pair(family, any_device)
    ids = models.ids(1, 4).to(any_device)
    before = ours(ids).logits
    for model in (ours, plain):
        module = model.model.layers.get_submodule(path)
        if value is None:
            module.weight = torch.nn.Parameter(torch.full((16,), -2.0, device=any_device))
        setattr(module, setting, value or True)
    expected = plain(ids).logits
    assert oracle.relative_error(ours(ids).logits, expected) < 0.3 * oracle.relative_error(before, expected)
