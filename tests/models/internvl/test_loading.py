"""The Auto classes, saving, and what is refused."""

import json

import pytest
import torch
import transformers as t
from safetensors.torch import load_file

import hf_w8a8
from tests.support.internlm import edited, load, remote_code, tokenizer_of
from tests.support.internvl import CONFIGS, CONTEXT, LANGUAGE_MODELS, tiles

IDS = torch.tensor([[1, 9, *[CONTEXT] * 12, 7]])


def run(model):
    if not hasattr(model.config, "vision_config"):
        return model(tiles())[0]
    model.img_context_token_id = CONTEXT
    return model(pixel_values=tiles(), input_ids=IDS)[0]


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("int8", [None, {}], ids=["float", "int8"])
def test_saving_keeps_the_published_names_and_the_outputs(folder_of, kind, int8, tmp_path):
    auto = t.AutoModelForCausalLM if "vision_config" in CONFIGS[kind] else t.AutoModel
    model, info = load(folder_of(kind), int8, auto, output_loading_info=True)
    model.save_pretrained(tmp_path)
    again, later_info = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values()) and not any(later_info.values())
    torch.testing.assert_close(run(again), run(model), atol=1e-5 * (int8 is None), rtol=0)
    saved, published = (load_file(folder / "model.safetensors") for folder in (tmp_path, folder_of(kind)))
    assert {name.removesuffix("_scale") for name in saved if not name.endswith("input_divisor")} == published.keys()
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == CONFIGS[kind]["model_type"]


@pytest.mark.parametrize("kind", LANGUAGE_MODELS)
def test_the_model_cards_call_quantizes_all_but_the_head(folder_of, kind):
    options = {"torch_dtype": torch.bfloat16, "low_cpu_mem_usage": True, "use_flash_attn": True}
    model = load(folder_of(kind), {"kv_cache": "int8"}, dtype=None, **options)
    summary = hf_w8a8.summary(model)
    floats = [layer.name for layer in summary.layers if not layer.quantized and "experts" not in layer.name]
    assert [model.get_submodule(name) for name in floats] == [model.lm_head] and summary.kv_cache == "INT8"
    assert type(model.language_model).__name__ == f"{LANGUAGE_MODELS[kind][0]}ForCausalLM"
    assert {parameter.dtype for name, parameter in model.named_parameters() if "norm" in name} == {torch.bfloat16}


def test_quantizing_in_memory_with_a_tied_head_and_a_saved_tokenizer(folder_of, tmp_path):
    model = hf_w8a8.quantize(load(folder_of("qwen2")), hf_w8a8.W8A8Config(quantize_lm_head=True))
    tokenizer, arguments = tokenizer_of(folder_of("qwen2")), (tiles(), "is it ?", {"max_new_tokens": 4})
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    again = load(tmp_path)
    assert again.lm_head.weight.dtype == torch.int8 and torch.equal(run(again), run(model))
    assert again.chat(tokenizer_of(tmp_path), *arguments) == model.chat(tokenizer, *arguments)


def test_offloading_and_resizing(folder_of, tmp_path):
    plain, places = load(folder_of("internlm2")), {"vision_model": "disk", "mlp1": "cpu", "language_model": "disk"}
    offloaded = load(folder_of("internlm2"), device_map=places, offload_folder=tmp_path)
    arguments = tokenizer_of(folder_of("internlm2")), tiles(), "is it ?", {"max_new_tokens": 3}
    assert offloaded.chat(*arguments) == plain.chat(*arguments)
    plain.resize_token_embeddings(330, mean_resizing=False)
    assert run(plain).shape[-1] == plain.config.llm_config.vocab_size == 330


def test_the_tower_of_a_quantized_model_can_be_saved_alone(folder_of, tmp_path):
    tower = load(folder_of("llama"), {}).vision_model
    tower.save_pretrained(tmp_path)
    assert torch.equal(run(load(tmp_path)), run(tower))


CHAT, S1 = CONFIGS["llama"], CONFIGS["s1"]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", remote_code("InternVLChatConfig", "InternVLRewardModel"), "names InternVLRewardModel"),
        ("llama", {"llm_config": CHAT["llm_config"] | {"architectures": ["Other"]}}, "language model is 'Other'"),
        ("llama", {"vision_config": CHAT["vision_config"] | {"architectures": ["Other"]}}, "names Other"),
        ("llama", {"llm_config": None}, "needs a `vision_config` and an `llm_config`"),
        ("llama", {"template": "vicuna"}, "'vicuna' is unknown.*internvl2_5"),
        ("llama", {"ps_version": "v3"}, "`ps_version` is 'v3'"),
        ("llama", {"select_layer": -5}, "hidden state -5, but the tower has 3 layers"),
        ("llama", {"tensors": {"mlp2.0.weight": torch.ones(1)}}, r"holds mlp2\.0\.weight"),
        ("llama", {"tensors": {"mlp1.3.bias": None}}, r"lacks mlp1\.3\.bias"),
        ("vit", {"norm_type": "batch_norm"}, "`norm_type` is 'batch_norm'"),
        ("vit", {"qk_normalization": False}, "holds .*k_norm"),
        ("s1", {"architectures": ["InternS1ProForConditionalGeneration"]}, "names InternS1Pro"),
        ("s1", {"text_config": S1["text_config"] | {"model_type": "llama"}}, "language model is 'llama'"),
        ("s1", {"tensors": {"model.vision_tower.layernorm.bias": None}}, r"lacks vision_tower\.layernorm\.bias"),
    ],
)
def test_other_models_are_refused(folder_of, tmp_path, kind, changes, message):
    with pytest.raises(ValueError, match=message):
        load(edited(folder_of(kind), tmp_path / "fork", **changes))


@pytest.mark.parametrize("kind", ["vit", "llama", "s1", "s1_tower"])
def test_opting_out_looks_for_the_checkpoints_own_code(folder_of, kind):
    folder = folder_of(kind)
    hf_w8a8.set_stand_ins(False)
    try:
        with pytest.raises(OSError, match=r"c\.py"):
            load(folder)
    finally:
        hf_w8a8.set_stand_ins(True)
    assert type(load(folder)).__module__.startswith("hf_w8a8.")
