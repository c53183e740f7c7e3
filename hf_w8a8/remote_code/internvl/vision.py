"""InternViT-300M and -6B, with the published module names."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutput, BaseModelOutputWithPooling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.internvl.modeling_internvl import (
    InternVLVisionMLP,
    InternVLVisionRMSNorm,
    eager_attention_forward,
)
from transformers.utils.output_capturing import capture_outputs

from hf_w8a8.remote_code.base import Replacement, refuse
from hf_w8a8.remote_code.internvl.configuration import InternVisionConfig

_NORMS = {"layer_norm": nn.LayerNorm, "rms_norm": InternVLVisionRMSNorm}


class InternVisionEmbeddings(nn.Module):
    def __init__(self, config: InternVisionConfig) -> None:
        super().__init__()
        self.side, width = config.image_size // config.patch_size, config.hidden_size
        self.class_embedding = nn.Parameter(torch.empty(1, 1, width))
        self.position_embedding = nn.Parameter(torch.empty(1, 1 + self.side**2, width))
        self.patch_embedding = nn.Conv2d(config.num_channels, width, config.patch_size, config.patch_size)

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """[images, channels, height, width] to [images, 1 + patches, hidden]."""
        patches = self.patch_embedding(pixel_values.to(self.class_embedding.dtype))
        tokens = torch.cat([self.class_embedding.expand(len(patches), -1, -1), patches.flatten(2).mT], 1)
        return tokens + self._positions(patches.shape[2:])

    def _positions(self, grid: torch.Size) -> torch.Tensor:
        table = self.position_embedding
        if grid == (self.side, self.side):
            return table
        square = table[:, 1:].float().mT.unflatten(2, (self.side, self.side))
        resized = F.interpolate(square, grid, mode="bicubic").flatten(2).mT
        return torch.cat([table[:, :1], resized.to(table.dtype)], 1)


class InternAttention(nn.Module):
    def __init__(self, config: InternVisionConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.config, self.is_causal, self.head_dim = config, False, width // config.num_attention_heads
        self.scale = self.head_dim**-0.5
        self.qkv = nn.Linear(width, 3 * width, config.qkv_bias)
        # Each spans all heads.
        norm = InternVLVisionRMSNorm if config.qk_normalization else nn.Identity
        self.q_norm, self.k_norm = norm(width, config.layer_norm_eps), norm(width, config.layer_norm_eps)
        self.proj = nn.Linear(width, width)

    def forward(self, hidden_states: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        queries, keys, values = self.qkv(hidden_states).chunk(3, -1)
        parts = self.q_norm(queries), self.k_norm(keys), values
        heads = (part.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for part in parts)
        attend = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, eager_attention_forward)
        out, weights = attend(self, *heads, None, dropout=0.0, scaling=self.scale, is_causal=False)
        return self.proj(out.reshape(hidden_states.shape)), weights


class InternVisionEncoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: InternVisionConfig) -> None:
        super().__init__()
        width, norm = config.hidden_size, _NORMS[config.norm_type]
        self.attn, self.mlp = InternAttention(config), InternVLVisionMLP(config)
        self.norm1, self.norm2 = norm(width, config.layer_norm_eps), norm(width, config.layer_norm_eps)
        self.ls1 = nn.Parameter(torch.full((width,), float(config.initializer_factor)))
        self.ls2 = nn.Parameter(torch.full((width,), float(config.initializer_factor)))

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        x = hidden_states + self.attn(self.norm1(hidden_states))[0] * self.ls1
        return x + self.mlp(self.norm2(x)) * self.ls2


class InternVisionEncoder(nn.Module):
    def __init__(self, config: InternVisionConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(InternVisionEncoderLayer(config) for _ in range(config.num_hidden_layers))

    def forward(self, inputs_embeds: torch.Tensor) -> BaseModelOutput:
        x = inputs_embeds
        for layer in self.layers:
            x = layer(x)
        return BaseModelOutput(last_hidden_state=x)


class InternVisionModel(Replacement, PreTrainedModel):
    config: InternVisionConfig
    main_input_name = "pixel_values"
    input_modalities = ("image",)
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules: ClassVar = ["InternVisionEmbeddings", "InternVisionEncoderLayer"]
    _can_record_outputs: ClassVar = {"hidden_states": InternVisionEncoderLayer, "attentions": InternAttention}

    def __init__(self, config: InternVisionConfig) -> None:
        super().__init__(config)
        if config.norm_type not in _NORMS:
            refuse(f"its `norm_type` is {config.norm_type!r}, and not {' or '.join(_NORMS)}")
        if config.hidden_size % config.num_attention_heads:
            raise ValueError(
                f"A width of {config.hidden_size} cannot be split into {config.num_attention_heads} heads."
            )
        self.embeddings, self.encoder = InternVisionEmbeddings(config), InternVisionEncoder(config)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, InternVisionEmbeddings):
            for parameter in module.parameters(recurse=False):
                initialization.normal_(parameter)
        elif isinstance(module, InternVisionEncoderLayer):
            for parameter in module.parameters(recurse=False):
                initialization.constant_(parameter, self.config.initializer_factor)

    def get_input_embeddings(self) -> nn.Module:
        return self.embeddings

    def forward(
        self,
        pixel_values: torch.Tensor | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        pixel_embeds: torch.Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        """`pixel_embeds` [images, 1 + patches, hidden] is the first layer's input, and takes the place of pixels."""
        config = self.config
        if pixel_embeds is None:
            check_pixels(pixel_values, config.num_channels, config.patch_size)
            pixel_embeds = self.embeddings(pixel_values)
        elif pixel_embeds.ndim != 3 or pixel_embeds.shape[2] != config.hidden_size:
            shape = tuple(pixel_embeds.shape)
            raise ValueError(f"`pixel_embeds` must have shape [images, tokens, {config.hidden_size}], not {shape}.")
        # `capture_outputs` sees only keywords, and takes None for False and not for the config's default.
        options = {"output_hidden_states": output_hidden_states, "return_dict": return_dict} | kwargs
        return self._encode(pixel_embeds, **{name: value for name, value in options.items() if value is not None})

    @capture_outputs
    def _encode(self, x: torch.Tensor, **kwargs: Any) -> BaseModelOutputWithPooling:
        x = self.encoder(x).last_hidden_state
        return BaseModelOutputWithPooling(last_hidden_state=x, pooler_output=x[:, 0])


def check_pixels(pixels: Any, channels: int, patch_size: int) -> None:
    """Reads no value, so that it may run in a CUDA graph."""
    if not torch.is_tensor(pixels):
        raise TypeError(f"`pixel_values` must be a tensor of normalized pixels, not {type(pixels).__name__}.")
    fits = pixels.ndim == 4 and len(pixels) and pixels.shape[1] == channels and min(pixels.shape[2:]) >= patch_size
    if not (fits and pixels.is_floating_point()):
        raise ValueError(
            f"`pixel_values` must hold normalized floats of shape [tiles, {channels}, height, width], with at least "
            f"one tile of {patch_size} x {patch_size} pixels. It is {pixels.dtype} of shape {tuple(pixels.shape)}."
        )
