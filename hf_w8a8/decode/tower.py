"""CUDA graphs for an image tower. On a few images, launching its kernels takes far longer than running them."""

import functools
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import nn

from hf_w8a8.decode import capture
from hf_w8a8.decode.attention import Uncapturable
from hf_w8a8.decode.pool import OwnsGraphs, pool_of
from hf_w8a8.logs import log_once
from hf_w8a8.ops.dispatch import route_for

# From about here the GPU sets the pace, and a graph would only hold on to memory.
MAX_PIXELS = 2**20


class GraphedTower(OwnsGraphs):
    """A mixin for a model whose `forward` takes [images, channels, height, width] alone, and gives one tensor."""

    def forward(self: Any, pixel_values: torch.Tensor) -> torch.Tensor:
        plain = super().forward  # type: ignore[misc]
        if _could_gain(pixel_values):
            pool, key = pool_of(self), (pixel_values.shape, pixel_values.dtype, pixel_values.device)
            try:
                if reason := _why_not_this_call(pixel_values.device) or pool.look_over(self):
                    raise Uncapturable(reason)
                pool.last_obstacle = None
                return pool.replay(key, functools.partial(_CapturedTower, self, plain, pixel_values), pixel_values)
            except Uncapturable as obstacle:
                pool.last_obstacle = str(obstacle)
                log_once(f"the image tower runs without a CUDA graph: {obstacle}")
        return plain(pixel_values)


class _CapturedTower:
    def __init__(self, tower: nn.Module, forward: Callable[..., torch.Tensor], pixels: torch.Tensor) -> None:
        self._streams = capture.StreamOrder(pixels.device)
        self._streams.follow()
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._pixels = fixed = pixels.clone(memory_format=torch.contiguous_format)

            def rehearse() -> None:
                with capture.Rehearsal(chain([fixed], tower.parameters(), tower.buffers()), fixed.device):
                    forward(fixed)

            self._replay, self._features = capture.capture(rehearse, lambda: forward(fixed), fixed.device)

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        self._streams.follow()
        self._pixels.copy_(pixels)
        self._replay()
        return self._features.clone()


def _could_gain(pixels: torch.Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(pixels) is not torch.Tensor or pixels.ndim != 4:
        return False
    if pixels.is_meta or (pixels.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    count, _, height, width = pixels.shape
    return 0 < count * height * width <= MAX_PIXELS and route_for(pixels.device).cache is not None


def _why_not_this_call(device: torch.device) -> str | None:
    if torch.is_grad_enabled():
        return "gradients are on (use torch.no_grad)"
    return "autocast is on" if torch.is_autocast_enabled(device.type) else None
