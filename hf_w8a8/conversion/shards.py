"""Writes tensors into safetensors files as they come, and holds no more than one file's worth."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME


class ShardWriter:
    """The files get the names that transformers looks for only in `close`. A tensor over `limit` has its own.

    The first file holds the `metadata`.
    """

    def __init__(self, folder: Path, limit: int, metadata: Mapping[str, str]) -> None:
        self.limit, self.total_bytes = limit, 0
        self._folder, self._metadata = folder, dict(metadata)
        self._written: list[list[str]] = []
        self._waiting: dict[str, torch.Tensor] = {}
        self._waiting_bytes = 0

    def make_room(self, size: int) -> None:
        if self._waiting_bytes + size > self.limit:
            self._flush()

    def add(self, tensors: Mapping[str, torch.Tensor]) -> None:
        for key, tensor in tensors.items():
            self.make_room(tensor.nbytes)
            if tensor.nbytes >= self.limit:
                self._write({key: tensor.contiguous()})
            else:
                # A copy, since a tensor that is mapped from the source keeps its neighbours in memory too.
                self._waiting[key] = tensor.clone(memory_format=torch.contiguous_format)
                self._waiting_bytes += tensor.nbytes

    def close(self) -> int:
        """Returns the number of files."""
        self._flush()
        count = len(self._written)
        weight_map: dict[str, str] = {}
        for number, keys in enumerate(self._written):
            name = SAFE_WEIGHTS_NAME if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
            shard = self._path(number).rename(self._folder / name)
            shard.chmod(self._folder.stat().st_mode & 0o666)  # safetensors lets only the owner read
            weight_map |= dict.fromkeys(keys, name)
        if count > 1:
            index = {"metadata": {"total_size": self.total_bytes}, "weight_map": weight_map}
            (self._folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        return count

    def _flush(self) -> None:
        if self._waiting:
            self._write(self._waiting)
        self._waiting, self._waiting_bytes = {}, 0

    def _write(self, tensors: dict[str, torch.Tensor]) -> None:
        metadata = {"format": "pt"} | ({} if self._written else self._metadata)
        try:
            save_file(tensors, self._path(len(self._written)), metadata)
        except SafetensorError as error:
            raise OSError(f"Cannot write the weights. The disk may be full: {error}") from error
        self._written.append(list(tensors))
        self.total_bytes += sum(tensor.nbytes for tensor in tensors.values())

    def _path(self, number: int) -> Path:
        return self._folder / f"{number}.part"


def check_space(folder: Path, needed: float) -> None:
    if (free := shutil.disk_usage(folder).free) < needed:
        raise OSError(
            f"The quantized model needs {needed / 2**20:,.0f} MiB, and its disk has {free / 2**20:,.0f} MiB free. "
            "Make room, or name a folder on another disk."
        )
