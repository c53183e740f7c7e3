"""Shows a checkpoint in FP8 or MXFP4, or one with adapters in it, as a plain float one. An `Entry` says which it is."""

import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_NAME, PreTrainedConfig

from hf_w8a8.checkpoint import block_floats, held_adapters

Entry = Mapping[str, Any]


def is_entry(entry: Any) -> bool:
    return isinstance(entry, Mapping) and entry.get("quant_method") in block_floats.METHODS


def entry_beside(files: Sequence[str]) -> Entry:
    """Empty for a checkpoint of any other kind."""
    if not files or not (path := Path(files[0]).with_name(CONFIG_NAME)).exists():
        return {}
    config = json.loads(path.read_bytes())
    if held_adapters.are_announced(config):
        return {"quant_method": held_adapters.METHOD}
    entries = (part.get("quantization_config", {}) for part in (config, *config.values()) if isinstance(part, dict))
    return next((entry for entry in entries if is_entry(entry)), {})


def forget_entry(config: PreTrainedConfig) -> None:
    for part in (config, *vars(config).values()):
        if isinstance(part, PreTrainedConfig) and is_entry(vars(part).get("quantization_config")):
            del part.quantization_config


def parts_of(keys: Mapping[str, Any], entry: Entry) -> Mapping[str, tuple[str, ...]]:
    """By the key of a float tensor that is not stored as such, the keys from which it is made."""
    if not entry:
        return {}
    return held_adapters.stored_keys(keys) if holds_adapters(entry) else block_floats.coded_keys(keys)


def holds_adapters(entry: Entry) -> bool:
    return entry.get("quant_method") == held_adapters.METHOD


def as_floats(stored: Mapping[str, Any], entry: Entry) -> Mapping[str, Any]:
    """`stored` holds tensors or slices of open files. Index a value to get a tensor."""
    return _AsFloats(stored, entry) if entry else stored


def float_headers(headers: Mapping[str, torch.Tensor], entry: Entry) -> dict[str, torch.Tensor]:
    return {key: each if torch.is_tensor(each) else each.header() for key, each in as_floats(headers, entry).items()}


def warn_if_larger(entry: Entry, before: int, after: int) -> None:
    if is_entry(entry) and after >= 1.01 * before:
        sizes = f"{after / 2**20:,.1f} MiB, {after / before:.2f} times the size"
        warnings.warn(f"In INT8 the model takes {sizes} of its {entry['quant_method']} checkpoint.", stacklevel=2)


class _AsFloats(Mapping[str, Any]):
    def __init__(self, stored: Mapping[str, Any], entry: Entry) -> None:
        self._stored, self._coded = stored, parts_of(stored, entry)
        self._entry = entry
        used = {key for parts in self._coded.values() for key in parts}
        # Each token gets its own scale here.
        plain = (key for key in stored if key not in used and not key.endswith("activation_scale"))
        self._keys = dict.fromkeys((*plain, *self._coded))

    def __getitem__(self, key: str) -> Any:
        if key not in self._coded:
            return self._stored[key]
        first, *rest = (self._stored[each] for each in self._coded[key])
        if holds_adapters(self._entry):
            return held_adapters.Merged(key, first, *rest) if rest else first
        return block_floats.decoded(key, first, rest[0], key == self._coded[key][0], self._entry)

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)
