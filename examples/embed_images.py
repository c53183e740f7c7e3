"""Encode images with the INT8 vision tower of a vision-language model, without loading its language model."""

import argparse

from safetensors.torch import save_file

import hf_w8a8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="+", metavar="IMAGE")
parser.add_argument("--model", default="Qwen/Qwen2.5-VL-7B-Instruct", help="a float model, or a saved one")
parser.add_argument("--stop-after", type=int, metavar="N", help="give the hidden states after N layers")
parser.add_argument("--save", metavar="FILE", help="a safetensors file, with a tensor for each image")
arguments = parser.parse_args()

tower = hf_w8a8.load_vision_tower(
    arguments.model, hf_w8a8.W8A8Config(), stop_after=arguments.stop_after, device_map="auto"
)
embeddings, ranges = tower.encode(arguments.images)
print(hf_w8a8.summary(tower), end="\n\n")

rows_of = dict(zip(arguments.images, ranges, strict=True))
for path, rows in rows_of.items():
    print(f"{path}: rows {rows.start} to {rows.stop} of {len(embeddings)} x {embeddings.shape[1]}")
if arguments.save:
    save_file({path: embeddings[rows] for path, rows in rows_of.items()}, arguments.save)
