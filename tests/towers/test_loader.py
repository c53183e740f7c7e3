"""Which files `load_vision_tower` reads, and which checkpoints it refuses."""

import json
import logging

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

import hf_w8a8
from hf_w8a8 import W8A8Config, load_vision_tower
from tests.support import hub
from tests.support.internlm import edited, load, photo
from tests.support.internvl import tiles
from tests.support.oracle import relative_error
from tests.support.processes import python


def encoded(tower):
    return tower.encode(photo(130, 60)).embeddings


def rewritten(folder, target, suffix="safetensors", shard_of=None, rename=str):
    """A copy in another format. `shard_of` gives each tensor's shard."""
    tensors = {rename(name): each for name, each in load_file(edited(folder, target) / "model.safetensors").items()}
    (target / "model.safetensors").unlink()
    whole = "pytorch_model.bin" if suffix == "bin" else "model.safetensors"
    files = {name: f"{shard_of(name)}.{suffix}" if shard_of else whole for name in tensors}
    for file in set(files.values()):
        shard = {name: tensor for name, tensor in tensors.items() if files[name] == file}
        (torch.save if suffix == "bin" else save_file)(shard, target / file)
    if shard_of:
        (target / f"{whole}.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return target


def part_of(name):
    return "text" if "visual" not in name else "late" if "merger" in name or "blocks.2" in name else "early"


@pytest.mark.parametrize("suffix", ["safetensors", "bin"])
def test_formats_and_shards(folder_of, suffix, tmp_path, caplog, monkeypatch):
    original, config = folder_of("qwen"), W8A8Config()
    single = rewritten(
        original, tmp_path / "single", suffix, rename=lambda name: "model." + name.removeprefix("model.")
    )
    sharded = rewritten(original, tmp_path / "sharded", suffix, part_of)
    (sharded / f"text.{suffix}").unlink()
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    monkeypatch.setattr(t.Qwen2_5_VLTextModel, "__init__", pytest.fail)

    expected = encoded(load_vision_tower(original, config))
    assert all(torch.equal(encoded(load_vision_tower(folder, config)), expected) for folder in (single, sharded))
    assert [record.message for record in caplog.records if "token_id" not in record.message] == []

    (sharded / f"late.{suffix}").write_bytes(b"cut short")
    assert torch.equal(*(encoded(load_vision_tower(folder, config, stop_after=2)) for folder in (sharded, original)))
    with pytest.raises(OSError, match=r"late\..*damaged"):
        load_vision_tower(sharded)
    (sharded / f"late.{suffix}").unlink()
    with pytest.raises(OSError, match=r"lacks late\..*blocks\.2"):
        load_vision_tower(sharded)


@pytest.mark.subprocess
def test_only_the_towers_shards_are_downloaded(folder_of, tmp_path):
    folder = rewritten(folder_of("qwen"), tmp_path / "repository", shard_of=part_of)
    code = """
import sys, hf_w8a8
from tests.support.internlm import photo
for name, options in ((sys.argv[1], {}), ("team/model", {}), ("team/model", {"local_files_only": True})):
    print(hf_w8a8.load_vision_tower(name, revision="main", **options).encode(photo(300, 200)).embeddings.sum())
"""
    with hub.serve() as server:
        server.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
        isolated = {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_TOKEN": "stand-in"}
        online = {"HF_ENDPOINT": server.url, "HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1"}
        local, downloaded, cached = python("-c", code, folder, **isolated, **online).splitlines()
    shards = {path.stem for path in (tmp_path / "hub").glob("*/snapshots/*/*.safetensors")}
    assert local == downloaded == cached and shards == {"early", "late"}


@pytest.mark.parametrize("kind", ["vit", "internlm2", "internvl", "s1", "qwen"])
def test_int8_checkpoints_of_the_whole_model_and_of_the_tower(folder_of, kind, tmp_path, device):
    auto = t.AutoModel if kind in ("vit", "internlm2") else t.AutoModelForImageTextToText
    folder, options = edited(folder_of(kind), tmp_path / "whole"), {"rotate": False}
    (folder / "model.safetensors").unlink()
    load(folder_of(kind), options, auto, device_map=device).save_pretrained(folder, max_shard_size="100KB")
    fresh = load_vision_tower(folder_of(kind), W8A8Config(**options), device_map=device)
    fresh.save_pretrained(tmp_path / "tower")

    expected = encoded(fresh)
    for source in (folder, tmp_path / "tower"):
        tower = load_vision_tower(source, device_map=device)
        assert relative_error(encoded(tower), expected) < 1e-6
        assert all(layer.quantized for layer in hf_w8a8.summary(tower).layers)
    assert torch.equal(
        *(encoded(load_vision_tower(each, stop_after=1, device_map=device)) for each in (folder, source))
    )
    assert "fuse=False" in hf_w8a8.summary(load_vision_tower(folder, W8A8Config(fuse=False))).fusion


def test_a_tower_that_was_saved_with_its_first_layers_only(folder_of, tmp_path):
    first = load_vision_tower(folder_of("s1"), W8A8Config(), stop_after=2)
    first.save_pretrained(tmp_path)
    assert torch.equal(encoded(load_vision_tower(tmp_path, stop_after=2)), encoded(first))
    with pytest.raises(ValueError, match="lacks multi_modal_projector"):
        load_vision_tower(tmp_path)


def test_a_float_tower_in_a_quantized_checkpoint(folder_of, tmp_path):
    original, ours = folder_of("qwen"), edited(folder_of("qwen"), tmp_path / "ours")
    load(original, {"modules_to_not_convert": ["visual"]}, t.AutoModelForImageTextToText).save_pretrained(ours)
    others = edited(original, tmp_path / "awq", quantization_config={"quant_method": "awq"})
    for config in (None, W8A8Config(["merger"])):
        expected = encoded(load_vision_tower(original, config))
        assert all(relative_error(encoded(load_vision_tower(each, config)), expected) < 1e-5 for each in (ours, others))


def test_a_tower_that_transformers_saved_alone(folder_of, tmp_path):
    visual, pixels = load(folder_of("qwen"), {}).visual, torch.randn(16, 1176)
    visual.save_pretrained(tmp_path)
    actual = load_vision_tower(tmp_path).encode(pixel_values=pixels, grid_thw=[[1, 4, 4]]).embeddings
    assert torch.equal(actual, visual(pixels, torch.tensor([[1, 4, 4]])).pooler_output)


def test_the_stand_ins_need_not_be_registered(folder_of):
    folder = folder_of("s1")
    expected = load_vision_tower(folder).encode(pixel_values=tiles()).embeddings
    hf_w8a8.set_stand_ins(False)
    try:
        assert torch.equal(load_vision_tower(folder).encode(pixel_values=tiles()).embeddings, expected)
    finally:
        hf_w8a8.set_stand_ins(True)


FC = "mlp1.3.weight"
CODES = torch.ones(64, 64, dtype=torch.int8)


@pytest.mark.parametrize("config", [None, W8A8Config()], ids=["float", "int8"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tensors": {FC: None}}, f"lacks {FC}"),
        ({"tensors": {"vision_model.adapter.weight": torch.ones(1)}}, r"holds vision_model\.adapter\.weight"),
        ({"tensors": {FC: torch.ones(64, 32)}}, rf"{FC} has shape \(64, 32\)"),
        ({"tensors": {FC: CODES}}, "torch.int8 and has no scale"),
        ({"tensors": {FC: CODES}, "quantization_config": {"quant_method": "gptq"}}, r"another method \(gptq"),
        ({"model_type": "llava"}, "no vision tower of a supported family: its model type is 'llava'"),
        ({"architectures": ["Fork"]}, "names Fork"),
    ],
)
def test_checkpoints_that_do_not_fit(folder_of, tmp_path, config, changes, message):
    with pytest.raises(ValueError, match=message):
        load_vision_tower(edited(folder_of("internlm2"), tmp_path / "other", **changes), config)


def test_checkpoints_with_no_tower(folder_of, float_folder, tmp_path):
    with pytest.raises(ValueError, match="has no vision tower: its model type is 'llama'"):
        load_vision_tower(float_folder("llama"))
    visual = {name: None for name in load_file(folder_of("qwen") / "model.safetensors") if "visual" in name}
    folder = edited(folder_of("qwen"), tmp_path / "text", visual)
    with pytest.raises(ValueError, match="has no vision tower: none of its tensors is under `visual`"):
        load_vision_tower(folder)
    with pytest.raises(ValueError, match="is a file"):
        load_vision_tower(folder / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="There is no folder"):
        load_vision_tower(tmp_path / "absent")
    (folder / "model.safetensors").unlink()
    with pytest.raises(OSError, match="has no weights"):
        load_vision_tower(folder)
    with pytest.raises(OSError, match=r"config\.json"):
        load_vision_tower(tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"stop_after": value}, "from 1 to 3") for value in (0, 4, -1, True, "2")),
        ({"quantization_config": {"rotate": False}}, "takes a W8A8Config, not dict"),
        ({"stop_at": 2}, "no option 'stop_at'"),
    ],
)
def test_bad_options(folder_of, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_vision_tower(folder_of("qwen"), **options)
