"""Quick ways to see between two steps that a model is unchanged."""

from typing import Any

import torch

from hf_w8a8.compat.private import RemovableHandle, why_missing

_TABLES = ("_modules", "_parameters", "_buffers")
_registrations = [0]


def count_registration(*_: Any) -> None:
    """A hook for torch, which calls it whenever any module gets a child, a parameter or a buffer."""
    _registrations[0] += 1


class Outline:
    """It sees a new hook, child, weight or attribute, such as a `forward`, in some microseconds."""

    def __init__(self, model: Any) -> None:
        self._modules = list(model.modules())
        self._live = [*map(vars, self._modules), vars(model.config.get_text_config(decoder=True))]
        self._counts = self._count()

    def holds(self) -> bool:
        return not why_missing(RemovableHandle) and self._count() == self._counts

    def _count(self) -> list[int]:
        hooks = 0 if why_missing(RemovableHandle) else RemovableHandle.next_id
        return [hooks, _registrations[0], *map(len, self._live)]


class Snapshot(Outline):
    """It sees any assignment too, in a third of a millisecond: Python compares dicts faster than it walks them."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._copies = [own | {name: dict(own[name]) for name in _TABLES if name in own} for own in self._live]
        tables = (vars(module)[name] for module in self._modules for name in _TABLES[1:])
        self._tensors = [tensor for table in tables for tensor in table.values() if tensor is not None]
        self._rest = self._classes_and_addresses()

    def holds(self) -> bool:
        try:
            return super().holds() and self._live == self._copies and self._classes_and_addresses() == self._rest
        except Exception:  # two tensors, for one, have no single truth
            return False

    def _classes_and_addresses(self) -> list[Any]:
        return [*map(type, self._modules), *map(torch.Tensor.data_ptr, self._tensors)]
