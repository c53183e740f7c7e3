"""The family's decoders against transformers' Llama, and Partial LoRA on each path."""

import copy

import pytest
import torch
import transformers

import hf_w8a8
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.layers.partial_lora import ImageTokens
from hf_w8a8.quantizer.fast_paths import switch_off
from tests.support import decoders, internlm, models, oracle
from tests.support.backends import each_dtype
from tests.support.internlm import edited, load

pytestmark = pytest.mark.usefixtures("without_gradients")
NAMES = {
    "attention.wo": "self_attn.o_proj",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
NAMES |= {"feed_forward.w1": "mlp.gate_proj", "feed_forward.w3": "mlp.up_proj", "feed_forward.w2": "mlp.down_proj"}
NAMES |= {"tok_embeddings": "embed_tokens", "output": "lm_head"}


def as_llama(model, rope, wqkv_scaling=None):
    """With a scaling, the low-rank branches are merged in, so that every token counts as an image's."""
    sizes = {name: internlm.SECOND[name] for name in (*list(internlm.TEXT)[:5], "num_key_value_heads")}
    config = transformers.LlamaConfig(**sizes, rope_parameters=rope | {"rope_theta": 100}, max_position_embeddings=8)
    tensors, renamed = model.state_dict(), {}
    for name, tensor in tensors.items():
        if (down := tensors.get(name.replace("weight", "Plora_A.weight"))) is not None and "_GN" not in name:
            scaling = (wqkv_scaling if "wqkv" in name else 1) if wqkv_scaling else 0
            tensor = tensor + scaling * tensors[name.replace("weight", "Plora_B.weight")] @ down
        if name.endswith("wqkv.weight"):
            for letter, heads in zip("qkv", tensor.view(2, 4, 16, 64).split([2, 1, 1], 1), strict=True):
                renamed[name.replace("attention.wqkv", f"self_attn.{letter}_proj")] = heads.reshape(-1, 64)
        for old, new in NAMES.items():
            name = name.replace(old, new)
        renamed[name] = tensor
    llama = transformers.LlamaForCausalLM(config).eval()
    assert not llama.load_state_dict(renamed, strict=False).missing_keys
    return llama


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("scaling", [None, "linear", "dynamic"])
def test_internlm2_is_llama_in_another_arrangement(folder_of, scaling, attention):
    fields = {"rope_scaling": scaling and {"type": scaling, "factor": 3}, "max_position_embeddings": 8}
    model = load(folder_of("internlm2"), attn_implementation=attention, **fields)
    llama = as_llama(model, {"rope_type": scaling, "factor": 3.0} if scaling else {"rope_type": "default"})
    decoders.assert_same(decoders.generate(model), decoders.generate(llama), tolerance=1e-5)


def test_rotary_settings_as_transformers_5_saves_them(folder_of, tmp_path):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 7.0}
    model = load(edited(folder_of("internlm2"), tmp_path / "new", rope_parameters=rope))
    assert model.config.rope == ("linear", 7, 2)


def test_going_past_the_first_internlms_length_is_logged(folder_of, monkeypatch):
    messages = []
    monkeypatch.setattr("hf_w8a8.remote_code.internlm.internlm.log_once", messages.append)
    model = load(folder_of("internlm"), max_position_embeddings=10)
    decoders.generate(model, tokens=2)
    assert not messages
    decoders.generate(model, tokens=3)
    assert "trained length" in messages[0]


@pytest.mark.parametrize(("kind", "wqkv_scaling"), [("vl", 1), ("4khd", 2)])
def test_image_tokens_see_the_merged_weights_and_text_the_plain_ones(folder_of, kind, wqkv_scaling):
    model, embeds, everywhere = load(folder_of(kind)), models.floats(2, 7, 64), torch.ones(2, 7, dtype=torch.bool)
    for mask, scaling in ((everywhere, wqkv_scaling), (~everywhere, None), (None, None)):
        expected = as_llama(model, {"rope_type": "default"}, scaling)(inputs_embeds=embeds).logits
        assert oracle.relative_error(model(inputs_embeds=embeds, im_mask=mask).logits, expected) < 1e-5


@pytest.mark.parametrize("seed", range(8))
def test_any_mask_selects_its_tokens(folder_of, seed):
    torch.manual_seed(seed)
    layer, x = load(folder_of("4khd")).model.layers[0].attention.wqkv, torch.randn(3, 5, 64)
    mask = torch.rand(3, 5) < (seed + 1) / 8
    weight, down, up = (part.weight.double() for part in (layer, layer.Plora_A, layer.Plora_B))
    expected = x.double() @ weight.T + mask[..., None] * 2 * (x.double() @ down.T @ up.T)
    assert oracle.relative_error(layer(x, ImageTokens.of(mask.long(), x.device)), expected) < 1e-6


def spans(model, batch=2):
    mask = torch.tensor([[0, 1, 1, 0, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1, 1, 1]], dtype=torch.bool)[:batch]
    embeds = models.floats(2, 8, 64)[:batch].to(model.device, model.dtype)
    return {"inputs_embeds": embeds, "im_mask": mask.to(model.device)}


@each_dtype
def test_fusing_changes_only_the_order_of_sums(folder_of, kind, dtype, monkeypatch):
    monkeypatch.setattr("hf_w8a8.fusion.switch.log_once", pytest.fail)
    ours, plain = decoders.pair(model=load(folder_of(kind)), dtype=dtype)
    assert torch.equal(ours(models.ids(2, 9)).logits, plain(models.ids(2, 9)).logits)
    if "intern" not in kind:
        exact = load(folder_of(kind))
        expected = exact(**spans(exact)).logits
        fused, unfused = (oracle.relative_error(each(**spans(each)).logits, expected) for each in (ours, plain))
        assert fused < 1.2 * unfused < 0.1


def test_the_mask_is_read_once_and_decoding_runs_no_branch(folder_of, monkeypatch):
    model, reads, branches, of = load(folder_of("vl"), {}), [], [], ImageTokens.of
    monkeypatch.setattr(ImageTokens, "of", lambda *args: reads.append(1) or of(*args))
    model.model.layers[1].feed_forward.w2.Plora_A.register_forward_hook(lambda *args: branches.append(1))
    decoders.generate(model, spans(model))
    assert (len(reads), len(branches)) == (1, 1)
    model(models.ids(2, 8), im_mask=spans(model)["im_mask"])
    assert (len(reads), len(branches)) == (1, 1)


def test_beams_score_as_a_plain_pass_over_their_tokens_does(folder_of, device):
    model = load(folder_of("vl"), device_map=device)
    inputs = spans(model)
    output = decoders.generate(model, inputs, num_beams=3, output_scores=True, length_penalty=0.0, eos_token_id=[])
    embeds = torch.cat([inputs["inputs_embeds"], model.get_input_embeddings()(output.sequences)], 1)
    logits = model(inputs_embeds=embeds, im_mask=torch.nn.functional.pad(inputs["im_mask"], (0, 4))).logits[:, 7:-1]
    expected = logits.log_softmax(-1).gather(2, output.sequences[..., None]).sum((1, 2))
    torch.testing.assert_close(output.sequences_scores, expected, rtol=1e-4, atol=0)


def test_generating_goes_on_from_a_cache_that_ends_inside_an_image(folder_of):
    model = load(folder_of("vl"))
    inputs = spans(model, batch=1)
    cache = model(**{name: tensor[:, :2] for name, tensor in inputs.items()})[CACHE]
    inputs["attention_mask"] = torch.ones(1, 8, dtype=torch.long)
    decoders.assert_same(decoders.generate(model, inputs, cache=cache), decoders.generate(model, inputs), 1e-5)


@pytest.mark.parametrize("mask", [torch.ones(2, 7), torch.ones(1, 8), torch.ones(16), [[True] * 8] * 2], ids=range(4))
def test_a_mask_of_the_wrong_shape_is_refused(folder_of, mask):
    model = load(folder_of("vl"), {})
    inputs = spans(model)
    before = model(**inputs).logits
    for call in (model, model.generate):
        with pytest.raises(ValueError, match=r"`im_mask` must be a tensor of shape \(2, 8\)"):
            call(**inputs | {"im_mask": mask})
    assert torch.equal(model(**inputs).logits, before)


def test_recorded_outputs_loss_and_tuples(folder_of):
    model, ids = load(folder_of("vl"), {}, attn_implementation="eager", dtype=torch.bfloat16), models.ids(2, 5)
    output = model(ids, labels=ids, output_hidden_states=True, output_attentions=True)
    assert (len(output.hidden_states), len(output.attentions), output.logits.dtype) == (3, 2, torch.float32)
    expected = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), ids[:, 1:])
    torch.testing.assert_close(output.loss, expected)
    assert torch.equal(model(ids, return_dict=False)[0], output.logits)


def test_resizing_the_vocabulary(folder_of):
    model = load(folder_of("internlm2"), {})
    model.resize_token_embeddings(330, mean_resizing=False)
    assert model(torch.tensor([[329]])).logits.shape == (1, 1, 330)


def test_a_peft_adapter_and_the_partial_lora_both_learn(folder_of):
    peft = pytest.importorskip("peft")
    model = load(folder_of("vl"), {})
    inputs = spans(model)
    switch_off(plain := copy.deepcopy(model))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["attention.wqkv", "feed_forward.w2"]))
    assert oracle.relative_error(adapted(**inputs).logits, plain(**inputs).logits) < 1e-6
    layer = model.model.layers[0].attention.wqkv
    layer.base_layer.Plora_B.requires_grad_()
    model.gradient_checkpointing_enable()
    with torch.enable_grad():
        adapted.train()(**inputs, use_cache=False).logits.square().mean().backward()
    assert layer.lora_B["default"].weight.grad.any() and layer.base_layer.Plora_B.weight.grad.any()
    assert hf_w8a8.summary(model.eval()).fusion == "4 of 4"
