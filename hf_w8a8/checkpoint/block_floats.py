"""Shows a checkpoint in FP8 or MXFP4 as a float one. transformers' own functions decode each tensor when it is read."""

import json
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from transformers import CONFIG_NAME, PreTrainedConfig

from hf_w8a8.compat.private import Fp8Dequantize, convert_moe_packed_tensors

Entry = Mapping[str, Any]
_METHODS = ("fp8", "mxfp4")
_FP8_SCALES, _MXFP4_CODES, _MXFP4_SCALES = "_scale_inv", "_blocks", "_scales"


def is_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and entry.get("quant_method") in _METHODS


def entry_beside(files: Sequence[str]) -> Entry:
    """Empty for a checkpoint of any other kind."""
    if not files or not (path := Path(files[0]).with_name(CONFIG_NAME)).exists():
        return {}
    config = json.loads(path.read_bytes())
    entries = (part.get("quantization_config", {}) for part in (config, *config.values()) if isinstance(part, dict))
    return next((entry for entry in entries if is_entry(entry)), {})


def forget_entry(config: PreTrainedConfig) -> None:
    for part in (config, *vars(config).values()):
        if isinstance(part, PreTrainedConfig) and is_entry(vars(part).get("quantization_config")):
            del part.quantization_config


def coded_keys(keys: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """The keys of the codes and of the scales, by that of the float tensor."""
    names, found = set(keys), {}
    for key in keys:
        if key + _FP8_SCALES in names:
            found[key] = key, key + _FP8_SCALES
        elif key.endswith(_MXFP4_CODES) and (name := key.removesuffix(_MXFP4_CODES)) + _MXFP4_SCALES in names:
            found[name] = key, name + _MXFP4_SCALES
    return found


def as_floats(stored: Mapping[str, Any], entry: Entry) -> Mapping[str, Any]:
    """`stored` holds tensors or slices of open files. Index a value to get a tensor."""
    return _AsFloats(stored, entry) if entry else stored


def float_headers(headers: Mapping[str, torch.Tensor], entry: Entry) -> dict[str, torch.Tensor]:
    return {key: each if torch.is_tensor(each) else each.header() for key, each in as_floats(headers, entry).items()}


def warn_if_larger(entry: Entry, before: int, after: int) -> None:
    if entry and after >= 1.01 * before:
        sizes = f"{after / 2**20:,.1f} MiB, {after / before:.2f} times the size"
        warnings.warn(f"In INT8 the model takes {sizes} of its {entry['quant_method']} checkpoint.", stacklevel=2)


class _AsFloats(Mapping[str, Any]):
    def __init__(self, stored: Mapping[str, Any], entry: Entry) -> None:
        self._stored, self._coded = stored, coded_keys(stored)
        self._block = entry.get("weight_block_size") or (128, 128)
        used = {key for pair in self._coded.values() for key in pair}
        # Each token gets its own scale here.
        plain = (key for key in stored if key not in used and not key.endswith("activation_scale"))
        self._keys = dict.fromkeys((*plain, *self._coded))

    def __getitem__(self, key: str) -> Any:
        if key not in self._coded:
            return self._stored[key]
        codes, scales = (self._stored[each] for each in self._coded[key])
        return _Fp8(key, codes, scales, self._block) if key == self._coded[key][0] else _Mxfp4(key, codes, scales)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class _Coded:
    """It stands where transformers expects a slice of a file."""

    def __init__(self, key: str, codes: Any, scales: Any) -> None:
        self._key, self._codes, self._scales = key, codes, scales

    def get_shape(self) -> list[int]:
        return _shape(self._codes)

    def get_dtype(self) -> str:
        return "BF16"

    def header(self) -> torch.Tensor:
        """It is made from headers, and checks them."""
        if not self._fits():
            found = " and ".join(f"{each.dtype} {tuple(each.shape)}" for each in (self._codes, self._scales))
            raise ValueError(f"The codes and scales of {self._key} do not fit the checkpoint's config: {found}.")
        return torch.empty(self.get_shape(), dtype=torch.bfloat16, device="meta")

    def __getitem__(self, index: Any) -> torch.Tensor:
        count = self.get_shape()[0]
        if type(index) is int and len(self.get_shape()) == 3 and _shape(self._scales)[:1] == [count]:  # one expert
            return self._decode(self._codes[index : index + 1], self._scales[index : index + 1])[0]
        return self._decode(self._codes[...], self._scales[...])[index]

    def _fits(self) -> bool:
        raise NotImplementedError

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


class _Fp8(_Coded):
    """One scale for each matrix, or for each block of it."""

    def __init__(self, key: str, codes: Any, scales: Any, block: Sequence[int]) -> None:
        super().__init__(key, codes, scales)
        self._block = block

    def _grid(self) -> list[int]:
        return [-(-size // block) for size, block in zip(self.get_shape()[-2:], self._block, strict=True)]

    def _fits(self) -> bool:
        codes, scales = self._codes, self._scales
        if not (codes.is_floating_point() and codes.element_size() == 1 and codes.ndim > 1):
            return False
        return scales.numel() == math.prod(codes.shape[:-2]) or scales.shape == (*codes.shape[:-2], *self._grid())

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        rows, columns = codes.shape[-2:]
        if scales.numel() == math.prod(codes.shape[:-2]):
            scales = scales.reshape(-1, 1, 1)
        else:  # transformers takes the block's size from the shapes, which is wrong where the last block is cut
            padding = 0, -columns % self._block[1], 0, -rows % self._block[0]
            codes = F.pad(codes.view(torch.uint8), padding).view(codes.dtype)
        return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)[..., :rows, :columns].contiguous()


class _Mxfp4(_Coded):
    """Codes [experts, outputs, blocks, 16] of two values each, for a stack [experts, inputs, outputs]."""

    def get_shape(self) -> list[int]:
        experts, outputs, blocks, size = _shape(self._codes)
        return [experts, 2 * blocks * size, outputs]

    def _fits(self) -> bool:
        codes, scales = self._codes, self._scales
        return codes.dtype == scales.dtype == torch.uint8 and codes.ndim == 4 and codes.shape[:3] == scales.shape

    def _decode(self, codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return convert_moe_packed_tensors(codes, scales, rows_per_chunk=2**18)


def _shape(stored: Any) -> list[int]:
    return list(stored.shape if torch.is_tensor(stored) else stored.get_shape())
