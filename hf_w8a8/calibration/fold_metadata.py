"""A model's folded divisors. It runs without them, so in a checkpoint they are metadata, which others pass over."""

import base64
import json
import warnings
from collections.abc import Iterable, Mapping

import numpy
import torch
from torch import nn

from hf_w8a8.calibration.groups import foldable
from hf_w8a8.checkpoint.headers import read_metadata
from hf_w8a8.layers.folds import Folds, folds_of, set_folds
from hf_w8a8.layers.linear import as_rows, features, is_linear

KEY = "hf_w8a8_folds"
MAX_BYTES = 80 * 10**6  # safetensors takes a header of 100 MB


def metadata(model: nn.Module, calibrated: bool, on_save: Mapping[str, Folds]) -> dict[str, str]:
    """For the header of at least one of the model's safetensors files. `on_save` are folds that only those have."""
    marked = {name: folds for name, module in model.named_modules() if (folds := folds_of(module)) is not None}
    marked |= on_save
    if not (marked or calibrated):
        return {}
    vectors: dict[str, int] = {}

    def place(side: torch.Tensor | None) -> int | None:
        if side is None:
            return None
        return vectors.setdefault(base64.b64encode(side.numpy().astype("<f4").tobytes()).decode(), len(vectors))

    modules = {name: [None, None] for name, _ in foldable(model) if name not in marked}
    record = modules | {name: list(map(place, folds)) for name, folds in marked.items() if folds.are_known}
    if len(text := json.dumps({"modules": record, "vectors": list(vectors)})) > MAX_BYTES:
        warnings.warn("The folded divisors are too large to save, so the checkpoint takes no adapters.", stacklevel=2)
        return {}
    return {KEY: text}


def restore(model: nn.Module, files: Iterable[str], calibrated: bool = True) -> None:
    """A module that the record lacks, or names as another release of transformers does, is marked as unknown."""
    record, prefix = _read(files), f"{getattr(model, 'base_model_prefix', '')}."
    suspects = {name for name, _ in foldable(model)} if calibrated or record else set()
    for name, module in model.named_modules():
        folds = next((record[key] for key in (name, prefix + name, name.removeprefix(prefix)) if key in record), None)
        if folds is None or not _fits(folds, module):
            if folds is not None or name in suspects:
                set_folds(module, Folds())
        elif folds.are_known:
            set_folds(module, folds)


def check_known(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if (folds := folds_of(module)) is not None and not folds.are_known:
            raise ValueError(
                f"Smoothing may have rescaled the channels of {name}, and this checkpoint does not say how, so its "
                "float model would not fit the original's adapters or weights. Load the original instead."
            )


@torch.no_grad()
def unfold(module: nn.Module) -> None:
    """Gives a float module the channels of the original again."""
    inputs, outputs = folds_of(module) or Folds()
    for kind, tensor in module.named_parameters(recurse=False) if folds_of(module) else ():
        exact = tensor.float().clone()
        rows = as_rows(module, exact) if exact.ndim == 2 else exact[:, None]
        if outputs is not None:
            rows *= outputs.to(rows.device)[:, None]
        if inputs is not None and kind == "weight":
            rows /= inputs.to(rows.device)
        tensor.data = exact.to(tensor.dtype)
    if folds_of(module):
        set_folds(module, None)


def _read(files: Iterable[str]) -> dict[str, Folds]:
    for file in files:
        if (text := read_metadata(file).get(KEY)) is not None:
            try:
                return _parse(text)
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise ValueError(f"The metadata {KEY} of {file} is damaged: {error}") from error
    return {}


def _parse(text: str) -> dict[str, Folds]:
    record = json.loads(text)
    arrays = (numpy.frombuffer(base64.b64decode(each, validate=True), "<f4") for each in record["vectors"])
    vectors = [torch.from_numpy(array.astype("float32")) for array in arrays]
    if not all((vector.isfinite() & (vector > 0)).all() for vector in vectors):
        raise ValueError("a divisor is not positive and finite")
    return {
        name: Folds(*(None if place is None else vectors[place] for place in places))
        for name, places in record["modules"].items()
    }


def _fits(folds: Folds, module: nn.Module) -> bool:
    """Only a linear layer's divisors are ever applied."""
    widths = features(module)[::-1] if is_linear(module) else ()
    return all(side is None or len(side) == width for side, width in zip(folds, widths, strict=False))
