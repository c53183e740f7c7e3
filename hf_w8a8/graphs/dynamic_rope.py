"""RoPE that chooses its frequencies on the host (dynamic and longrope) runs ahead of the graph."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn

# While a step is captured, this gets each call of such a module and gives the tensors to use.
lifter: ContextVar[Callable[..., Any] | None] = ContextVar("lifter", default=None)


class LiftedRope:
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        lift = None if torch.compiler.is_compiling() else lifter.get()
        return forward(*args, **kwargs) if lift is None else lift(forward, *args, **kwargs)


def chooses_on_host(module: nn.Module) -> bool:
    kinds = getattr(module, "rope_type", None)
    names = kinds.values() if isinstance(kinds, dict) else [kinds]
    return any(isinstance(name, str) and ("dynamic" in name or name == "longrope") for name in names)
