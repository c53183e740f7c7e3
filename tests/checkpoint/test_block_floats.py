"""Checkpoints in FP8 and MXFP4, against a float one whose weights are decoded here from the formats' definitions."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from hf_w8a8 import W8A8Config
from tests.support import commands, decoders

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
# 48 rows take two blocks of 32, and so could be misread as two of 24.
ENTRIES = {
    "blocks": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]},
    "matrices": {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None},
    "mxfp4": {"quant_method": "mxfp4"},
}
CASES = [("deepseek_v3", "blocks"), ("qwen3_5_moe", "blocks"), ("llama", "matrices"), ("gpt_oss", "mxfp4")]


def in_fp8(key, weight, by_blocks):
    rows, columns = (torch.arange(size) // 32 * by_blocks for size in weight.shape)
    scales = weight.abs().max() / 448 * (1 + torch.rand(rows[-1] + 1, columns[-1] + 1))
    codes = (weight / scales[rows][:, columns]).to(torch.float8_e4m3fn)
    stored = {key: codes, f"{key}_scale_inv": scales if by_blocks else scales.squeeze()}
    unused = {} if by_blocks else {key.replace(".weight", ".activation_scale"): torch.tensor(0.1)}
    return stored | unused, codes.float() * scales[rows][:, columns]


def in_mxfp4(key, stack):
    experts, inputs, outputs = stack.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    exponents = torch.randint(120, 124, codes.shape[:3], dtype=torch.uint8)
    values = torch.cat([E2M1, -E2M1])[codes.long()] * 2 ** (exponents[..., None] - 127.0)
    stored = {f"{key}_blocks": codes[..., ::2] + 16 * codes[..., 1::2], f"{key}_scales": exponents}
    return stored, values.flatten(2).mT.contiguous()


def checkpoints(folder, family, kind):
    """The coded one and the float one."""
    model = decoders.build(family, **{"intermediate_size": 96} if kind == "mxfp4" else {})
    model.save_pretrained(floats := folder / "float")
    coded, stored, decoded = shutil.copytree(floats, folder / "coded"), {}, load_file(floats / "model.safetensors")
    for key, tensor in list(decoded.items()):
        own = {key: tensor}
        if kind == "mxfp4" and tensor.ndim == 3:
            own, decoded[key] = in_mxfp4(key, tensor)
        elif kind != "mxfp4" and tensor.ndim == 2 and "proj" in key:
            own, decoded[key] = in_fp8(key, tensor, kind == "blocks")
        stored |= own
    save_file(decoded, floats / "model.safetensors", {"format": "pt"})
    # Codes and their scales may lie in different shards.
    shards = {key: f"model-{place % 2}.safetensors" for place, key in enumerate(stored)}
    for name in set(shards.values()):
        save_file({key: stored[key] for key in stored if shards[key] == name}, coded / name, {"format": "pt"})
    (coded / "model.safetensors").unlink()
    (coded / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    describe(coded, ENTRIES[kind])
    return coded, floats


def describe(folder, entry):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": entry}))


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=W8A8Config(), **options)


def assert_same_tensors(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:In INT8 the model takes")
@pytest.mark.parametrize(("family", "kind"), CASES)
def test_loading_and_converting_give_the_model_of_the_decoded_weights(family, kind, tmp_path):
    coded, floats = checkpoints(tmp_path, family, kind)
    expected, (ours, found) = load(floats), load(coded, output_loading_info=True)
    assert not any(found.values())
    assert_same_tensors(ours, expected)
    ours.save_pretrained(tmp_path / "saved")
    (result,) = commands.results("quantize", coded, tmp_path / "converted", "--device", "cpu")
    assert result["unused_tensors"] == []
    for name in ("saved", "converted"):
        assert_same_tensors(AutoModelForCausalLM.from_pretrained(tmp_path / name), expected)
        assert (
            ENTRIES[kind]["quant_method"]
            != AutoConfig.from_pretrained(tmp_path / name).quantization_config["quant_method"]
        )


def test_a_result_that_is_larger_than_its_source_is_announced(tmp_path):
    coded, _ = checkpoints(tmp_path, "gpt_oss", "mxfp4")
    with pytest.warns(UserWarning, match=r"1\.\d+ times the size of its mxfp4 checkpoint"):
        load(coded)
    assert "times the size of its mxfp4" in commands.invoke("quantize", coded, tmp_path / "out").stderr


@pytest.mark.parametrize(
    ("entry", "message"),
    [(None, "another method"), (ENTRIES["blocks"] | {"weight_block_size": [128, 128]}, "do not fit the checkpoint")],
)
def test_codes_that_the_config_does_not_describe_are_refused(entry, message, tmp_path):
    coded, _ = checkpoints(tmp_path, "llama", "blocks")
    describe(coded, entry)
    with pytest.raises(ValueError, match=message):
        load(coded)
    assert message in commands.error_of("quantize", coded, tmp_path / "out")


def test_codes_are_not_taken_for_floats_on_disk_or_from_a_state_dict(tmp_path):
    coded, _ = checkpoints(tmp_path, "llama", "blocks")
    with pytest.raises(ValueError, match="cannot be offloaded to disk"):
        load(coded, device_map={"model": "cpu", "lm_head": "disk"}, offload_folder=tmp_path / "disk")
    tensors = {key: tensor for file in coded.glob("*.safetensors") for key, tensor in load_file(file).items()}
    with pytest.raises(ValueError, match="has scales"):
        type(decoders.build()).from_pretrained(
            None, config=AutoConfig.from_pretrained(coded), state_dict=tensors, quantization_config=W8A8Config()
        )
