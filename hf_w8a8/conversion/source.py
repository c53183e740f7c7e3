"""The float, FP8 or MXFP4 checkpoint that is being converted. It is only ever read, a few tensors at a time."""

import functools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import CONFIG_NAME
from transformers.utils import ADAPTER_CONFIG_NAME

from hf_w8a8.checkpoint import float_view
from hf_w8a8.checkpoint.format import is_ours
from hf_w8a8.checkpoint.headers import read_headers, read_tensors
from hf_w8a8.checkpoint.hub import Checkpoint
from hf_w8a8.conversion import companions
from hf_w8a8.quantizer.card import CARD_NAME
from hf_w8a8.selection.rules import PUBLISHED_OPT


class Source:
    """`folder` holds its small files at once. A repository's weights are downloaded when they are first needed."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.repository: str | None = None
        self.commit: str | None = None
        if os.path.isdir(name):
            if revision is not None:
                raise ValueError(f"{name} is a folder, so it has no revision {revision!r}.")
            self.folder = Path(name)
        else:
            small_files = [CONFIG_NAME, ADAPTER_CONFIG_NAME, CARD_NAME, *companions.TO_DOWNLOAD]
            self.folder = Path(snapshot_download(name, revision=revision, allow_patterns=small_files))
            self.repository, self.commit = name, self.folder.name
        if (self.folder / ADAPTER_CONFIG_NAME).exists():
            raise ValueError(f"{name} holds a PEFT adapter. Merge it into its model first, or add it after quantizing.")
        self._checkpoint = Checkpoint(name, {"revision": self.commit})
        self._check_is_float()

    def _check_is_float(self) -> None:
        config = self._checkpoint.config
        parts = (config, *(value for value in config.values() if isinstance(value, dict)))
        methods = [
            "hf_w8a8" if is_ours(entry) else entry.get("quant_method", "bitsandbytes")
            for part in parts
            if (entry := part.get("quantization_config")) and not float_view.is_entry(entry)
        ]
        methods += ["SmoothQuant"] * (PUBLISHED_OPT in (config.get("architectures") or ()))
        if methods:
            raise ValueError(f"{self._checkpoint.name} is already quantized ({methods[0]}). Pass its float model.")

    @functools.cached_property
    def file_of(self) -> dict[str, str]:
        """The path of the file that holds each tensor, as the index has it."""
        index, paths = self._checkpoint.index(), {}
        for name in sorted(set(index.values())):
            if (path := self._checkpoint._find(name)) is None:
                raise OSError(f"{self._checkpoint.name} lacks {name}, which its index lists.")
            paths[name] = path
        return {key: paths[name] for key, name in index.items()}

    @property
    def files(self) -> list[str]:
        return sorted(set(self.file_of.values()))

    @functools.cached_property
    def entry(self) -> float_view.Entry:
        return float_view.entry_beside(self.files)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._stored.values())

    @functools.cached_property
    def headers(self) -> dict[str, torch.Tensor]:
        """Each float tensor on the meta device."""
        headers = float_view.float_headers(self._stored, self.entry)
        self.file_of.update({key: self.file_of[codes] for key, (codes, *_) in self._coded.items()})
        return headers

    @functools.cached_property
    def _coded(self) -> Mapping[str, tuple[str, ...]]:
        return float_view.parts_of(self._stored, self.entry)

    @functools.cached_property
    def _stored(self) -> dict[str, torch.Tensor]:
        headers = {}
        for file in self.files:
            stored = read_headers([file])
            headers.update(stored)
            self.file_of.update(dict.fromkeys(stored, file))  # as in transformers, the files count and not the index
        if lost := self.file_of.keys() - headers.keys():
            raise ValueError(f"The checkpoint is incomplete: {self.file_of[min(lost)]} lacks {min(lost)}.")
        return headers

    def read(self, keys: Iterable[str]) -> dict[str, torch.Tensor]:
        """The tensors are mapped from their files, whose pages leave memory with the last of them."""
        by_file = defaultdict(set)
        for part in (part for key in keys for part in self._coded.get(key, [key])):
            by_file[self.file_of[part]].add(part)
        tensors: dict[str, torch.Tensor] = {}
        for file in sorted(by_file):
            tensors |= read_tensors(file, by_file[file])
        return {key: each[...] for key, each in float_view.as_floats(tensors, self.entry).items()}
