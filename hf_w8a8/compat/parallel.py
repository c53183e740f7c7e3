"""What transformers' tensor parallelism leaves in a model: DTensors, and wrappers around `forward` that communicate."""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn

HOME = "transformers.distributed."
_BY_OUTPUTS, _BY_INPUTS = ("ColwiseParallel", "UnitColwiseParallel"), ("RowwiseParallel", "UnitRowwiseParallel")

# While a step is captured, this gets each call of a `Divided`, with its wrapper first.
around_divided: ContextVar[Callable[..., Any] | None] = ContextVar("around_divided", default=None)


class Style(NamedTuple):
    """Whether a linear layer's caller deals in one process's part of the inputs, or of the outputs, or in all."""

    takes_part: bool
    gives_part: bool


class Divided:
    """A module's `forward`, around transformers' `wrapper`. The `style` is None unless that is all that it does."""

    def __init__(self, wrapper: Callable[..., Any]) -> None:
        self.wrapper, self.style = wrapper, _style_of(wrapper)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        around = None if torch.compiler.is_compiling() else around_divided.get()
        return self.wrapper(*args, **kwargs) if around is None else around(self.wrapper, *args, **kwargs)


def is_wrapper(forward: Any) -> bool:
    return str(getattr(forward, "__module__", "")).startswith(HOME)


def divided(module: nn.Module) -> Divided | None:
    forward = vars(module).get("forward")
    return forward if type(forward) is Divided else None


def _style_of(wrapper: Any) -> Style | None:
    held = inspect.getclosurevars(wrapper).nonlocals if inspect.isfunction(wrapper) else {}
    style: Any = held.get("self")
    if is_wrapper(held.get("original_forward")) or not (
        is_wrapper(style) and getattr(style, "use_local_output", False)
    ):
        return None
    if (name := type(style).__name__) == "PackedColwiseParallel":
        return Style(False, True)
    if name in _BY_OUTPUTS and style.input_layouts.is_replicate():
        gives_part = style.output_layouts.is_shard(-1)
        return Style(False, gives_part) if gives_part or style.output_layouts.is_replicate() else None
    if name in _BY_INPUTS and style.output_layouts.is_replicate():
        takes_part = style.input_layouts.is_shard(-1)
        return Style(takes_part, False) if takes_part or style.input_layouts.is_replicate() else None
    return None


def is_dtensor(tensor: Any) -> bool:
    """Without importing torch's distributed package, which some builds lack."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local(tensor: Any) -> torch.Tensor:
    """What this process holds of any tensor: the very tensor, and no view of it."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> torch.Tensor:
    """Every process must call it."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor
