"""Calibrate a language model, and compare it with the default on a passage that was no sample."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_w8a8

PASSAGE = (
    "A lighthouse keeper trimmed the wicks at dusk and wound the clockwork that turned the lens. Each light along the "
    "coast had its own rhythm, so a sailor who counted the seconds between two flashes could tell where the ship was. "
    "When electricity and radio came, most of the towers were left to run by themselves."
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, help="a few pages of sample text; without it, random tokens")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--activations", default="dynamic", choices=["dynamic", "static"], type=str.lower)
parser.add_argument("--save", metavar="FOLDER")
arguments = parser.parse_args()
if arguments.text and not arguments.text.is_file():
    parser.error(f"There is no file {arguments.text}.")


def load(config=None):
    return AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, quantization_config=config, device_map="auto", use_kernels=False
    )


@torch.no_grad()
def next_tokens(model):
    logits = model(**tokenizer(PASSAGE, return_tensors="pt").to(model.device)).logits
    return torch.distributions.Categorical(logits=logits.double())


tokenizer, original = AutoTokenizer.from_pretrained(arguments.model), load()
calibration = hf_w8a8.calibrate(original, arguments.text and arguments.text.read_text(encoding="utf-8-sig"))
model = load(hf_w8a8.W8A8Config(calibration=calibration, activations=arguments.activations))

for name, each in (("W8A8Config()", load(hf_w8a8.W8A8Config())), ("calibrated", model)):
    divergence = torch.distributions.kl_divergence(next_tokens(original), next_tokens(each)).mean()
    print(f"KL from float32 in nats a token, {name}: {divergence:.5f}")

if arguments.save:
    model.save_pretrained(arguments.save)
    tokenizer.save_pretrained(arguments.save)
