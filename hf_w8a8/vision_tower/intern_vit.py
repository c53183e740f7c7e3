"""InternViT, saved alone or inside InternVL chat."""

from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image, ImageOps
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from hf_w8a8.remote_code.internvl import projector
from hf_w8a8.remote_code.internvl.vision import InternVisionModel
from hf_w8a8.vision_tower.tiled import IMAGENET, TiledTower


class InternViTTower(TiledTower):
    """Its model cards take one centred square of each image."""

    _parts = ("vision_model", "mlp1")
    _processor_class = CLIPImageProcessorPil

    def _add_children(self, vision: Any, whole: bool) -> None:
        self.vision_model = InternVisionModel(vision)

    def _published_settings(self) -> dict[str, Any]:
        return IMAGENET | {"size": self.config.image_size, "crop_size": self.config.image_size}

    def _preprocess(self, images: list[Image.Image]) -> tuple[torch.Tensor, Any]:
        return self.image_processor(images, return_tensors="pt")["pixel_values"], None

    def _hidden_states(self, tensor: torch.Tensor, is_embedded: bool) -> torch.Tensor:
        return (self.vision_model(pixel_embeds=tensor) if is_embedded else self.vision_model(tensor))[0]


class InternVLChatTower(InternViTTower):
    _processor_class = TiledTower._processor_class

    @classmethod
    def _layers_used(cls, config: Any) -> int:
        return projector.layers_used(config.select_layer, cls._depth(config))

    def _add_children(self, vision: Any, whole: bool) -> None:
        if whole:  # ahead of the tower: layers that follow a model's last backbone count as its head, and stay float
            self.mlp1 = projector.make_mlp1(self.config)
            self._is_transposed = projector.is_transposed(self.config.ps_version)
        super()._add_children(vision, whole)

    def _set_image_processor(self, settings: Mapping[str, Any] | None) -> None:
        """The tiling is in config.json. The published preprocessor_config.json is the bare tower's, and goes unused."""
        is_for_tiles = settings is not None and "max_patches" in settings  # as `save_pretrained` writes it
        super()._set_image_processor(settings if is_for_tiles else self._published_settings())

    def _published_settings(self) -> dict[str, Any]:
        config = self.config
        least, most = (config.min_dynamic_patch, config.max_dynamic_patch) if config.dynamic_image_size else (1, 1)
        size = {"height": config.tile_size, "width": config.tile_size}
        return IMAGENET | {"size": size, "min_patches": least, "max_patches": most}

    def _preprocess(self, images: list[Image.Image]) -> tuple[torch.Tensor, Any]:
        if self.config.pad2square and not self.config.dynamic_image_size:
            images = [_squared(image, self.image_processor.image_mean) for image in images]
        pixels, counts = TiledTower._preprocess(self, images)
        if self.config.use_thumbnail:
            return pixels, counts
        # transformers always adds one after an image of several tiles.
        tiles = [each[: max(len(each) - 1, 1)] for each in pixels.split(counts.tolist())]
        return torch.cat(tiles), list(map(len, tiles))


def _squared(image: Image.Image, colour: Any) -> Image.Image:
    across, down = (max(image.size) - side for side in image.size)
    border = across // 2, down // 2, across - across // 2, down - down // 2
    return ImageOps.expand(image, border, tuple(int(255 * channel) for channel in colour))
