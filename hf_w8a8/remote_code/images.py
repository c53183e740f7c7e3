"""From the images that users pass to XComposer2's pixels, as its authors prepare them."""

import math
import os
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.image_utils import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from hf_w8a8.compat.pictures import WHITE

# The authors go up to 55. More than this would not fit into the model's 32768 positions.
MAX_TILES = 200


def listed(image: Any) -> list[Any]:
    """One entry for each image. A tensor is [3, height, width], or a batch of those."""
    images: list[Any] = []
    for item in image if isinstance(image, list | tuple) else [] if image is None else [image]:
        if isinstance(item, str | os.PathLike | Image.Image):
            images.append(item)
        elif not torch.is_tensor(item):
            raise TypeError(f"An image is a path, a PIL image or a tensor, not {type(item).__name__}.")
        elif item.ndim not in (3, 4) or item.shape[-3] != 3 or not item.is_floating_point():
            raise ValueError(
                "An image tensor holds normalized floats of shape [3, height, width] or [n, 3, height, width], as "
                f"`vis_processor` gives them. This one is {item.dtype} of shape {tuple(item.shape)}."
            )
        elif not item.isfinite().all():  # sampling from NaN would take the GPU down with an assertion
            raise ValueError("An image tensor holds NaN or infinite values.")
        else:
            images += item.unbind() if item.ndim == 4 else [item]
    return images


def normalized(image: Image.Image, device: torch.device | None = None) -> torch.Tensor:
    """Float32 [3, height, width]. The bytes travel to the device first, since they are the smallest form."""
    pixels = torch.from_numpy(np.array(image)).to(device)
    mean, deviation = torch.tensor([OPENAI_CLIP_MEAN, OPENAI_CLIP_STD], dtype=torch.float32, device=pixels.device)
    return ((pixels.float() / 255 - mean) / deviation).permute(2, 0, 1)


def squared(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), Image.Resampling.BICUBIC)


def tiled(image: Image.Image, tile: int, hd_num: int) -> Image.Image:
    """As large as fits into `hd_num` tiles at its own aspect ratio, centred on white up to whole tiles."""
    if image.width < image.height:
        return tiled(image.transpose(Image.Transpose.TRANSPOSE), tile, hd_num).transpose(Image.Transpose.TRANSPOSE)
    ratio = image.width / image.height
    width = tile * max(across for across in range(1, hd_num + 1) if across * math.ceil(across / ratio) <= hd_num)
    height = max(int(width / ratio), 1)
    canvas = Image.new("RGB", (width, height + -height % tile), WHITE)
    canvas.paste(image.resize((width, height), Image.Resampling.BILINEAR), (0, -height % tile // 2))
    return canvas
