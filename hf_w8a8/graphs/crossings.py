"""A graph belongs to one GPU. So for a model on several, each stretch on one is a piece, with the copies between."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from hf_w8a8.compat.private import TorchDispatchMode, tree_leaves

aten = torch.ops.aten


class Crossings(TorchDispatchMode):
    """Follows a recorded call from GPU to GPU. Our kernels pass unseen, but each follows an allocation on its GPU.

    `move_to` sees that a piece on this GPU is open. `add_step` ends the open one, and has a replay run a function next.
    """

    def __init__(self, move_to: Callable[[torch.device], None], add_step: Callable[[Callable[[], Any]], None]) -> None:
        super().__init__()
        self._move_to, self._add_step = move_to, add_step
        self._copies: dict[Hashable, tuple[torch.Tensor, torch.Tensor, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        devices = [leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.is_cuda]
        target = kwargs.get("device") or next(iter(devices), None)
        if target is None or target.type != "cuda" or func.is_view:
            return func(*args, **kwargs)
        target = torch.device("cuda", torch.cuda.current_device()) if target.index is None else target
        if func is aten._to_copy.default and args[0].device != target:
            return self._copy(args[0], target, kwargs.get("dtype") or args[0].dtype)
        if func is aten.copy_.default and len(set(devices)) > 1:
            self._add_step(functools.partial(func, *args, **kwargs))
            return args[0]
        self._move_to(target)
        return func(*args, **kwargs)

    def _copy(self, source: torch.Tensor, target: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """accelerate moves the mask and RoPE's angles anew for each layer. One copy serves while neither changes."""
        key = id(source), source._version, target, dtype
        if (found := self._copies.get(key)) and found[1]._version == found[2]:
            return found[1]
        self._add_step(lambda: copy.copy_(source))
        copy = torch.empty_like(source, device=target, dtype=dtype)  # outside the pool, since no piece is open
        self._copies[key] = source, copy, copy._version
        return copy
