"""A checkpoint in a folder or on the Hub, of which only the files that are asked for are downloaded."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from transformers import utils
from transformers.utils.hub import cached_file, extract_commit_hash

from hf_w8a8.checkpoint.headers import keys_in, read_tensors

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# In transformers' order of preference.
_WEIGHTS = (utils.SAFE_WEIGHTS_NAME, utils.SAFE_WEIGHTS_INDEX_NAME, utils.WEIGHTS_NAME, utils.WEIGHTS_INDEX_NAME)


def folder_or_repository(given: str | os.PathLike[str]) -> str:
    """As `from_pretrained` takes it. The Hub would call a mistyped path an invalid repository name."""
    name = os.path.expanduser(given)
    if os.path.isfile(name):
        raise ValueError(f"{given} is a file. Pass the folder that holds the model's config.json.")
    if not os.path.isdir(name) and (os.path.isabs(name) or name.startswith(".") or name.count("/") > 1):
        raise FileNotFoundError(f"There is no folder {given}.")
    return name


class Checkpoint:
    def __init__(self, name: str | os.PathLike[str], hub_options: dict[str, Any]) -> None:
        self.name, self._options = folder_or_repository(name), dict(hub_options)
        if (config := self._find(utils.CONFIG_NAME)) is None:
            raise OSError(f"{self.name} has no {utils.CONFIG_NAME}, or cannot be reached.")
        # A branch may move between two downloads.
        self._options["revision"] = extract_commit_hash(config, None) or hub_options.get("revision")
        self.config = _read_json(config)

    def image_settings(self) -> dict[str, Any] | None:
        """Those of its image processor, which later releases of transformers save inside the processor's."""
        if (whole := self._find(utils.PROCESSOR_NAME)) and (nested := _read_json(whole).get("image_processor")):
            return nested
        return _read_json(own) if (own := self._find(utils.IMAGE_PROCESSOR_NAME)) else None

    def index(self) -> dict[str, str]:
        """The name of the file that holds each tensor."""
        for name in _WEIGHTS:
            if path := self._find(name):
                if name.endswith(".json"):
                    return _read_json(path)["weight_map"]
                return dict.fromkeys(keys_in(path), name)
        raise OSError(f"{self.name} has no weights: none of {', '.join(_WEIGHTS)}.")

    def read(self, name: str, keys: Collection[str]) -> dict[str, torch.Tensor]:
        """Those of the tensors that the named file holds."""
        if (path := self._find(name)) is None:
            raise OSError(f"{self.name} lacks {name}, which holds {min(keys)}.")
        return read_tensors(path, keys)

    def _find(self, name: str) -> str | None:
        return cached_file(self.name, name, _raise_exceptions_for_missing_entries=False, **self._options)


def _read_json(path: str) -> dict[str, Any]:
    try:
        return json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise OSError(f"{path} is not valid JSON: {error}") from error
