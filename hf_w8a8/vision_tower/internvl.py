"""transformers' own InternVL, and Intern-S1, which has its layout."""

from typing import Any

import torch
from transformers import InternVLVisionModel
from transformers.models.internvl.modeling_internvl import InternVLMultiModalProjector

from hf_w8a8.remote_code.internvl import projector
from hf_w8a8.vision_tower.base import vision_config
from hf_w8a8.vision_tower.tiled import IMAGENET, TiledTower


class InternVLTower(TiledTower):
    _parts = ("vision_tower", "multi_modal_projector")

    @classmethod
    def _layers_used(cls, config: Any) -> int:
        if (strategy := getattr(config, "vision_feature_select_strategy", "default")) != "default":
            raise ValueError(f"With `vision_feature_select_strategy` {strategy!r}, the projector gets no square grid.")
        return projector.layers_used(_feature_layer(config), cls._depth(config))

    def _add_children(self, vision: Any, whole: bool) -> None:
        # Ahead of the tower: layers that follow a model's last backbone count as its head, and stay float.
        if whole and hasattr(self.config, "text_config"):
            self.multi_modal_projector = InternVLMultiModalProjector(self.config)
        if not whole or _feature_layer(self.config) != -1:
            vision.use_mean_pooling = True  # which only leaves out the final norm
        self.vision_tower = InternVLVisionModel(vision)

    def _published_settings(self) -> dict[str, Any]:
        height, width = vision_config(self.config).image_size
        return IMAGENET | {"size": {"height": height, "width": width}, "min_patches": 1, "max_patches": 12}

    def _hidden_states(self, tensor: torch.Tensor, is_embedded: bool) -> torch.Tensor:
        tower = self.vision_tower
        return tower.layernorm(tower.encoder(tensor)[0]) if is_embedded else tower(tensor)[0]


def _feature_layer(config: Any) -> int:
    return getattr(config, "vision_feature_layer", -1)
