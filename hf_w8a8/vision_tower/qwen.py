"""Qwen2.5-VL's tower, which takes the patches of all images and videos as one sequence."""

import math
from typing import Any

import torch
from PIL import Image
from torch import nn
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
    Qwen2_5_VisionPatchEmbed,
    Qwen2_5_VisionTransformerPretrainedModel,
)
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from hf_w8a8.models.qwen_vision import checked_grid
from hf_w8a8.vision_tower.base import VisionTower


class PatchEmbedOrSkip(Qwen2_5_VisionPatchEmbed):
    """The tower has no argument for ready embeddings. They come in place of pixels, as [patches, 1, hidden]."""

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return hidden_states[:, 0] if hidden_states.ndim == 3 else super().forward(hidden_states)


class QwenTower(VisionTower):
    _parts = ("visual",)
    _layout = "grid_thw"
    _processor_class = Qwen2VLImageProcessorPil
    _depth_field = "depth"

    def _add_children(self, vision: Any, whole: bool) -> None:
        self.visual, self._is_merged = Qwen2_5_VisionTransformerPretrainedModel(vision), whole
        self.visual.patch_embed.__class__ = PatchEmbedOrSkip
        if not whole:
            # The tower takes its merger's rows out of window order. These rows are the blocks' patches, side by side.
            self.visual.merger = nn.Sequential(nn.Unflatten(0, (-1, vision.spatial_merge_size**2)), nn.Flatten())

    def _published_settings(self) -> dict[str, Any]:
        vision = self.visual.config
        token = (vision.patch_size * vision.spatial_merge_size) ** 2
        settings = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
        return settings | {
            "merge_size": vision.spatial_merge_size,
            "min_pixels": 4 * token,
            "max_pixels": 16384 * token,
        }

    def _preprocess(self, images: list[Image.Image]) -> tuple[torch.Tensor, Any]:
        batch = self.image_processor(images, return_tensors="pt")
        return batch["pixel_values"], batch["image_grid_thw"]

    def _encode(self, tensor: torch.Tensor, layout: Any, is_embedded: bool) -> tuple[torch.Tensor, list[int]]:
        vision = self.visual.config
        pixels = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        name, width = ("patch_embeddings", vision.hidden_size) if is_embedded else ("pixel_values", pixels)
        if tensor.ndim != 2 or tensor.shape[1] != width:
            raise ValueError(f"`{name}` must have shape [patches, {width}], not {tuple(tensor.shape)}.")
        rows = None if layout is None else torch.atleast_2d(torch.as_tensor(layout))
        grid = checked_grid(rows, len(tensor), vision.spatial_merge_size)

        tensor = self._placed(tensor).contiguous()
        grid_thw = torch.tensor(grid, device=tensor.device)
        tokens = self.visual(tensor[:, None] if is_embedded else tensor, grid_thw, return_dict=True).pooler_output
        if self._is_merged:
            return tokens, [math.prod(each) // vision.spatial_merge_size**2 for each in grid]
        return tokens.reshape(len(tensor), -1), list(map(math.prod, grid))
