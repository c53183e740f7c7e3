"""Tensor parallelism beside one process: closeness to the float model, and INT8 bytes in each process. Real weights.

Run it under torchrun, on CPU processes.
"""

import argparse
import gc
from pathlib import Path

import quality
import torch
import torch.distributed as dist
from common import header, row, start
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

import hf_w8a8


def measure(name, original, windows, **options):
    config = hf_w8a8.W8A8Config(smooth=False)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, quantization_config=config, **options)
    kl, agreement = quality.divergence_of(lambda ids: model(ids).logits, lambda ids: original(ids).logits, windows)
    held = sum(layer.bytes_after for layer in hf_w8a8.summary(model).layers if layer.quantized)
    return kl, f"{agreement:.1%}", held / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=quality.SMOLLM2)
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, up to 8")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    torch.set_grad_enabled(False)
    name, count = arguments.model, dist.get_world_size()
    windows = quality.windows(name, arguments.text.read_text())[: arguments.windows]
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    results = [None] * count
    dist.all_gather_object(
        results, measure(name, original, windows, distributed_config=DistributedConfig(tp_size=count))
    )
    is_first = dist.get_rank() == 0
    dist.destroy_process_group()
    if is_first:
        gc.collect()
        start("cpu")
        header(name, "", "KL to float32, 1e-3 nats", "same top token", "INT8 layers, MiB")
        row("one process", *measure(name, original, windows))
        for rank, result in enumerate(results):
            row(f"process {rank + 1} of {count}", *result)


if __name__ == "__main__":
    main()
