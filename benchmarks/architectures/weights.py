"""Random weights under which each layer shows in a model's output, while rounding does not swamp it."""

import contextlib
import re
from collections.abc import Callable, Iterator

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from hf_w8a8.selection.rules import linear_layers, stacked_experts


def matrices(model: nn.Module) -> dict[str, torch.Tensor]:
    """The weights of linear layers and experts, by the names that `summary` gives them."""
    return {name: layer.weight for name, layer in linear_layers(model).items()} | stacked_experts(model)


@torch.no_grad()
def randomize(model: nn.Module, gain: float = 1, opens_gates: bool = True) -> None:
    """transformers starts with weights so small, and gates so closed, that a wrong layer would hardly show."""
    torch.manual_seed(0)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if isinstance(module, nn.Embedding):
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif parameter.ndim > 1 and re.search("weight$|proj$|^w[12]$|^v1$", name):
                is_stack = parameter.ndim == 3 and not isinstance(module, nn.modules.conv._ConvNd)
                width = parameter.shape[-1] if is_stack else parameter[0].numel()
                parameter.normal_(std=gain * (len(parameter) if isinstance(module, Conv1D) else width) ** -0.5)
            elif name.endswith("bias") and not parameter.any():
                parameter.normal_(std=0.05)
            elif re.search(r"\b(q|k|query|key)_?(layer_?)?norm$", path):  # they undo the gain of the scores
                offset = 0 if parameter.any() else 1  # some store their factor minus one
                parameter.uniform_(0.7 * gain - offset, gain - offset)
            elif not parameter.isfinite().all() or (opens_gates and parameter.abs().max() < 0.11):
                parameter.uniform_(0.3, 0.6) if parameter.squeeze().ndim < 2 else parameter.normal_(std=0.1)


@contextlib.contextmanager
def changed(tensors: list[torch.Tensor], change: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[None]:
    """Each tensor holds `change(tensor)` for a while."""
    kept = [tensor.detach().clone() for tensor in tensors]
    for tensor, value in zip(tensors, kept, strict=True):
        tensor.data.copy_(change(value))
    try:
        yield
    finally:
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.data.copy_(value)
