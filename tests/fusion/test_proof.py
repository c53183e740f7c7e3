"""A layer is fused only as far as its own code bears out. Changes that a release might make are planted here."""

import copy
import inspect
import re
import textwrap

import pytest
import torch
import transformers as t
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.granite import modeling_granite as granite
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.mixtral import modeling_mixtral as mixtral
from transformers.models.siglip import modeling_siglip as siglip

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion import switch
from tests.support import decoders, models, towers

pytestmark = pytest.mark.usefixtures("without_gradients")


def edit(monkeypatch, function, old, new):
    """As a release would: the function's own code changes, and nothing wraps it."""
    function = inspect.unwrap(function)
    source = textwrap.dedent(inspect.getsource(function))
    source, count = re.subn(old, new, source[source.index("def ") :])
    assert count
    exec(source, function.__globals__, names := {})
    monkeypatch.setattr(function, "__code__", names[function.__name__].__code__)


def description_of(layer):
    fusion = switch.fusion_of(layer)
    return fusion.proved(layer, fusion.form)[0]


def assert_same_bits(ours, plain):
    assert torch.equal(*(torch.cat(decoders.generate(model).logits) for model in (ours, plain)))


LAYER, ATTENTION = llama.LlamaDecoderLayer.forward, llama.LlamaAttention.forward
SUM, ANGLES = r"residual \+ hidden_states", "cos, sin = position_embeddings"
ALL, NONE, NO_ATTENTION = "2 of 2$", "0 of 2", r"2 of 2 \(2 x self_attn is called as it is\)"


def before_rope(statement):
    return ANGLES, f"{statement}; {ANGLES}"


def before_attention(statement):
    return r"attn_output, attn_weights = ", rf"{statement}; \g<0>"


# The family, the function, what becomes what in it, and what `summary` must then say.
PLANTED = {
    "residual factor": ("llama", LAYER, SUM, "residual + 0.999 * hidden_states", ALL),
    "factor of one layer": ("llama", LAYER, SUM, "residual + hidden_states / (1 + self.self_attn.layer_idx)", ALL),
    "shift": ("llama", LAYER, SUM, "residual + hidden_states + 0.01", NONE),
    "far clamp": ("llama", LAYER, "return hidden_states", "return hidden_states.clamp(-1e4, 1e4)", NONE),
    "state": ("llama", LAYER, "return hidden_states", "self.last = 1; return hidden_states", NONE),
    "inferred family": ("granite", granite.GraniteDecoderLayer.forward, r"residual \+", "residual * residual +", NONE),
    "swapped angles": ("llama", ATTENTION, ANGLES, "sin, cos = position_embeddings", NO_ATTENTION),
    "other keys in the cache": ("llama", ATTENTION, r"key_states, cos, sin\)", "key_states, -cos, -sin)", NO_ATTENTION),
    "far clamp of values": (
        "llama",
        ATTENTION,
        *before_rope("value_states = value_states.clamp(max=1e4)"),
        NO_ATTENTION,
    ),
    "far positions": (
        *("llama", ATTENTION),
        *before_rope("query_states = query_states * (1 + kwargs['position_ids'][:, None, :, None] // 2**15)"),
        NO_ATTENTION,
    ),
    "long caches": (
        *("llama", ATTENTION),
        *before_rope(
            f"key_states = key_states * (2 if {CACHE} is not None and {CACHE}.get_seq_length() > 9999 else 1)"
        ),
        NO_ATTENTION,
    ),
    "steps alone": (
        "llama",
        ATTENTION,
        *before_rope("key_states = key_states * (1 + (input_shape[1] == 1))"),
        NO_ATTENTION,
    ),
    "sdpa alone": (
        *("llama", ATTENTION),
        *before_rope("value_states = value_states + (self.config._attn_implementation == 'sdpa')"),
        NO_ATTENTION,
    ),
    "window by slicing": (
        *("llama", ATTENTION),
        *before_attention("key_states, value_states = key_states[:, :, -4096:], value_states[:, :, -4096:]"),
        NO_ATTENTION,
    ),
    "sinks": ("llama", ATTENTION, "scaling=self.scaling,", "scaling=self.scaling, sinks=2.0,", NO_ATTENTION),
    "other scaling": ("llama", ATTENTION, "scaling=self.scaling", "scaling=self.scaling * 1.01", ALL),
    "eager cap": ("gemma2", gemma2.eager_attention_forward, r"torch.tanh\(", "torch.atan(", NO_ATTENTION),
    "gate": ("llama", llama.LlamaMLP.forward, r"\* self.up_proj", "+ self.up_proj", r"2 of 2 \(2 x mlp is called"),
    "eps": (
        "llama",
        llama.LlamaRMSNorm.forward,
        "self.variance_epsilon",
        "2 * self.variance_epsilon",
        ".*layernorm is called",
    ),
    "router": (
        "mixtral",
        mixtral.MixtralTopKRouter.forward,
        "/= router_top_value.sum",
        "*= router_top_value.sum",
        "2 of 2",  # the router itself is called
    ),
}


@pytest.mark.parametrize("change", PLANTED)
def test_a_planted_change_takes_effect(change, monkeypatch, caplog):
    family, *planted, expected = PLANTED[change]
    edit(monkeypatch, *planted)
    log_once.cache_clear()
    ours, plain = decoders.pair(family)
    assert re.match(expected, hf_w8a8.summary(ours).fusion)
    assert_same_bits(ours, plain)
    assert re.match(expected, hf_w8a8.summary(ours).fusion)
    assert caplog.text.count("runs unfused") == (expected == NONE)


def test_a_planted_window_reaches_the_attention_function(monkeypatch):
    edit(monkeypatch, mistral.MistralAttention.forward, r"sliding_window=getattr\(.*\)", "sliding_window=4000")
    layer = decoders.pair("mistral")[0].model.layers[0]
    assert description_of(layer).branches[0].body.options["sliding_window"] == 4000


def test_a_change_for_one_dtype_counts_in_that_one(monkeypatch):
    clamped = "return hidden_states.clamp(-0.5, 0.5) if hidden_states.dtype == torch.float16 else hidden_states"
    edit(monkeypatch, LAYER, "return hidden_states", clamped)
    assert hf_w8a8.summary(decoders.pair()[0]).fusion == "2 of 2"
    ours, plain = decoders.pair(dtype=torch.float16)
    assert_same_bits(ours, plain)
    assert hf_w8a8.summary(ours).fusion.startswith("0 of 2")


def test_a_tower_is_proved_too(monkeypatch):
    edit(monkeypatch, siglip.SiglipEncoderLayer.forward, SUM, "residual - hidden_states.abs()")
    ours, plain = towers.pair("siglip", "cpu")
    assert torch.equal(*(towers.tensors_of(model(**towers.inputs(ours))) for model in (ours, plain)))
    assert hf_w8a8.summary(ours).fusion.startswith("0 of 2")


SETTINGS = {
    "factor": ("granite", lambda model: setattr(model.model.layers[1], "residual_multiplier", 0.9)),
    "scaling": ("llama", lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.5)),
    "no RoPE": ("smollm3", lambda model: setattr(model.model.layers[0].self_attn, "use_rope", 0)),
    "entry of the config": ("falcon", lambda model: setattr(model.config, "hidden_dropout", 0.5)),
    "order of the norms": ("opt", lambda model: setattr(model.model.decoder.layers[0], "do_layer_norm_before", False)),
    "activation": ("llama", lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.GELU("tanh"))),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_that_changes_after_loading_is_proved_anew(setting, monkeypatch):
    family, change = SETTINGS[setting]
    ours, plain = decoders.pair(family)
    proofs, prove = [], switch.prove
    monkeypatch.setattr(switch, "prove", lambda *args: proofs.append(1) or prove(*args))
    decoders.generate(ours)
    assert not proofs
    change(ours), change(plain)
    decoders.assert_same(decoders.generate(ours), decoders.generate(plain))
    assert proofs and hf_w8a8.summary(ours).fusion == "2 of 2"


def test_a_proof_leaves_no_trace_and_needs_no_weights():
    model = decoders.build("olmo2")
    state, settings = (
        torch.get_rng_state(),
        [dict(vars(module)) for module in model.model.layers[0].self_attn.children()],
    )
    ours = hf_w8a8.quantize(model)
    assert torch.equal(torch.get_rng_state(), state) and not any(module._forward_hooks for module in ours.modules())
    assert vars(ours.model.layers[0].self_attn.q_norm).keys() == settings[-2].keys()
    layer = copy.deepcopy(ours).to("meta").model.layers[0]
    assert description_of(layer).called is None


def test_a_called_body_may_have_hooks():
    ours, plain = decoders.pair("persimmon")
    for model in (ours, plain):
        model.model.layers[0].self_attn.dense.register_forward_hook(lambda module, inputs, output: -output)
    assert_same_bits(ours, plain)
    assert hf_w8a8.summary(ours).fusion == "2 of 2 (2 x self_attn is called as it is)"


def test_a_decoder_with_cross_attention_calls_that_alone():
    sizes = {"d_model": 64, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "encoder_layers": 1, "decoder_layers": 1}
    config = t.BartConfig(**sizes, encoder_attention_heads=2, decoder_attention_heads=2, init_std=0.12, **models.TOKENS)
    ours, plain = decoders.pair(model=t.BartForConditionalGeneration(config).eval())
    assert_same_bits(ours, plain)
    assert hf_w8a8.summary(ours).fusion == "2 of 2 (1 x encoder_attn is called as it is)"


def test_a_users_own_layer_is_never_inferred():
    class Counting(llama.LlamaDecoderLayer):
        pass

    model = decoders.build()
    model.model.layers[0].__class__ = Counting
    assert type(hf_w8a8.quantize(model).model.layers[0]) is Counting


def test_a_layer_that_failed_at_load_is_not_said_to_be_fused_later(monkeypatch):
    with monkeypatch.context() as patch:
        edit(patch, LAYER, SUM, "residual + hidden_states + 1")
        ours = decoders.pair()[0]
    assert hf_w8a8.summary(copy.deepcopy(ours)).fusion.startswith("0 of 2")


def test_a_window_that_sdpa_ignores_is_ignored_by_our_kernel(kernel_device, monkeypatch):
    edit(monkeypatch, ATTENTION, "scaling=self.scaling,", "scaling=self.scaling, sliding_window=2,")
    ours, plain = decoders.pair(device=kernel_device)
    decoders.assert_same(decoders.generate(ours, tokens=3), decoders.generate(plain, tokens=3))
    result = hf_w8a8.summary(ours)
    assert result.fusion == "2 of 2" and "another window than its cache" in result.graphs
