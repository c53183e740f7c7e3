"""Bad checkpoints, bad places to write, full disks and killed runs."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
import transformers as t
from safetensors.torch import load_file, save_file

from hf_w8a8 import W8A8Config
from hf_w8a8.checkpoint.staging import staged_folder
from tests.support import models
from tests.support.converting import assert_as_on_load, contents, quantize, refusal, stored
from tests.support.internlm import edited
from tests.support.processes import python

UP = "model.layers.1.mlp.up_proj.weight"
EXPERT = "model.layers.1.block_sparse_moe.experts.1.w1.weight"


def refused_without_a_trace(root, *arguments):
    before = contents(root)
    message = refusal(*arguments)
    assert contents(root) == before
    return message


@pytest.mark.parametrize(
    ("family", "key", "change", "message"),
    [
        ("llama", UP, lambda weight: weight.index_fill(0, torch.tensor(3), torch.nan), f"{UP} holds NaN"),
        ("llama", "model.norm.weight", lambda weight: weight / 0, "model.norm.weight holds NaN or infinite"),
        ("llama", UP, lambda weight: None, f"incomplete: it lacks {UP}"),
        ("llama", UP, lambda weight: weight[:50], f"{UP} has shape (50, 64)"),
        ("llama", UP, lambda weight: weight.to(torch.int8), "already quantized"),
        ("tied_qwen2", "model.embed_tokens.weight", lambda weight: None, "incomplete"),
        ("mixtral", EXPERT, lambda weight: None, "incomplete"),
        ("mixtral", EXPERT, lambda weight: weight * torch.nan, "holds NaN"),
        ("mixtral", EXPERT, lambda weight: weight.to(torch.float8_e4m3fn), "already quantized"),
    ],
)
def test_bad_tensors(family, key, change, message, float_folder, tmp_path):
    source = edited(float_folder(family), tmp_path / "float", {key: change(stored(float_folder(family))[key])})
    assert message in refused_without_a_trace(tmp_path, source, tmp_path / "out", "--max-shard-size", "20KB")


def test_weights_that_overflow_the_chosen_dtype(float_folder, tmp_path):
    source = edited(float_folder("llama"), tmp_path / "float", {UP: torch.full((100, 64), 1e5)})
    assert "(as torch.float16)" in refused_without_a_trace(tmp_path, source, tmp_path / "out", "--dtype", "float16")


def test_damaged_shards(tmp_path):
    models.build().save_pretrained(source := tmp_path / "float", max_shard_size="100KB")
    shard = max(source.glob("*.safetensors"))
    whole, tensors = shard.read_bytes(), {key: tensor.clone() for key, tensor in load_file(shard).items()}
    shard.write_bytes(whole[:-1])
    assert f"{shard}. It may be truncated" in refused_without_a_trace(tmp_path, source, tmp_path / "out")
    lost, _ = tensors.popitem()
    save_file(tensors, shard)
    assert f"{shard} lacks {lost}" in refused_without_a_trace(tmp_path, source, tmp_path / "out")
    shard.unlink()
    assert f"lacks {shard.name}" in refused_without_a_trace(tmp_path, source, tmp_path / "out")


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_truncated_pickle(is_zip, source_of, tmp_path):
    file = (source := source_of()) / "pytorch_model.bin"
    torch.save(stored(source), file, _use_new_zipfile_serialization=is_zip)
    (source / "model.safetensors").unlink()
    file.write_bytes(file.read_bytes()[:-2000])
    assert f"{file}. It may be truncated" in refused_without_a_trace(tmp_path, source, tmp_path / "out")


def test_sources_that_are_no_float_model(source_of, tmp_path):
    quantize(source := source_of(), tmp_path / "ours")
    assert "already quantized (hf_w8a8)" in refused_without_a_trace(tmp_path, tmp_path / "ours", tmp_path / "out")
    other = edited(source, tmp_path / "other", quantization_config={"quant_method": "gptq"})
    assert "already quantized (gptq)" in refused_without_a_trace(tmp_path, other, tmp_path / "out")
    (source / "adapter_config.json").write_text("{}")
    assert "PEFT adapter" in refused_without_a_trace(tmp_path, source, tmp_path / "out")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--private"], "needs --push"),
        (["--activations", "static"], "--calibration-text"),
        (["--calibration", "a", "--calibration-text", "b"], "not both"),
        (["--calibration", "absent.safetensors"], "no calibration file"),
        (["--max-shard-size", "big"], "such as 500MB"),
        (["--revision", "v2"], "has no revision"),
        (["--keep-float", "model"], "nothing to quantize"),
    ],
)
def test_bad_options(flags, message, float_folder, tmp_path):
    assert message in refused_without_a_trace(tmp_path, float_folder("llama"), tmp_path / "out", *flags)


@pytest.mark.parametrize("out", ["float", "float/int8", "float/empty", ".", "link", "link/int8", "full/../float"])
def test_the_output_must_be_apart_from_the_source(out, source_of, tmp_path):
    (tmp_path / "link").symlink_to(source := source_of())
    (source / "empty").mkdir()
    (tmp_path / "full").mkdir()
    for name in ("float", "link"):
        assert "overlaps the source" in refused_without_a_trace(tmp_path, tmp_path / name, tmp_path / out)


def test_nothing_is_overwritten(source_of, tmp_path):
    source, out = source_of(), tmp_path / "out"
    out.mkdir()
    (out / "notes.txt").write_text("mine")
    for path in (out, out / "notes.txt"):
        assert "not an empty folder" in refused_without_a_trace(tmp_path, source, path)

    (out / "notes.txt").unlink()
    with pytest.raises(FileExistsError, match="not an empty folder"), staged_folder(out):
        (out / "late.txt").write_text("mine")
    assert os.listdir(out) == ["late.txt"]


def test_an_empty_folder_behind_a_link_is_filled(source_of, tmp_path):
    (tmp_path / "disk").mkdir(mode=0o750)
    (tmp_path / "out").symlink_to(tmp_path / "disk")
    quantize(source_of(), tmp_path / "out")
    assert (tmp_path / "out").is_symlink() and (tmp_path / "disk").stat().st_mode & 0o777 == 0o750
    assert (tmp_path / "disk" / "model.safetensors").is_file()


def test_two_runs_do_not_share_an_output(source_of, tmp_path):
    with staged_folder(tmp_path / "out") as folder:
        (folder / "first").write_text("kept")
        assert "Another run" in refused_without_a_trace(tmp_path, source_of(), tmp_path / "out")
    assert os.listdir(tmp_path / "out") == ["first"]


def test_a_disk_that_is_too_small(source_of, tmp_path, monkeypatch):
    source = source_of()
    needed = quantize(source, tmp_path / "first")["bytes_after"]
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed - 1))
    assert "MiB free" in refused_without_a_trace(tmp_path, source, tmp_path / "out")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=needed + 1))
    quantize(source, tmp_path / "out")


def test_a_write_that_fails_halfway(source_of, tmp_path):
    """The limit on a file's size makes the kernel refuse a write, as it does on a full disk."""
    source, limits = source_of(), resource.getrlimit(resource.RLIMIT_FSIZE)
    before = contents(tmp_path)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        message = refusal(source, tmp_path / "out", "--max-shard-size", "15KB")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "disk may be full" in message and contents(tmp_path) == before


# Each run is a fork, which is killed just before its nth change to the disk. What it leaves is copied for the test.
KILLED = """
import itertools, os, shutil, signal, sys
import torch
from hf_w8a8_cli.app import app
from transformers import LlamaForCausalLM

sys.dont_write_bytecode = True  # that renames files too
torch.set_num_threads(1)
source, work, kept = sys.argv[1:]
for step in itertools.count(1, 2):
    if (child := os.fork()) == 0:
        changes = itertools.count(1)
        def watch(event, args):
            is_change = event == "os.rename" or (event == "open" and args[1] == "w" and "/files/" in str(args[0]))
            if is_change and next(changes) == step:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(watch)
        app(["quantize", source, work + "/out", "--max-shard-size", "50KB", "--json"])
    if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
        sys.exit(bool(status))
    shutil.copytree(work, f"{kept}/{step}")
"""


@pytest.mark.subprocess
def test_killed_runs_leave_no_model_and_the_next_run_no_litter(source_of, tmp_path):
    source, work, kept = source_of(), tmp_path / "work", tmp_path / "kept"
    before = contents(source)
    printed = python("-c", KILLED, source, work, kept)
    assert json.loads(printed)["shards"] > 2  # a real process prints nothing else
    assert contents(source) == before and os.listdir(work) == ["out"]
    assert_as_on_load(source, work / "out", W8A8Config())

    assert len(os.listdir(kept)) >= 4 and not list(kept.glob("*/out"))
    for folder in filter(Path.is_dir, kept.rglob("*")):
        try:
            t.AutoModelForCausalLM.from_pretrained(folder)
        except (OSError, ValueError):
            continue
        # Killed at the very last rename: the hidden folder is whole.
        assert contents(folder) == contents(work / "out")
