"""Chat in the terminal with InternLM, InternLM2 or XComposer2. `/image PATH` adds a picture to the next question."""

import argparse
import contextlib

from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_w8a8 import W8A8Config

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="internlm/internlm-xcomposer2-vl-7b", help="a float model, or a saved one")
parser.add_argument("--max-new-tokens", type=int, default=1024)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(
    arguments.model, quantization_config=W8A8Config(kv_cache="int8"), device_map="auto"
)
if not hasattr(model, "stream_chat"):
    parser.error(f"This example is for the InternLM family. Try: hf-w8a8 chat {arguments.model}")


def answer(query, images, history):
    """Prints the response as it grows, and gives the new history. Each turn passes all images so far."""
    options = {"history": history, "max_new_tokens": arguments.max_new_tokens} | ({"image": images} if images else {})
    shown = ""
    print("Bot: ", end="")
    for turn in model.stream_chat(tokenizer, query, **options):
        print(turn[0].removeprefix(shown), end="", flush=True)
        shown, history = turn
    print()
    return history


history, images, new_images = [], [], []
with contextlib.suppress(EOFError, KeyboardInterrupt):
    while True:
        line = input("You: ").strip()
        if line.startswith("/image "):
            new_images.append(line.removeprefix("/image ").strip())
        elif line:
            try:
                history = answer("<ImageHere>" * len(new_images) + line, images + new_images, history)
                images += new_images
            except (OSError, ValueError) as error:
                print(f"({error})")
            new_images = []
