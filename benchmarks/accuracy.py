"""Accuracy against float32 on the CPU, with real weights. Needs scikit-image."""

import argparse
from pathlib import Path

import quality
import torch
from common import header, row, start

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test text, or your own")
    text = parser.parse_args().text.read_text(encoding="utf-8-sig")
    start("cpu")

    header("Language models", "model", "dtype", "rotate", "KL (1e-3 nats)", "same top token")
    cases = [(name, torch.float32, rotate) for name in (quality.SMOLLM2, quality.GPT2) for rotate in (True, False)]
    for name, dtype, rotate in [*cases, (quality.SMOLLM2, torch.bfloat16, True)]:
        kl, agreement = quality.divergence(name, text, dtype, rotate=rotate)
        row(name, dtype, rotate, kl, f"{agreement:.1%}")
    for name in (quality.SMOLLM2, quality.GPT2):
        kl, agreement = quality.divergence(name, text, quantize_lm_head=True)
        row(f"{name}, INT8 head", torch.float32, True, kl, f"{agreement:.1%}")

    header("Encoders: mean cosine of the last hidden states", "model", "default", "rotate=False")
    for name, inputs in ((quality.DINOV2, quality.photos()), (quality.MINILM, quality.paragraphs(text))):
        row(name, *(f"{quality.encoder_cosine(name, inputs, rotate):.5f}" for rotate in (True, False)))
