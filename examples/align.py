"""Teach an INT8 model to answer briefly, with a LoRA adapter and one of TRL's trainers. Needs peft and trl."""

import argparse
from pathlib import Path

import torch
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

import hf_w8a8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("method", type=str.upper, choices=["SFT", "DPO", "GRPO"])
parser.add_argument("output", type=Path, help="a new folder")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=8)
arguments = parser.parse_args()
if arguments.output.exists():
    parser.error(f"{arguments.output} exists already.")

sums = [(first, second) for first in range(2, 6) for second in range(2, 6)]
data = {"prompt": [[{"role": "user", "content": f"What is {a} plus {b}?"}] for a, b in sums]}
brief = [[{"role": "assistant", "content": f"{a + b}"}] for a, b in sums]
wordy = [[{"role": "assistant", "content": f"The sum of {a} and {b} is {a + b}."}] for a, b in sums]


def brevity(completion_ids, **_):
    return [-float(len(ids)) for ids in completion_ids]


# For each method, the data set's further columns, its settings and the trainer's own arguments.
columns, options, own = {
    "SFT": ({"completion": brief}, {}, {}),
    "DPO": ({"chosen": brief, "rejected": wordy}, {}, {}),
    "GRPO": ({}, {"num_generations": 4, "max_completion_length": 24}, {"reward_funcs": brevity}),
}[arguments.method]

set_seed(0)
has_gpu = torch.cuda.is_available()
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, quantization_config=hf_w8a8.W8A8Config(), dtype="bfloat16" if has_gpu else "float32"
)
settings = getattr(trl, f"{arguments.method}Config")(
    arguments.output,
    max_steps=arguments.steps,
    learning_rate=1e-3,
    per_device_train_batch_size=4,
    bf16=has_gpu,
    use_cpu=not has_gpu,
    logging_steps=1,
    save_strategy="no",
    **options,
)
trainer = getattr(trl, f"{arguments.method}Trainer")(
    model,
    args=settings,
    train_dataset=Dataset.from_dict(data | columns),
    processing_class=AutoTokenizer.from_pretrained(arguments.model),
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear"),
    **own,
)
trainer.train()
trainer.model.save_pretrained(arguments.output)
