"""Writes W8A8 checkpoints as the compressed-tensors library does, without it and without the package under test."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file

INT8 = {"num_bits": 8, "type": "int", "symmetric": True, "group_size": None}
DYNAMIC, STATIC = INT8 | {"strategy": "token", "dynamic": True}, INT8 | {"strategy": "tensor", "dynamic": False}
BY_CHANNEL = INT8 | {"strategy": "channel", "dynamic": False}
LINEAR = r"layers\.\d+\..*(_proj|\.w[123]|fc[12])\.weight$"


def group(weights=BY_CHANNEL, inputs=DYNAMIC, **more):
    return {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "output_activations": None} | more


def transform(block, targets, location="input", **more):
    steps = [{"targets": targets, "ignore": ["lm_head"], "location": each} for each in (location, "weight_input")]
    return {"config_groups": {"had": {"type": "hadamard", "head_dim": block, "apply": steps} | more}}


def sylvester(size):
    matrix = torch.ones(1, 1, dtype=torch.float64)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]).double(), matrix)
    return matrix


def write(model, folder, per_tensor=False, static=None, block=None, turned="", scale_dtype=None, layers=LINEAR):
    """`static` is every input's scale. The layers whose names match `turned` are rotated. Returns the tensors."""
    copy.deepcopy(model).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if re.search(layers, key)]:
        weight, name = tensors[key].double(), key.removesuffix(".weight")
        if turned and re.match(turned, name):
            size = block or weight.shape[1]
            weight = (weight.reshape(-1, size) @ sylvester(size)).view(weight.shape) / size**0.5
            if not any("had_input" in other for other in tensors):
                tensors[f"{name}.had_input.weight"] = sylvester(size).float()
        largest = weight.abs().max().reshape(1) if per_tensor else weight.abs().amax(1, keepdim=True)
        tensors[f"{key}_scale"] = scale = (largest / 127.5).to(scale_dtype or model.dtype)
        tensors[key] = (weight / scale).round().clamp(-128, 127).to(torch.int8)
        if static and ".experts." not in key:
            tensors[f"{name}.input_scale"] = torch.tensor([static], dtype=scale.dtype)
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    entry = {
        "quant_method": "compressed-tensors",
        "format": "int-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group(STATIC if per_tensor else BY_CHANNEL, STATIC if static else DYNAMIC)},
        "ignore": ["lm_head"],
        "transform_config": transform(block, [f"re:{turned}"]) if turned else {},
    }
    change_entry(folder, **entry)
    return load_file(folder / "model.safetensors")


def read_entry(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def change_entry(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | changes
    (folder / "config.json").write_text(json.dumps(config))


def change_tensors(folder, changes):
    """None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {key: tensor.clone() for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})
