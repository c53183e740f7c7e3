"""Samples with pictures: the float model describes each, and the models are compared along that description."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoProcessor

from hf_w8a8.compat.pictures import opened
from hf_w8a8_cli.check.predictions import Sample
from hf_w8a8_cli.inputs import Checkpoint

QUESTION, ANSWER_TOKENS = "Describe this picture in detail.", 64


def prompts_for(source: Checkpoint, paths: list[Path]) -> list[Any]:
    """The processor's tensors for each picture."""
    if not paths:
        return []
    if type(source.config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        raise ValueError(
            f"--image is for transformers' own models of images and text, and not {source.config.model_type}."
        )
    if not (processor := source.read(AutoProcessor)).chat_template:
        raise ValueError(f"{source.name} has no chat template, which --image needs.")
    parts = (
        [{"type": "image", "image": opened(os.path.expanduser(path))}, {"type": "text", "text": QUESTION}]
        for path in paths
    )
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return [processor.apply_chat_template([{"role": "user", "content": each}], **options) for each in parts]


def described(model: Any, prompt: Any) -> Sample:
    ids, others = prompt["input_ids"], {name: value for name, value in prompt.items() if name != "input_ids"}
    lengths = {"max_new_tokens": ANSWER_TOKENS, "min_new_tokens": 2, "max_length": None}
    whole = model.generate(**Sample(ids[0], others).inputs(model), do_sample=False, num_beams=1, **lengths)[0].cpu()

    def extended(name: str, value: Any) -> Any:
        """The answer is text, and is not masked."""
        if not torch.is_tensor(value) or value.shape != ids.shape:
            return value
        return torch.cat([value, value.new_full((1, len(whole) - ids.shape[1]), name == "attention_mask")], 1)

    return Sample(whole, {name: extended(name, value) for name, value in others.items()}, ids.shape[1] - 1)
