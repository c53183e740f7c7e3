"""Quantize a chat model while it loads, ask it a question, and optionally save it."""

import argparse

from transformers import AutoModelForCausalLM, AutoTokenizer

import hf_w8a8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a float model, or a saved one")
parser.add_argument("--save", metavar="FOLDER")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
if not tokenizer.chat_template:
    parser.error(f"{arguments.model} has no chat template. Pass a chat or instruct model.")
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, quantization_config=hf_w8a8.W8A8Config(), device_map="auto"
)
print(hf_w8a8.summary(model), end="\n\n")

chat = [{"role": "user", "content": arguments.prompt}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

if arguments.save:
    model.save_pretrained(arguments.save)
    tokenizer.save_pretrained(arguments.save)
