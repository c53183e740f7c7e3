"""A quick way to see that nothing in a model's modules has been assigned. It keeps all that they held alive."""

from typing import Any

import torch
from torch import nn

_TABLES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


class Snapshot:
    """Python compares dictionaries several times as fast as it walks them, and by identity where it can."""

    def __init__(self, model: Any) -> None:
        self._modules: list[nn.Module] = list(model.modules())
        self._live = [*map(vars, self._modules), vars(model.config.get_text_config(decoder=True))]
        self._copies = [own | {name: dict(own[name]) for name in _TABLES if name in own} for own in self._live]
        tables = (vars(module)[name] for module in self._modules for name in _TABLES[1:3])
        self._tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        self._rest = self._classes_and_addresses()

    def holds(self) -> bool:
        try:
            return self._live == self._copies and self._classes_and_addresses() == self._rest
        except Exception:  # two tensors, for one, have no single truth
            return False

    def _classes_and_addresses(self) -> list[Any]:
        return [*map(type, self._modules), *map(torch.Tensor.data_ptr, self._tensors)]
