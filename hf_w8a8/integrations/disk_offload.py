"""Disk offload while quantizing on load.

transformers points accelerate at the float files for every offloaded tensor that they name, and writes only the others
to `offload_folder`. So a tensor that we change takes another name on its way there, and gets its own back afterwards.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import ConversionOps

from hf_w8a8.compat.private import get_device
from hf_w8a8.layers.offloaded import store_of

_SUFFIX = "_w8a8"


class ToOffloadFolder(ConversionOps):
    """Sends those parameters that `operation` makes, and that `device_map` puts on disk, to the offload folder."""

    def __init__(self, operation: ConversionOps, device_map: dict[str, Any]) -> None:
        self.operation, self.device_map = operation, device_map

    def convert(
        self, input_dict: Mapping[str, Any], model: nn.Module, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        results = self.operation.convert(input_dict, model=model, missing_keys=missing_keys, **kwargs)
        for key in input_dict:
            if get_device(self.device_map, key) == "disk":
                results[key + _SUFFIX] = tensor = results.pop(key).detach().contiguous()
                missing_keys.discard(key)
                if tensor.dtype == torch.int8:  # the layer holds the codes, which must not stay in memory
                    path, _, name = key.rpartition(".")
                    placeholder: Any = nn.Parameter(tensor.to("meta"), requires_grad=False)
                    placeholder._is_hf_initialized = True
                    setattr(model.get_submodule(path), name, placeholder)
        return results


def restore_names(model: nn.Module) -> None:
    index = _index(model)
    index |= {key.removesuffix(_SUFFIX): entry for key, entry in index.items() if key.endswith(_SUFFIX)}


def files_in_use(model: nn.Module) -> set[Path]:
    """The checkpoint's files from which offloaded layers are read at each call."""
    return {Path(entry["safetensors_file"]) for entry in _index(model).values() if "safetensors_file" in entry}


def _index(model: nn.Module) -> dict[str, Any]:
    """All of accelerate's hooks read the same one."""
    store = next(filter(lambda each: each is not None, map(store_of, model.modules())), None)
    return {} if store is None else getattr(store.dataset, "index", {})
