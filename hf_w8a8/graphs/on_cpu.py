"""A graph for the CPU: one call's operations and kernels, which run again on the same memory without its Python."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy
import torch
from torch.overrides import TorchFunctionMode

from hf_w8a8.compat.private import TorchDispatchMode, tree_leaves, tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.ops import cpu

Result = TypeVar("Result")
aten = torch.ops.aten
_ALLOCATIONS = aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty


def record(
    run_dry: Callable[[], object], call: Callable[[], Result], blocks: list[torch.Tensor]
) -> tuple[Callable[[], object], Result]:
    """As `capture`. The `blocks` are the memory that a model's graphs share, and it adds to them if need be."""
    with _NoReads():
        run_dry()
    with Recorder(blocks) as recorder, cpu.recording(steps := recorder.steps):
        result = call()
    return lambda: [step() for step in steps], result


class _NoReads(TorchFunctionMode):
    """On the CPU these need no operation, so a dry run would not see them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__):
            raise Uncapturable(f"the step reads values on the host ({func.__name__})")
        return func(*args, **(kwargs or {}))


class Recorder(TorchDispatchMode):
    """Puts each new tensor into a block. That is free again when the call drops the tensor, as `steps` hold aliases."""

    def __init__(self, blocks: list[torch.Tensor]) -> None:
        super().__init__()
        self.steps: list[Callable[[], object]] = []
        self._blocks = blocks
        self._leases = weakref.WeakValueDictionary[int, numpy.ndarray]()  # by address

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _ALLOCATIONS:
            return self._in_a_block(result)
        # A constant is copied like any result, since the call may change it.
        if (func.is_view and func is not aten.lift_fresh.default) or torch.Tag.inplace_view in func.tags:
            return result
        args, kwargs = tree_map_only(torch.Tensor, self._alias, (args, kwargs or {}))
        step = functools.partial(func, *args, **kwargs)
        if not func._schema.is_mutable:
            result = tree_map_only(torch.Tensor, self._in_a_block, result)
            step = functools.partial(_repeat, step, tree_leaves(tree_map_only(torch.Tensor, self._alias, result)))
        self.steps.append(step)
        return result

    def _in_a_block(self, tensor: torch.Tensor) -> torch.Tensor:
        size = max(tensor.untyped_storage().nbytes(), 1)
        free = (block for block in self._blocks if len(block) >= size and block.data_ptr() not in self._leases)
        if (block := min(free, key=len, default=None)) is None:
            block = torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, device="cpu")
            self._blocks.append(block)
        self._leases[block.data_ptr()] = lease = block.numpy()  # it lives as long as the storage that is made from it
        return _view_like(tensor, torch.from_numpy(lease)).copy_(tensor)

    def _alias(self, tensor: torch.Tensor) -> torch.Tensor:
        address = tensor.untyped_storage().data_ptr()
        return _view_like(tensor, next((block for block in self._blocks if block.data_ptr() == address), tensor))


def _view_like(tensor: torch.Tensor, owner: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0).set_(owner.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def _repeat(operation: Callable[[], Any], targets: list[Any]) -> None:
    results = operation()
    for target, result in zip(targets, results if isinstance(results, tuple | list) else [results], strict=True):
        if target is not None:
            target.copy_(result)
