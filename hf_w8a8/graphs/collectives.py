"""Under tensor parallelism a step's graph breaks at each collective, and a capture sends nothing.

So each process makes the same collectives with a graph as without, and may decide on one by itself.
"""

import functools
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hf_w8a8.compat.parallel import is_dtensor
from hf_w8a8.compat.private import TorchDispatchMode, tree_leaves, tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs.capture import breaker, communicates


class AllReduces(TorchFunctionMode):
    """Leaves them out of a dry run, and puts them between the pieces of a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = functools.partial(func, *args, **(kwargs or {}))
        if func is not torch.distributed.all_reduce or call.keywords.get("async_op"):
            return call()
        if break_for := breaker.get(None):
            break_for(call)
        return None


class Unsent(TorchDispatchMode):
    """For the dry run of a module that will run from Python. Its collectives give zeros of the right shape."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_dtensor, tree_leaves((args, kwargs)))):
            return NotImplemented  # the operations on its local tensors come here next
        if not communicates(func):
            return func(*args, **(kwargs or {}))
        if func.namespace != "_c10d_functional":
            raise Uncapturable(f"its processes meet in {func.overloadpacket}")
        shapes = func(*tree_map_only(torch.Tensor, lambda each: each.to("meta"), args), **(kwargs or {}))
        return torch.zeros_like(shapes, device=args[0].device)
