"""An INT8 layer from another tool's checkpoint, whose Hadamard rotation has other blocks than the kernels' own."""

import torch
from torch import nn

from hf_w8a8.compat.class_swap import change_class
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.ops.reference import ROTATION_BLOCK, hadamard_matrix


class W8A8RotatedLinear(W8A8Linear):
    """It rotates its input in plain torch, in blocks of `rotation_block`, and then runs as a layer without rotation."""

    rotation_block: int

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        fits = input.shape[-1] == self.in_features and input.is_floating_point()
        return super().forward(own_basis(self, input) if fits else input)

    def operands(self, with_images: bool = False) -> None:
        return None

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rotation_block={self.rotation_block}"


def set_rotation(layer: W8A8Linear, block: int) -> None:
    """For a layer without rotation whose codes were rotated in blocks of a power of two that divides its width."""
    if block == ROTATION_BLOCK:
        layer.rotate = True
    else:
        change_class(layer, W8A8RotatedLinear)
        vars(layer)["rotation_block"] = block


def own_basis(layer: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    """Float [..., in_features] into the basis of a `W8A8RotatedLinear`, or back. For other layers, `rows` itself."""
    return rotate_in_blocks(rows, layer.rotation_block) if isinstance(layer, W8A8RotatedLinear) else rows


def rotate_in_blocks(rows: torch.Tensor, block: int) -> torch.Tensor:
    """Each block of a row times the orthonormal Sylvester matrix, which is its own inverse."""
    values, done = rows.float(), 1
    with torch.autocast(rows.device.type, enabled=False):
        # A Sylvester matrix is a Kronecker product of smaller ones, each the corner of the next larger.
        while done < block:
            size = min(block // done, ROTATION_BLOCK)
            factor = (hadamard_matrix(rows.device)[:size, :size] * (ROTATION_BLOCK / size) ** 0.5).float()
            values = (values.reshape(-1, size, done).mT @ factor).mT
            done *= size
    return values.reshape(rows.shape).to(rows.dtype)
