"""Experts that a checkpoint holds as whole stacks. vLLM's loaders would turn those as floats, so we read them."""

import functools
from collections.abc import Mapping
from pathlib import Path

import torch
from vllm.model_executor.model_loader.weight_utils import download_weights_from_hf

from hf_w8a8.checkpoint.headers import keys_in, read_tensors


def read(names: Mapping[str, str], model: str, revision: str | None, cache: str | None) -> dict[str, torch.Tensor]:
    """For each of `names`, the tensor that it gives the key of. vLLM has already downloaded the files."""
    file_of = _file_of(model, revision, cache)
    return {name: read_tensors(file_of[key], [key])[key] for name, key in names.items()}


@functools.lru_cache(maxsize=1)
def _file_of(model: str, revision: str | None, cache: str | None) -> dict[str, str]:
    folder = model if Path(model).is_dir() else download_weights_from_hf(model, cache, ["*.safetensors"], revision)
    return {key: str(file) for file in Path(folder).glob("model*.safetensors") for key in keys_in(str(file))}
