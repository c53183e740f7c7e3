"""XComposer2's CLIP tower: transformers' own parts, under the checkpoint's names and without the last norm."""

import torch
from torch import nn
from transformers import CLIPPreTrainedModel, CLIPVisionConfig
from transformers.models.clip.modeling_clip import CLIPEncoder, CLIPVisionEmbeddings


class ClipFeatures(CLIPPreTrainedModel):
    config: CLIPVisionConfig
    main_input_name = "pixel_values"
    _input_embed_layer = "patch_embedding"

    def __init__(self, config: CLIPVisionConfig) -> None:
        super().__init__(config)
        self.embeddings = CLIPVisionEmbeddings(config)
        self.pre_layrnorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.encoder = CLIPEncoder(config)
        self.post_init()

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """[images, 3, size, size] to the last layer's [images, patches, width], without the class token."""
        return self.encoder(self.pre_layrnorm(self.embeddings(pixel_values))).last_hidden_state[:, 1:]


class Tower(nn.Module):
    def __init__(self, config: CLIPVisionConfig) -> None:
        super().__init__()
        self.vision_tower = nn.ModuleDict({"vision_model": ClipFeatures(config)})

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        return self.vision_tower["vision_model"](pixel_values)
