"""The recipe for `export`, on our kernels and on the compressed-tensors library: KL from float32 on the CPU."""

import argparse
import tempfile
from pathlib import Path

import quality
import torch
from common import header, row, start
from transformers import AutoConfig, AutoModelForCausalLM

from hf_w8a8 import W8A8Config, calibrate, export


def divergences(name, sample_text, test_text):
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    windows = quality.windows(name, test_text)
    calibration = calibrate(original, quality.windows(name, sample_text)[:4], folded_only=True)

    def kl(model):
        return quality.divergence_of(lambda ids: model(ids).logits, lambda ids: original(ids).logits, windows)[0]

    for setting, given in (("rotate=False", None), ("rotate=False, calibrated", calibration)):
        options = W8A8Config(rotate=False, calibration=given)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=options)
        with tempfile.TemporaryDirectory() as folder:
            export(model, folder)
            config = AutoConfig.from_pretrained(folder)
            del config.quantization_config["hf_w8a8"]  # without our mark, transformers hands it to the library
            yield setting, kl(model), kl(AutoModelForCausalLM.from_pretrained(folder, config=config))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="WikiText-2's validation text, or your own")
    parser.add_argument("text", type=Path, help="its test text, or other text of your own")
    texts = [path.read_text(encoding="utf-8-sig") for path in vars(parser.parse_args()).values()]
    start("cpu")
    header(f"{quality.SMOLLM2}: KL (1e-3 nats)", "", "hf_w8a8", "compressed-tensors")
    for results in divergences(quality.SMOLLM2, *texts):
        row(*results)
