"""LoRA training on the INT8 model beside the float one, and what a merge keeps of the adapter. Real weights."""

import argparse
import tempfile
from pathlib import Path

import peft
import quality
import torch
from common import header, row, start
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

from hf_w8a8 import W8A8Config

STEPS, TOKENS, FINAL_STEPS = 48, 256, 12


def load(int8):
    config = W8A8Config(smooth=False) if int8 else None
    return AutoModelForCausalLM.from_pretrained(quality.SMOLLM2, dtype=torch.float32, quantization_config=config)


@torch.enable_grad()
def train(model, text, folder):
    """The adapted model, and its mean loss in the last steps."""
    ids = AutoTokenizer.from_pretrained(quality.SMOLLM2)(text, verbose=False).input_ids
    samples = [{"input_ids": each, "labels": each} for each in torch.tensor(ids[: STEPS * TOKENS]).view(STEPS, TOKENS)]
    set_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    schedule = {"learning_rate": 5e-4, "num_train_epochs": 1, "per_device_train_batch_size": 1}
    arguments = TrainingArguments(folder, **schedule, logging_steps=FINAL_STEPS, save_strategy="no", use_cpu=True)
    trainer = Trainer(model, arguments, train_dataset=samples)
    trainer.train()
    return model.eval(), [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]


def loss_of(model, windows):
    return torch.stack([model(window, labels=window).loss for window in windows]).mean().item()


def compare(text, windows, folder):
    rows, finals = [], []
    for name in ("float32", "INT8"):
        model = load(name == "INT8")
        before = loss_of(model, windows)
        model, final = train(model, text, folder)
        losses = final, before, loss_of(model, windows), loss_of(model.merge_and_unload(), windows)
        rows.append((name, *(f"{loss:.4f}" for loss in losses)))
        finals.append(losses)
    rows.append(("INT8 / float32", *(f"{ours / theirs:.4f}" for theirs, ours in zip(*finals, strict=True))))
    header("Loss", "", f"last {FINAL_STEPS} steps", "held out, before", "held out, after", "held out, merged")
    for cells in rows:
        row(*cells)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, help="WikiText-2's validation text, or your own")
    parser.add_argument("text", type=Path, help="its test text, or other text of your own")
    samples, text = (path.read_text(encoding="utf-8-sig") for path in vars(parser.parse_args()).values())
    start("cpu")
    windows = quality.windows(quality.SMOLLM2, text)[:4]
    with tempfile.TemporaryDirectory() as folder:
        compare(samples, windows, folder)
