"""Train a LoRA adapter on an INT8 model, merge it, and save the adapter and the merged model. Needs peft."""

import argparse
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import hf_w8a8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="the text to learn; its last window is held out")
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--window", type=int, default=256, help="tokens in a step")
arguments = parser.parse_args()
if not arguments.text.is_file():
    parser.error(f"There is no file {arguments.text}.")
if arguments.output.exists():
    parser.error(f"{arguments.output} exists already.")
if arguments.steps < 1 or arguments.window < 2:
    parser.error("--steps must be at least 1, and --window at least 2.")

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
ids = tokenizer(arguments.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
if len(ids) < 2 * arguments.window:
    parser.error(f"The text has {len(ids)} tokens, and two windows of {arguments.window} are needed.")
*windows, held_out = torch.tensor(ids).unfold(0, arguments.window, arguments.window)


@torch.no_grad()
def report(stage, model):
    tokens = held_out[None].to(model.device)
    print(f"Held-out loss, {stage}: {model.eval()(tokens, labels=tokens).loss:.4f}")


set_seed(0)
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, quantization_config=hf_w8a8.W8A8Config(), dtype=None if torch.cuda.is_available() else "float32"
)
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"))
settings = TrainingArguments(
    arguments.output,
    max_steps=arguments.steps,
    learning_rate=5e-4,
    per_device_train_batch_size=1,
    dataloader_pin_memory=False,
    save_strategy="no",
)
trainer = Trainer(model, settings, train_dataset=[{"input_ids": window, "labels": window} for window in windows])
report("before", model)
trainer.train()
report("trained", model)
model.save_pretrained(arguments.output / "adapter")

model = model.merge_and_unload()
report("merged", model)
model.save_pretrained(arguments.output / "merged")
tokenizer.save_pretrained(arguments.output / "merged")
