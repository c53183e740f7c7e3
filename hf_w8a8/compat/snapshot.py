"""Quick ways to see that some modules are unchanged."""

import contextlib
import operator
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.parallel import local
from hf_w8a8.compat.private import Absent, RemovableHandle, why_missing

_nbytes = operator.attrgetter("nbytes")
_registrations = [0]
_BOOKKEEPING = vars(nn.Module()).keys() - {"_modules", "_parameters", "training"} | {"_is_hf_initialized"}
# PEFT's switches are read through its properties on each call.
_BOOKKEEPING |= {"_active_adapter", "_disable_adapters"}
holders: weakref.WeakSet[Any] = weakref.WeakSet()  # of weights, beside their modules


def count_registration(*_: Any) -> None:
    """A hook for torch, which calls it whenever any module gets a child, a parameter or a buffer."""
    # Most models slice their list of layers in `forward`. A count that the compiler saw would recompile each call.
    if not torch.compiler.is_compiling():
        _registrations[0] += 1


def release_weights() -> None:
    """For when some may be about to move or be replaced, so that the old ones are freed at once."""
    if torch.compiler.is_compiling():
        return
    with contextlib.suppress(KeyError):  # another thread has taken the last
        while holders:
            holders.pop().clear()


def _hooks_so_far() -> int:
    return 0 if isinstance(RemovableHandle, Absent) else RemovableHandle.next_id


class Outline:
    """It sees a new hook, child, weight or attribute, such as a `forward`, in some microseconds.

    `others` are further dictionaries to watch.
    """

    def __init__(self, modules: Iterable[nn.Module], *others: dict[str, Any]) -> None:
        self._modules = list(modules)
        self._live = [*map(vars, self._modules), *others]
        self._counts = self._count()

    def holds(self) -> bool:
        return not why_missing(RemovableHandle) and self._count() == self._counts

    def _count(self) -> list[int]:
        return [_hooks_so_far(), _registrations[0], *map(len, self._live)]


class Snapshot(Outline):
    """It sees any assignment too, in a microsecond for each module, as all its loops run in C."""

    def __init__(self, modules: Iterable[nn.Module], *others: dict[str, Any]) -> None:
        super().__init__(modules, *others)
        self._live += [table for module in self._modules for table in _tables_of(module)]
        entries = [(own, name) for own in self._live for name in own if name not in _BOOKKEEPING]
        self._owners, self._names = [own for own, _ in entries], [name for _, name in entries]
        self._values, self._sizes = [own[name] for own, name in entries], list(map(len, self._live))
        self.tensors = [local(value) for value in self._values if isinstance(value, torch.Tensor)]
        self._rest = self._classes_and_addresses()

    def holds(self) -> bool:
        if _hooks_so_far() != self._counts[0] or list(map(len, self._live)) != self._sizes:
            return False
        values = map(dict.get, self._owners, self._names)
        return all(map(operator.is_, values, self._values)) and self._classes_and_addresses() == self._rest

    def _classes_and_addresses(self) -> list[Any]:
        return [*map(type, self._modules), *map(torch.Tensor.data_ptr, self.tensors)]


class LayoutSnapshot(Snapshot):
    """It also sees another view of the same memory."""

    def _classes_and_addresses(self) -> list[Any]:
        tensors = self.tensors
        return [*super()._classes_and_addresses(), *map(_nbytes, tensors), *map(torch.Tensor.is_contiguous, tensors)]


def _tables_of(module: nn.Module) -> list[dict[str, Any]]:
    """Its hooks, and what it holds. Something of a kind that it has none of would be nothing that its code reads."""
    state, has_tensors = vars(module), bool(module._parameters or module._buffers)
    names = (
        "_forward_hooks",
        "_forward_pre_hooks",
        *["_modules"] * (bool(module._modules) or isinstance(module, nn.ModuleDict)),
    )
    return [state[name] for name in (*names, *("_parameters", "_buffers") * has_tensors)]
