"""Reads and replaces a model's tensors, also those that accelerate has offloaded."""

from typing import Any

import torch
from accelerate.utils import PrefixedDataset
from torch import nn


def store_of(module: nn.Module) -> PrefixedDataset | None:
    """Where the module's offloaded tensors are, by their names in it."""
    hook = getattr(module, "_hf_hook", None)
    stores = (getattr(each, "weights_map", None) for each in getattr(hook, "hooks", [hook]))
    return next((store for store in stores if isinstance(store, PrefixedDataset)), None)


def tensor_of(model: nn.Module, name: str) -> torch.Tensor:
    """Raises `KeyError` for one that has no values."""
    owner, _, kind = name.rpartition(".")
    module = model.get_submodule(owner)
    tensor: Any = module._parameters.get(kind, module._buffers.get(kind))
    if not tensor.is_meta:
        return tensor.detach()
    if (store := store_of(module)) is None:
        raise KeyError(name)
    return store[kind]


def put(module: nn.Module, kind: str, tensor: torch.Tensor, like: Any) -> None:
    """Sets a parameter or a buffer, wherever the module's tensor `like` is kept."""
    if like.is_meta and (store := store_of(module)) is not None:
        store.dataset.state_dict[store.prefix + kind] = tensor.cpu()
    if kind in module._parameters:
        like.data = tensor.to(like.device)
    else:
        module.register_buffer(kind, tensor.to(like.device))
