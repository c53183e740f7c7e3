"""The family's RoPE angles."""

from typing import Any

import torch
from torch import nn


class RopeAngles(nn.Module):
    """Dynamic scaling follows from the positions of each call, on their device.

    transformers' own module reads the length on the host, which stalls every step, and remembers earlier calls.
    """

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.kind, self.base, self.factor = config.rope
        self.size, self.trained_length = config.head_size, config.max_position_embeddings

    def forward(self, x: torch.Tensor, position_ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        positions, base = position_ids.float(), self.base
        if self.kind == "linear":
            positions = positions / self.factor
        elif self.kind == "dynamic":
            excess = (position_ids.max() + (1 - self.trained_length)).clamp(min=0).float()
            base = base * (excess * (self.factor / self.trained_length) + 1) ** (self.size / (self.size - 2))
        exponents = torch.arange(0, self.size, 2, dtype=torch.float32, device=positions.device) / self.size
        angles = (positions[..., None] * (base**exponents).reciprocal()).repeat(1, 1, 2)
        return angles.cos().to(x.dtype), angles.sin().to(x.dtype)
