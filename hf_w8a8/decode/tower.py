"""CUDA graphs for an image tower. On a few images, launching its kernels takes far longer than running them."""

import functools
from typing import Any

import torch

from hf_w8a8.decode.call import CapturedCall, attempt, check_mode, is_on_the_kernels
from hf_w8a8.decode.pool import OwnsGraphs, pool_of

# From about here the GPU sets the pace, and a graph would only hold on to memory.
MAX_PIXELS = 2**20


class GraphedTower(OwnsGraphs):
    """A mixin for a model whose `forward` takes [images, channels, height, width] alone, and gives one tensor."""

    def forward(self: Any, pixel_values: torch.Tensor) -> torch.Tensor:
        plain, pixels = super().forward, pixel_values  # type: ignore[misc]
        if is_on_the_kernels(pixels) and pixels.ndim == 4 and 0 < pixels.numel() <= MAX_PIXELS * pixels.shape[1]:
            with attempt(self, "the image tower"):
                check_mode(pixels.device)
                key = pixels.shape, pixels.dtype, pixels.device
                capture = functools.partial(CapturedCall, self, plain, [pixels])
                with pool_of(self).replay_at_once(self, key, capture, pixels) as features:
                    return features.clone()
        return plain(pixels)
