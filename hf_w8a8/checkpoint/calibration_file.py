"""What `calibrate` found, and its file. docs/checkpoints.md describes the tensors."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file

from hf_w8a8.checkpoint.headers import naming_damage

_MARKER, _VERSION = "hf_w8a8_calibration", 1
FINGERPRINTS = "fingerprints"


def scheme_name(static: bool, rotate: bool) -> str:
    return f"{'static' if static else 'dynamic'}-{'rotated' if rotate else 'plain'}"


class Calibration:
    """One model's divisors and static scales, for dynamic and static activations, with and without rotation.

    `calibrate` makes one. Pass it, or the file that `save` wrote, as `W8A8Config(calibration=...)`.
    """

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            is_factor = not key.startswith(FINGERPRINTS)
            if tensor.dtype != torch.float32 or not tensor.isfinite().all() or (is_factor and (tensor <= 0).any()):
                raise ValueError(f"The calibration is damaged: {key} is no float32, or holds NaN or another bad value.")
        self._tensors = dict(tensors)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one safetensors file."""
        file = Path(path).expanduser()
        if is_ranges_file(file):
            raise ValueError(f"{file.suffix} files are read as SmoothQuant's ranges. Name this one *.safetensors.")
        file.parent.mkdir(parents=True, exist_ok=True)
        # Layers that read the same input share their tensors, which safetensors refuses.
        save_file({key: tensor.clone() for key, tensor in self._tensors.items()}, file, {_MARKER: str(_VERSION)})

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Calibration":
        """Reads what `save` wrote."""
        file = _existing(path)
        if is_ranges_file(file):
            raise ValueError(f"{file} is named as a file of ranges. Pass it to W8A8Config, or calibrate(ranges=...).")
        with naming_damage(file), safe_open(file, "pt") as opened:
            version = (opened.metadata() or {}).get(_MARKER)
            if version is None:
                raise ValueError(f"{file} is no calibration: Calibration.save did not write it.")
            if version != str(_VERSION):
                raise ValueError(
                    f"{file} has format version {version}, and this release reads {_VERSION}. Upgrade hf_w8a8."
                )
            return cls({key: opened.get_tensor(key).clone() for key in opened.keys()})  # noqa: SIM118

    def _section(self, name: str) -> dict[str, torch.Tensor]:
        """The fingerprints by the names of their layers, or a scheme's tensors by theirs."""
        return {key.removeprefix(f"{name}/"): item for key, item in self._tensors.items() if key.startswith(f"{name}/")}

    def __deepcopy__(self, memo: Any) -> "Calibration":
        return self  # it never changes, and transformers copies configs often

    def __repr__(self) -> str:
        return f"Calibration({len(self._section(FINGERPRINTS))} layers)"


def is_ranges_file(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".pt", ".pth")


def read_ranges(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """One of SmoothQuant's `act_scales` files: the largest magnitude of each input channel, by the layer's name."""
    file = _existing(path)
    with naming_damage(file):
        ranges = torch.load(file, map_location="cpu", weights_only=True)
    is_named = isinstance(ranges, dict) and ranges and all(isinstance(name, str) for name in ranges)
    if not is_named or not all(torch.is_tensor(item) and item.ndim == 1 for item in ranges.values()):
        raise ValueError(f"{file} holds no activation ranges: those are a dict from names of layers to vectors.")
    for name, item in ranges.items():
        if not item.isfinite().all() or (item < 0).any():
            raise ValueError(f"The ranges of {name} in {file} hold NaN, infinite or negative values.")
    return {name: item.detach().float() for name, item in ranges.items()}


def _existing(path: str | os.PathLike[str]) -> str:
    if not os.path.isfile(file := os.path.expanduser(path)):
        raise FileNotFoundError(f"There is no calibration file {file}.")
    return file
