"""From InternViT's patches to the language model's tokens."""

import math
from typing import Any

import torch
from torch import nn

from hf_w8a8.remote_code.base import refuse


def block_side(config: Any) -> int:
    """A token is a square block of patches with this side."""
    return int(1 / config.downsample_ratio)


def make_mlp1(config: Any) -> nn.Sequential:
    features, width = config.vision_config.hidden_size * block_side(config) ** 2, config.llm_config.hidden_size
    return nn.Sequential(nn.LayerNorm(features), nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))


def layers_used(select_layer: int, depth: int) -> int:
    """How many layers lie below the hidden state of that index."""
    if type(select_layer) is not int or not -depth - 1 <= select_layer <= depth:
        raise ValueError(f"The projector reads hidden state {select_layer!r}, but the tower has {depth} layers.")
    return select_layer % (depth + 1)


def is_transposed(ps_version: str) -> bool:
    """The first models were trained on tokens that go column by column."""
    if (version := str(ps_version).strip().lower()) not in ("v1", "v2"):
        refuse(f"its `ps_version` is {ps_version!r}, and not v1 or v2")
    return version == "v1"


def tokens_per_tile(pixels: torch.Tensor, patch_size: int, side: int) -> int:
    height, width = pixels.shape[2:]
    if height != width or height // patch_size % side:
        raise ValueError(
            f"The projector needs square tiles with a multiple of {side * patch_size} pixels on each side, "
            f"not {height} x {width}."
        )
    return (height // patch_size // side) ** 2


def joined_blocks(patches: torch.Tensor, side: int, transposed: bool = False) -> torch.Tensor:
    """[tiles, patches, hidden] to [tiles, patches / side^2, side^2 * hidden]. A block's patches go row by row."""
    tiles, count, width = patches.shape
    across = math.isqrt(count) // side
    if (across * side) ** 2 != count:
        raise ValueError(f"A tile's {count} patches do not form a square whose side is a multiple of {side}.")
    blocks = patches.reshape(tiles, across, side, across, side * width)
    return blocks.permute((0, 3, 1, 2, 4) if transposed else (0, 1, 3, 2, 4)).reshape(tiles, across**2, -1)
