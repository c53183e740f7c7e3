"""What smoothing has folded into a module's weights. The model needs none of it, but an adapter does."""

from typing import NamedTuple

import torch
from torch import nn

_ATTRIBUTE = "_w8a8_folds"
# The names of a `Folds`' fields in a calibration and in a checkpoint.
KINDS = ("folded_divisor", "output_divisor")


class Folds(NamedTuple):
    """The module reads the float model's channels divided by `inputs`, and writes them divided by `outputs`.

    Both are float32 vectors on the CPU, or None for a side that is as it was. With neither, the divisors are unknown.
    """

    inputs: torch.Tensor | None = None
    outputs: torch.Tensor | None = None

    @property
    def are_known(self) -> bool:
        return self.inputs is not None or self.outputs is not None


def folds_of(module: nn.Module) -> Folds | None:
    """None for a module whose channels are those of the float model."""
    return vars(module).get(_ATTRIBUTE)


def set_folds(module: nn.Module, folds: Folds | None) -> None:
    vars(module)[_ATTRIBUTE] = folds
