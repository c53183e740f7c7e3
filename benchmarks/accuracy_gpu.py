"""Accuracy of the GPU kernels in bf16, with real weights, in two steps so that the GPU's machine needs no network.

`prepare TEXT FOLDER` saves three bf16 models, each with inputs and its float32 outputs. `measure FOLDER/*` runs them.
"""

import argparse
from pathlib import Path

import quality
import torch
from common import header, row, start
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from hf_w8a8 import W8A8Config


def first_layers_of_smollm2(text):
    """Four layers, whose small embedding table holds just the text's tokens."""
    model = AutoModel.from_pretrained(quality.SMOLLM2, dtype=torch.float32)
    tokens, ids = quality.windows(quality.SMOLLM2, text)[:4, 0].unique(return_inverse=True)
    model.layers = model.layers[:4]
    model.embed_tokens = torch.nn.Embedding.from_pretrained(model.embed_tokens.weight[tokens])
    model.config.update({"num_hidden_layers": 4, "vocab_size": len(tokens)})
    return model, {"input_ids": ids}


def prepare(text, folder):
    start("cpu")
    cases = {
        "dinov2-small": (AutoModel.from_pretrained(quality.DINOV2), quality.photos()),
        "all-MiniLM-L6-v2": (AutoModel.from_pretrained(quality.MINILM), quality.paragraphs(text)),
        "SmolLM2-first-4-layers": first_layers_of_smollm2(text),
    }
    for name, (model, inputs) in cases.items():
        tensors = {key: value.contiguous() for key, value in inputs.items()}
        tensors["expected"] = quality.hidden_states(model, inputs)
        model.to(torch.bfloat16).save_pretrained(folder / name)
        save_file(tensors, folder / name / "case.safetensors")


def measure(folders):
    start("cuda")
    header("Last hidden states against float32", "model", "device", "mean cosine", "relative error")
    for folder in folders:
        inputs = load_file(folder / "case.safetensors")
        expected = inputs.pop("expected")
        for device in ("cuda", "cpu"):
            model = AutoModel.from_pretrained(folder, quantization_config=W8A8Config(smooth=False), device_map=device)
            actual = quality.hidden_states(model, inputs)
            error = (actual - expected).norm() / expected.norm()
            row(folder.name, device, f"{quality.mean_cosine(actual, expected):.5f}", f"{error:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    steps = parser.add_subparsers(dest="step", required=True)
    preparing = steps.add_parser("prepare")
    preparing.add_argument("text", type=Path)
    preparing.add_argument("folder", type=Path)
    steps.add_parser("measure").add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    if arguments.step == "prepare":
        prepare(arguments.text.read_text(encoding="utf-8-sig"), arguments.folder)
    else:
        measure(arguments.folders)
