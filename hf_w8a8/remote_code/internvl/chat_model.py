"""InternVL chat: InternViT, a projector and a language model, with the published module names."""

from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig, PreTrainedModel

from hf_w8a8.checkpoint import held_adapters
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.remote_code.base import Replacement
from hf_w8a8.remote_code.internlm.chat import input_device, refuse_what_needs_ids
from hf_w8a8.remote_code.internvl import projector
from hf_w8a8.remote_code.internvl.chat import TileChat
from hf_w8a8.remote_code.internvl.configuration import InternVLChatConfig, language_model_class
from hf_w8a8.remote_code.internvl.templates import template_named
from hf_w8a8.remote_code.internvl.vision import InternVisionModel, check_pixels


class InternVLChatModel(TileChat, Replacement, PreTrainedModel):
    """To transformers, only its language model generates. So that one gets the caches and graphs of decoding."""

    config: InternVLChatConfig
    main_input_name = "pixel_values"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True

    def __init__(
        self,
        config: InternVLChatConfig,
        vision_model: Any = None,
        language_model: Any = None,
        use_flash_attn: bool = True,  # the model cards pass it. `attn_implementation` decides here
    ) -> None:
        super().__init__(config)
        config.update(dict.fromkeys(held_adapters.FIELDS, 0))  # loading merges them
        vision, default_message = config.vision_config, template_named(config.template).system_message
        projector.layers_used(config.select_layer, vision.num_hidden_layers)
        projector.is_transposed(config.ps_version)

        self.template, self.select_layer, self.ps_version = config.template, config.select_layer, config.ps_version
        self.patch_size, self.downsample_ratio = vision.patch_size, config.downsample_ratio
        self.system_message = default_message if config.system_message is None else config.system_message
        self.num_image_token = (config.tile_size // vision.patch_size // projector.block_side(config)) ** 2

        self.vision_model = vision_model or InternVisionModel(vision)
        # Ahead of the language model: layers that follow a model's last backbone count as its head, and stay float.
        self.mlp1 = projector.make_mlp1(config)
        self.language_model = language_model or language_model_class(config.llm_config.to_dict())(config.llm_config)
        self.post_init()

    @property
    def generation_config(self) -> GenerationConfig:
        return self.language_model.generation_config

    @generation_config.setter
    def generation_config(self, value: GenerationConfig) -> None:
        self.language_model.generation_config = value

    @property
    def lm_head(self) -> nn.Module:
        return self.get_output_embeddings()

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.get_output_embeddings()

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.language_model.set_output_embeddings(new_embeddings)

    # PEFT's models for generation look these up. They must not make transformers think that this one generates.
    def __getattr__(self, name: str) -> Any:
        if name in ("prepare_inputs_for_generation", "_prepare_encoder_decoder_kwargs_for_generation"):
            return getattr(self.language_model, name)
        return super().__getattr__(name)

    def extract_feature(self, pixel_values: torch.Tensor) -> torch.Tensor:
        """[tiles, 3, size, size] to the language model's [tiles, tokens, hidden]."""
        tiles, tower = self._as_tiles(pixel_values), self.vision_model
        tiles = tiles.to(input_device(tower), tower.dtype)
        if self.select_layer == -1:
            states = tower(tiles)[0]
        else:
            states = tower(tiles, output_hidden_states=True, return_dict=True).hidden_states[self.select_layer]
        side, transposed = projector.block_side(self), projector.is_transposed(self.ps_version)
        return self.mlp1(projector.joined_blocks(states[:, 1:], side, transposed))

    def forward(
        self,
        pixel_values: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        image_flags: torch.Tensor | None = None,
        past_key_values: Any = None,
        labels: torch.Tensor | None = None,
        use_cache: bool | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """`image_flags` [tiles, 1] is 1 for the tiles that have tokens in `input_ids`. The others are padding."""
        if (embeds := kwargs.pop("inputs_embeds", None)) is not None and not (pixel_values is input_ids is None):
            raise ValueError("`inputs_embeds` takes the place of both `input_ids` and `pixel_values`.")
        features = None if pixel_values is None else self.extract_feature(pixel_values)
        if features is not None and image_flags is not None:
            if image_flags.numel() != len(features):
                raise ValueError(f"`image_flags` has {image_flags.numel()} entries for {len(features)} tile(s).")
            features = features[image_flags.flatten().to(features.device) == 1]
        options = {
            "attention_mask": attention_mask,
            "position_ids": position_ids,
            CACHE: kwargs.pop("cache", past_key_values),
            "labels": labels,
            "use_cache": use_cache,
            "output_attentions": output_attentions,
            "output_hidden_states": output_hidden_states,
            "return_dict": return_dict,
        }
        given = {name: value for name, value in (options | kwargs).items() if value is not None}
        embeds = self._embed(_required(input_ids), features) if embeds is None else embeds
        return self.language_model(inputs_embeds=embeds, **given)

    @torch.no_grad()
    def generate(
        self,
        pixel_values: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        visual_features: torch.Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        output_hidden_states: bool | None = None,
        **generate_kwargs: Any,
    ) -> Any:
        """The new tokens, without the prompt. `visual_features`, from `extract_feature`, take the place of pixels."""
        input_ids = _required(input_ids)
        adapter = getattr(vars(self).get("prepare_inputs_for_generation"), "__self__", None)
        if getattr(getattr(adapter, "active_peft_config", None), "is_prompt_learning", False):
            raise NotImplementedError("InternVL's `generate` would leave out PEFT's virtual tokens. Use LoRA.")
        refuse_what_needs_ids(generate_kwargs, generation_config, self.generation_config)
        if visual_features is None and pixel_values is not None:
            visual_features = self.extract_feature(pixel_values)
        embeds = self._embed(input_ids, visual_features)
        if attention_mask is not None:
            attention_mask = attention_mask.to(embeds.device, non_blocking=embeds.is_cuda)
        if output_hidden_states is not None:
            generate_kwargs["output_hidden_states"] = output_hidden_states
        if generation_config is None:
            generate_kwargs.setdefault("use_cache", True)  # fine-tunes are saved with false
        return self.language_model.generate(
            inputs_embeds=embeds, attention_mask=attention_mask, generation_config=generation_config, **generate_kwargs
        )

    def _embed(self, input_ids: torch.Tensor, features: torch.Tensor | None) -> torch.Tensor:
        """The prompt's embeddings, with the features in the places of the context tokens."""
        device, context = input_device(self.language_model), self.img_context_token_id
        # A blocking copy would wait for the tower.
        ids = input_ids.to(device, non_blocking=device.type == "cuda")
        embeds = self.get_input_embeddings()(ids)
        if context is None:
            if features is None:
                return embeds
            raise ValueError("Set `model.img_context_token_id` to the id of <IMG_CONTEXT>, as `chat` does.")
        places = int((input_ids == context).sum())
        tokens = 0 if features is None else features.shape[:-1].numel()
        if places != tokens:
            raise ValueError(f"`input_ids` holds {places} image context token(s), but the tiles give {tokens}.")
        if features is None:
            return embeds
        if features.shape[-1] != embeds.shape[-1]:
            raise ValueError(f"`visual_features` must be {embeds.shape[-1]} wide, not {features.shape[-1]}.")
        return embeds.masked_scatter((ids == context)[..., None].to(embeds.device), features.to(embeds))

    def _as_tiles(self, pixel_values: Any) -> torch.Tensor:
        tiles = pixel_values[None] if getattr(pixel_values, "ndim", None) == 3 else pixel_values
        check_pixels(tiles, self.config.vision_config.num_channels, self.patch_size)
        projector.tokens_per_tile(tiles, self.patch_size, projector.block_side(self))
        return tiles

    def _checked_tiles(self, pixel_values: Any) -> torch.Tensor | None:
        """For `chat`, whose prompt has `num_image_token` places for each."""
        if pixel_values is None:
            return None
        tiles = self._as_tiles(pixel_values)
        if projector.tokens_per_tile(tiles, self.patch_size, projector.block_side(self)) != self.num_image_token:
            size = self.config.tile_size
            raise ValueError(f"This model takes tiles of {size} x {size} pixels, not {tuple(tiles.shape[2:])}.")
        if not tiles.isfinite().all():  # sampling from NaN would take the GPU down with an assertion
            raise ValueError("`pixel_values` holds NaN or infinite values.")
        return tiles


def _required(input_ids: torch.Tensor | None) -> torch.Tensor:
    if input_ids is None:
        raise ValueError("`input_ids` is missing. The first argument is `pixel_values`, so pass the ids by name.")
    return input_ids
