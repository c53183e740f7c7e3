"""The towers that see an image as square tiles, each with a class token ahead of its patches."""

from typing import Any

import torch
from PIL import Image
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import GotOcr2ImageProcessorPil

from hf_w8a8.remote_code.internvl import projector
from hf_w8a8.remote_code.internvl.chat import tile_counts
from hf_w8a8.remote_code.internvl.vision import check_pixels
from hf_w8a8.vision_tower.base import VisionTower, vision_config

IMAGENET = {"image_mean": IMAGENET_DEFAULT_MEAN, "image_std": IMAGENET_DEFAULT_STD}


class TiledTower(VisionTower):
    _layout = "tiles_per_image"
    _processor_class = GotOcr2ImageProcessorPil
    _is_transposed = False

    def _preprocess(self, images: list[Image.Image]) -> tuple[torch.Tensor, Any]:
        # As InternVL's processor calls it, whatever the saved `crop_to_patches` says.
        batch = self.image_processor(images, crop_to_patches=True, return_tensors="pt")
        return batch["pixel_values"], batch["num_patches"]

    def _encode(self, tensor: torch.Tensor, layout: Any, is_embedded: bool) -> tuple[torch.Tensor, list[int]]:
        vision, project = vision_config(self.config), getattr(self, self._parts[1], None)
        patch_size = int(torch.as_tensor(vision.patch_size).max())
        tensor = tensor[None] if tensor.ndim == (2 if is_embedded else 3) else tensor
        if is_embedded:
            _check_embeddings(tensor, vision.hidden_size)
        else:
            check_pixels(tensor, vision.num_channels, patch_size)
            if project is not None:
                projector.tokens_per_tile(tensor, patch_size, projector.block_side(self.config))
        tiles = [1] * len(tensor) if layout is None else tile_counts(layout, len(tensor), self._layout)

        tokens = self._hidden_states(self._placed(tensor), is_embedded)[:, 1:]
        if project is not None:
            tokens = project(projector.joined_blocks(tokens, projector.block_side(self.config), self._is_transposed))
        return tokens.flatten(0, 1), [count * tokens.shape[1] for count in tiles]

    def _hidden_states(self, tensor: torch.Tensor, is_embedded: bool) -> torch.Tensor:
        """[tiles, 1 + patches, hidden]."""
        raise NotImplementedError


def _check_embeddings(tensor: torch.Tensor, width: int) -> None:
    if tensor.ndim != 3 or not len(tensor) or tensor.shape[1] < 2 or tensor.shape[2] != width:
        raise ValueError(
            f"`patch_embeddings` must have shape [tiles, 1 + patches, {width}], with the class token first. "
            f"It has {tuple(tensor.shape)}."
        )
