"""Accuracy of the fast paths on a GPU: SmolLM2-135M in bf16 against float32, on the prompt and token by token."""

import argparse
from pathlib import Path

import quality
import torch
from cache_quality import kl, log_probabilities
from common import header, row, start
from transformers import AutoModelForCausalLM

from hf_w8a8 import W8A8Config, summary

PROMPT = 32


def decoded(model, ids):
    """Log-probabilities from `generate`, made to follow the text."""

    def follow(so_far, scores):
        return torch.full_like(scores, -torch.inf).scatter_(1, ids[:, so_far.shape[1], None], 0)

    options = {"max_length": ids.shape[1], "return_dict_in_generate": True, "output_logits": True, "eos_token_id": None}
    prompt = ids[:, :PROMPT]
    result = model.generate(prompt, attention_mask=torch.ones_like(prompt), logits_processor=[follow], **options)
    return torch.stack(result.logits, 1).log_softmax(-1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="WikiText-2's test text, or your own")
    parser.add_argument("--model", default=quality.SMOLLM2)
    arguments = parser.parse_args()
    start("cuda")
    ids = quality.windows(arguments.model, arguments.text.read_text(encoding="utf-8-sig"))[:, 0].cuda()

    def load(**options):
        return AutoModelForCausalLM.from_pretrained(arguments.model, device_map="cuda", **options)

    expected = log_probabilities(load(dtype=torch.float32), ids)
    header("KL in 1e-3 nats, 8 windows of 512 tokens", "options", "in one pass", "token by token", "graphs")
    for options in ({"fuse": False}, {}, {"kv_cache": "int8"}):
        model = load(dtype=torch.bfloat16, quantization_config=W8A8Config(smooth=False, **options))
        figures = kl(expected, log_probabilities(model, ids)), kl(expected[:, PROMPT - 1 : -1], decoded(model, ids))
        row(options, *figures, summary(model).graphs)
