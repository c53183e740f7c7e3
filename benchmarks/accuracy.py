"""Accuracy against float32 on the CPU, with real weights. Needs scikit-image."""

import argparse
import copy
from pathlib import Path

import quality
import torch
from common import header, row, start
from transformers import AutoModelForCausalLM

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test text, or your own")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")
    start("cpu")

    options = {"W8A8Config()": {}, "rotate=False": {"rotate": False}, "INT8 head": {"quantize_lm_head": True}}
    header("KL in 1e-3 nats", "model", "", *options, "100x outliers")
    for name in (quality.SMOLLM2, quality.GPT2):
        original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        kl = quality.divergence_from(original, quality.windows(name, text))
        planted = quality.plant_outliers(copy.deepcopy(original))
        for smooth in (True, False):
            cases = [*((original, each) for each in options.values()), (planted, {})]
            row(name, f"{smooth=}", *(kl(model, smooth=smooth, **each) for model, each in cases))
    print(f"\n{quality.SMOLLM2} in bf16: {quality.divergence(quality.SMOLLM2, text, torch.bfloat16)[0]:.2f}")

    header("Encoders: mean cosine of the last hidden states", "model", "default", "rotate=False")
    for name, inputs in ((quality.DINOV2, quality.photos()), (quality.MINILM, quality.paragraphs(text))):
        row(name, *(f"{quality.encoder_cosine(name, inputs, rotate):.5f}" for rotate in (True, False)))
