"""A patch embedding as one float matrix product. cuDNN is slow on its few channels and large kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def cuts_patches(module: nn.Module) -> bool:
    """Whether it is a plain convolution whose windows tile the input."""
    if not isinstance(module, nn.Conv2d | nn.Conv3d) or type(module) not in (nn.Conv2d, nn.Conv3d):
        return False
    is_unpadded = module.padding == "valid" or not any(module.padding)
    return is_unpadded and module.kernel_size == module.stride and {module.groups, *module.dilation} == {1}


class PatchProduct:
    """A mixin for such a convolution. The result has its channels last in memory, as the tower will want them."""

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        weight, kernel = self.weight, self.kernel_size
        if input.is_cuda and input.ndim == weight.ndim and input.shape[1] == weight.shape[1]:
            patches = input
            if all(length >= size for length, size in zip(input.shape[2:], kernel, strict=True)):
                for axis, size in enumerate(kernel, start=2):
                    patches = patches.unfold(axis, size, size)
                rows = patches.movedim(1, 1 + len(kernel)).flatten(1 + len(kernel))
                return F.linear(rows, weight.flatten(1), self.bias).movedim(-1, 1)
        return super().forward(input)  # type: ignore[misc]
