"""What a checkpoint's files hold, read from their headers, so that a bad one fails before anything is loaded."""

import contextlib
import json
import pickle
import zipfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from hf_w8a8.checkpoint import float_view
from hf_w8a8.checkpoint.key_mapping import Stored, match_to_model
from hf_w8a8.compat.private import revert_weight_conversion


def read_contents(model: PreTrainedModel, files: Sequence[str]) -> dict[str, Stored]:
    """Shapes and dtypes of the stored tensors, by their names in the model. FP8 and MXFP4 show as floats."""
    return match_to_model(model, float_view.float_headers(read_headers(files), float_view.entry_beside(files)))


def read_headers(files: Iterable[str]) -> dict[str, torch.Tensor]:
    """The stored tensors on the meta device, by their keys."""
    return {key: tensor for file in files for key, tensor in _headers_in(file).items()}


def _headers_in(file: str) -> dict[str, torch.Tensor]:
    with naming_damage(file), torch.device("cpu"):
        if not file.endswith(".safetensors"):
            return torch.load(file, map_location="meta", weights_only=True)
        with safe_open(file, "pt") as opened:
            slices = {key: opened.get_slice(key) for key in opened.offset_keys()}
            examples = {part.get_dtype(): key for key, part in slices.items()}
            dtypes = {name: opened.get_tensor(key).dtype for name, key in examples.items()}
            shapes = {key: (part.get_shape(), dtypes[part.get_dtype()]) for key, part in sorted(slices.items())}
    return {key: torch.empty(shape, dtype=dtype, device="meta") for key, (shape, dtype) in shapes.items()}


def headers_on_save(model: PreTrainedModel, names: Iterable[str]) -> dict[str, torch.Tensor]:
    """What `read_headers` will find of the named parameters once the model is saved."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    empty = {name: torch.empty(parameters[name].shape, dtype=parameters[name].dtype, device="meta") for name in names}
    return revert_weight_conversion(model, empty)


def read_metadata(file: str) -> dict[str, str]:
    if not file.endswith(".safetensors"):
        return {}
    with naming_damage(file), safe_open(file, "pt") as opened:
        return opened.metadata() or {}


def keys_in(file: str) -> list[str]:
    return list(_headers_in(file))


def read_tensors(file: str, keys: Collection[str]) -> dict[str, torch.Tensor]:
    """Those of the tensors that the file holds. It is mapped, so the others stay on disk."""
    with naming_damage(file):
        if not file.endswith(".safetensors"):
            tensors = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
            return {key: tensor for key, tensor in tensors.items() if key in keys}
        with safe_open(file, "pt") as opened:
            return {key: opened.get_tensor(key) for key in set(keys).intersection(opened.keys())}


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
        "W8A8Config needs the folder of a float, FP8 or MXFP4 checkpoint, one saved by hf_w8a8, or INT8 W8A8 in "
        "compressed-tensors' format."
    )


def check_float_checkpoint(files: list[str], contents: Mapping[str, Stored], layers: Iterable[str]) -> None:
    """Codes must never be quantized again as if they were weights."""
    # transformers drops the entry of a method that it does not know, so look at the file itself.
    config_file = Path(files[0]).with_name("config.json")
    entry = json.loads(config_file.read_bytes()).get("quantization_config") if config_file.exists() else None
    if entry and not float_view.is_entry(entry):
        refuse_other_method(entry.get("quant_method"))
    weights = {f"{name}.weight" for name in layers}
    for name, stored in contents.items():
        if stored.tensor.element_size() == 1 if stored.tensor.is_floating_point() else name in weights:
            refuse_other_method(f"{stored.key} is {stored.tensor.dtype}")


def stored_int8_layers(contents: Mapping[str, Stored], layers: Mapping[str, bool]) -> set[str]:
    """Which layers a checkpoint of ours holds in INT8. `layers` says of each linear layer whether it has a bias.

    The tensors decide, not the list in config.json: module names change with the model class and with transformers.
    """
    if not any(stored.tensor.dtype == torch.int8 for stored in contents.values()):
        raise ValueError("config.json says that this model is quantized, but its files hold no INT8 layer.")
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
