"""A converted folder against `from_pretrained(..., quantization_config=...)`."""

import json
import random
import shutil

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

from hf_w8a8 import W8A8Config
from tests.support import internlm, internvl, models
from tests.support.converting import assert_as_on_load, quantize, stored

MORE = {
    "phi3": lambda: t.Phi3Config(**models.DECODER),
    "tied_llama": lambda: t.LlamaConfig(**models.DECODER | {"hidden_size": 72}, head_dim=16, tie_word_embeddings=True),
    "qwen3_moe": lambda: t.Qwen3MoeConfig(
        **models.DECODER, num_experts=12, num_experts_per_tok=2, moe_intermediate_size=40
    ),
}


def build(family):
    return t.AutoModelForCausalLM.from_config(MORE[family]()) if family in MORE else models.build(family)


def write_bin(folder, tensors, shards=1, **options):
    (folder / "model.safetensors").unlink()
    names = ["pytorch_model.bin"] if shards == 1 else [f"part-{number}.bin" for number in range(shards)]
    index = {key: names[position % shards] for position, key in enumerate(tensors)}
    for name in names:
        torch.save({key: tensors[key] for key in tensors if index[key] == name}, folder / name, **options)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))


@pytest.mark.parametrize("family", models.FAMILIES)
def test_every_family(family, float_folder, tmp_path):
    quantize(float_folder(family), tmp_path / "out", "--max-shard-size", "100KB")
    pair = assert_as_on_load(float_folder(family), tmp_path / "out", W8A8Config(), models.FAMILIES[family].auto)
    assert torch.equal(*(models.run(model, family) for model in pair))


@pytest.mark.parametrize("seed", range(10))
def test_any_sharding_dtype_and_settings(seed, tmp_path):
    draw = random.Random(seed)
    family = ("llama", "tied_llama", "phi3", "gpt2", "qwen3_moe")[seed % 5]
    stored_as, dtype = draw.choice([torch.float32, torch.bfloat16]), draw.choice(["auto", "float16", "float32"])
    build(family).to(stored_as).save_pretrained(tmp_path / "float", max_shard_size=f"{draw.randint(10, 200)}KB")
    rotate, head, kept = draw.random() < 0.5, seed >= 5, draw.choice([[], [r"1\.mlp"]])
    flags = ["--no-rotate"] * (not rotate) + ["--quantize-lm-head"] * head + [f"--keep-float={name}" for name in kept]
    quantize(tmp_path / "float", tmp_path / "out", "--dtype", dtype, *flags)
    config = W8A8Config(kept, rotate=rotate, quantize_lm_head=head)
    assert_as_on_load(tmp_path / "float", tmp_path / "out", config, dtype=dtype)


@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("is_zip", [True, False])
def test_pickled_weights(shards, is_zip, tmp_path):
    (model := build("tied_llama")).save_pretrained(source := tmp_path / "float")
    write_bin(source, model.state_dict(), shards, _use_new_zipfile_serialization=is_zip)
    quantize(source, tmp_path / "out")
    assert_as_on_load(source, tmp_path / "out", W8A8Config())


@pytest.mark.parametrize("head", [False, True])
@pytest.mark.parametrize("files_hold", ["both", "the head alone", "two that differ"])
def test_each_way_to_store_tied_weights(files_hold, head, tmp_path):
    build("tied_llama").save_pretrained(source := tmp_path / "float")
    tensors = stored(source)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if files_hold == "two that differ" else 1)
    if files_hold == "the head alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, source / "model.safetensors")
    quantize(source, tmp_path / "out", *["--quantize-lm-head"] * head)
    assert_as_on_load(source, tmp_path / "out", W8A8Config(quantize_lm_head=head))


def test_keys_without_their_prefix_and_stray_tensors(float_folder, tmp_path):
    """As in the published GPT-2."""
    source = shutil.copytree(float_folder("gpt2"), tmp_path / "float")
    tensors = {key.removeprefix("transformer."): item for key, item in load_file(source / "model.safetensors").items()}
    save_file(tensors | {"value_head.weight": torch.ones(2, 48)}, source / "model.safetensors")
    assert quantize(source, tmp_path / "out")["unused_tensors"] == ["value_head.weight"]
    assert_as_on_load(source, tmp_path / "out", W8A8Config())


@pytest.mark.parametrize(
    ("family", "kind"),
    [(internlm, "internlm2"), (internlm, "4khd"), (internvl, "internlm2"), (internvl, "vit"), (internvl, "s1_moe")],
)
def test_stand_ins(family, kind, tmp_path):
    source = family.write(tmp_path / "float", kind)
    quantize(source, tmp_path / "out", "--max-shard-size", "200KB")
    auto = t.AutoModel if kind == "vit" else t.AutoModelForCausalLM
    assert_as_on_load(source, tmp_path / "out", W8A8Config(), auto)
    before, after = (internlm.tokenizer_of(folder)("it isn't <|im_end|>") for folder in (source, tmp_path / "out"))
    assert before == after
