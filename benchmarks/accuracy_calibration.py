"""What calibration does for accuracy: KL from float32 on the CPU, with real weights."""

import argparse
from pathlib import Path
from unittest import mock

import quality
import torch
from common import header, row, start
from transformers import AutoModelForCausalLM

from hf_w8a8 import calibrate
from hf_w8a8.calibration import search

STATIC = {"activations": "static"}


def divergences(name, sample_text, test_text):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    samples = quality.windows(name, sample_text)[:4]
    divergence = quality.divergence_from(model, quality.windows(name, test_text))

    def kl(calibration, **options):
        return divergence(model, calibration=calibration, **options)

    auto = calibrate(model, samples)
    yield "calibrated on text", kl(auto)
    yield "calibrated on random tokens", kl(calibrate(model))
    yield "rotate=False, calibrated", kl(auto, rotate=False)
    yield "static, rotate=False, alpha=0.5", kl(calibrate(model, samples, 0.5), rotate=False, **STATIC)
    yield "static, rotate=False, alpha=0.8", kl(calibrate(model, samples, 0.8), rotate=False, **STATIC)
    yield "static, rotate=False", kl(auto, rotate=False, **STATIC)
    with mock.patch.object(search, "CLIPS", (1.0,)):
        yield "static, rotated, not clipped", kl(calibrate(model, samples), **STATIC)
    yield "static, rotated", kl(auto, **STATIC)

    quality.plant_outliers(model)
    yield "100x outliers, calibrated", kl(calibrate(model, samples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="WikiText-2's validation text, or your own")
    parser.add_argument("text", type=Path, help="its test text, or other text of your own")
    texts = [path.read_text(encoding="utf-8-sig") for path in vars(parser.parse_args()).values()]
    start("cpu")
    for name in (quality.SMOLLM2, quality.GPT2):
        header(name, "", "KL (1e-3 nats)")
        for setting, kl in divergences(name, *texts):
            row(setting, kl)
