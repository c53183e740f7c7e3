"""What a checkpoint's files hold, read from their headers, so that a bad one fails before anything is loaded."""

import contextlib
import json
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from hf_w8a8.checkpoint.conversions import Stored, match_to_model


def read_contents(model: PreTrainedModel, files: Iterable[str]) -> dict[str, Stored]:
    """Shapes and dtypes of the stored tensors, by their names in the model."""
    tensors = {}
    for file in files:
        with naming_damage(file):
            tensors.update(load_state_dict(file, map_location="meta"))
    return match_to_model(model, tensors)


def announced_contents(model: PreTrainedModel) -> dict[str, Stored] | None:
    """A quantizer never sees a `state_dict=`, so a model that is loaded from one may announce its tensors itself."""
    tensors = vars(model).pop("announced_tensors", None)
    return None if tensors is None else match_to_model(model, tensors)


@contextlib.contextmanager
def naming_damage(file: str) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise OSError(f"Cannot read {file}. It may be truncated or damaged: {error}") from error


def refuse_other_method(method: object) -> None:
    raise ValueError(
        f"This checkpoint is already quantized by another method ({method}). "
        "W8A8Config needs the float checkpoint, or one saved by hf_w8a8."
    )


def check_float_checkpoint(files: list[str], contents: Mapping[str, Stored], layers: Iterable[str]) -> None:
    """Codes must never be quantized again as if they were weights."""
    # transformers drops the entry of a method that it does not know, so look at the file itself.
    config_file = Path(files[0]).with_name("config.json")
    if config_file.exists() and (entry := json.loads(config_file.read_bytes()).get("quantization_config")):
        refuse_other_method(entry.get("quant_method"))
    for name in layers:
        stored = contents.get(f"{name}.weight")
        if stored and (not stored.tensor.is_floating_point() or stored.tensor.element_size() == 1):
            refuse_other_method(f"{stored.key} is {stored.tensor.dtype}")


def stored_int8_layers(contents: Mapping[str, Stored], layers: Mapping[str, bool]) -> set[str]:
    """Which layers a checkpoint of ours holds in INT8. `layers` says of each linear layer whether it has a bias.

    The tensors decide, not the list in config.json: module names change with the model class and with transformers.
    """
    if not any(stored.tensor.dtype == torch.int8 for stored in contents.values()):
        raise ValueError("config.json says that this model is quantized by hf_w8a8, but its files hold no INT8 layer.")
    found = set()
    for name, has_bias in layers.items():
        weight, scale = contents.get(f"{name}.weight"), contents.get(f"{name}.weight_scale")
        if scale is None and (weight is None or weight.tensor.is_floating_point()):
            continue
        if weight is None or scale is None or (has_bias and f"{name}.bias" not in contents):
            missing = "weight" if weight is None else "weight_scale" if scale is None else "bias"
            raise ValueError(f"The checkpoint is incomplete: {name}.{missing} is missing.")
        if weight.tensor.dtype != torch.int8:
            raise ValueError(f"{weight.key} has a scale, so it should be int8, but it is {weight.tensor.dtype}.")
        shape = (*weight.tensor.shape[:1], 1)
        if scale.tensor.dtype != torch.float32 or (scale.as_is and scale.tensor.shape != shape):
            raise ValueError(
                f"{scale.key} should be float32 of shape {shape}, "
                f"but is {scale.tensor.dtype} of shape {tuple(scale.tensor.shape)}."
            )
        found.add(name)
    return found
