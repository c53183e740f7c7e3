"""InternLM-XComposer2 7B and VL: InternLM2 with Partial LoRA, behind a CLIP tower."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from hf_w8a8.compat.pictures import opened
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS, ImageTokens
from hf_w8a8.remote_code import images
from hf_w8a8.remote_code.internlm.chat import refuse_what_needs_ids
from hf_w8a8.remote_code.internlm.clip import Tower
from hf_w8a8.remote_code.internlm.configuration import InternLMXcomposer2Config
from hf_w8a8.remote_code.internlm.internlm2 import InternLM2ForCausalLM, InternLM2Model
from hf_w8a8.remote_code.internlm.xcomposer2_chat import ImageChat


def _with_im_mask(method: Any) -> Any:
    """`method`'s signature and an `im_mask`, since `generate` refuses arguments that no signature names."""
    signature = inspect.signature(method)
    *named, rest = signature.parameters.values()
    im_mask = inspect.Parameter("im_mask", inspect.Parameter.KEYWORD_ONLY, default=None)

    def declare(override: Any) -> Any:
        override.__signature__ = signature.replace(parameters=[*named, im_mask, rest])
        return override

    return declare


class InternLMXComposer2Model(InternLM2Model):
    config: InternLMXcomposer2Config


class InternLMXComposer2ForCausalLM(ImageChat, InternLM2ForCausalLM):
    config: InternLMXcomposer2Config
    _keys_to_ignore_on_load_unexpected: ClassVar = [r"rotary_emb\.inv_freq$", r"\.post_layernorm\.", r"\.position_ids$"]
    _telling_shapes = r"Plora_|position_embedding"
    _other_variants = " (XComposer2 7B, VL and 4KHD are supported, XComposer 2.5 is not)"
    _patches_per_token = 1
    _decoder_class = InternLMXComposer2Model

    def _add_children(self, config: Any) -> None:
        super()._add_children(config)
        self.max_length, self.tokenizer = config.max_length, None
        vision, width = config.vision_config, config.hidden_size
        vision.image_size = config.img_size or vision.image_size
        self._tokens_per_view = (vision.image_size // vision.patch_size) ** 2 // self._patches_per_token
        # Ahead of the tower: layers that follow a model's last backbone count as its head, and stay float.
        features = self._patches_per_token * vision.hidden_size
        self.vision_proj = nn.Sequential(nn.Linear(features, width), nn.GELU(), nn.Linear(width, width))
        self.vit = Tower(vision)

    def adjust_generation_fn(self, generation_config: Any, *args: Any, **kwargs: Any) -> None:
        super().adjust_generation_fn(generation_config, *args, **kwargs)
        if generation_config is None:
            self.generation_config.use_cache = True  # the published file says false, a leftover of training

    @_with_im_mask(InternLM2ForCausalLM.forward)
    def forward(self, *args: Any, im_mask: torch.Tensor | None = None, **kwargs: Any) -> Any:
        """`im_mask` [batch, tokens] marks the images in `inputs_embeds`. Tokens that come as ids are always text."""
        embeds = args[4] if len(args) > 4 else kwargs.get("inputs_embeds")
        if im_mask is not None and embeds is not None:
            kwargs[IMAGE_TOKENS] = ImageTokens.of(_checked(im_mask, embeds), embeds.device)
        return super().forward(*args, **kwargs)

    @functools.wraps(InternLM2ForCausalLM.prepare_inputs_for_generation, assigned=())
    def prepare_inputs_for_generation(self, *args: Any, im_mask: torch.Tensor | None = None, **kwargs: Any) -> Any:
        inputs = super().prepare_inputs_for_generation(*args, **kwargs)
        if im_mask is not None and (unseen := inputs.get("inputs_embeds")) is not None:
            inputs["im_mask"] = _checked(im_mask, kwargs["inputs_embeds"])[:, -unseen.shape[1] :]
        return inputs

    @functools.wraps(InternLM2ForCausalLM.generate, assigned=())
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("inputs_embeds") is not None:
            refuse_what_needs_ids(kwargs, *args[1:2], kwargs.get("generation_config"), self.generation_config)
        return super().generate(*args, **kwargs)

    def vis_processor(self, image: Any) -> torch.Tensor:
        """A picture to normalized pixels [3, size, size]."""
        return images.normalized(images.squared(opened(image), self.config.vision_config.image_size))

    def encode_text(self, text: str, add_special_tokens: bool = False) -> torch.Tensor:
        """[1, tokens, hidden]."""
        if self.tokenizer is None:
            raise ValueError("Set `model.tokenizer` before calling encode_text.")
        return self._embed_text(self.tokenizer, text, add_special_tokens)[None]

    def encode_img(self, image: Any) -> torch.Tensor | None:
        """[images, tokens, hidden]."""
        return None if image is None else self._encode(self._at_least_one(image))

    def img2emb(self, image: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """`encode_img`, with its attention mask and the labels that a loss skips."""
        embeds: Any = self.encode_img(self._at_least_one(image))
        ones = embeds.new_ones(embeds.shape[:2], dtype=torch.long)
        return embeds, ones, -100 * ones

    def _at_least_one(self, image: Any) -> list[Any]:
        if not (listed := images.listed(image)):
            raise ValueError("There is no image to encode.")
        return listed

    def _encode(self, listed: Sequence[Any]) -> Any:
        size, device = self.config.vision_config.image_size, self._input_device
        pixels = []
        for image in listed:
            if not torch.is_tensor(image):
                image = images.normalized(images.squared(opened(image), size), device)
            elif image.shape[1:] != (size, size):
                raise ValueError(f"This model takes tensors of {size} x {size} pixels, not {tuple(image.shape[1:])}.")
            pixels.append(image.to(device, self.dtype))
        return self.vision_proj(self.vit(torch.stack(pixels)))


def _checked(im_mask: Any, embeds: torch.Tensor) -> torch.Tensor:
    if not torch.is_tensor(im_mask) or im_mask.shape != embeds.shape[:2]:
        given = tuple(im_mask.shape) if torch.is_tensor(im_mask) else type(im_mask).__name__
        raise ValueError(f"`im_mask` must be a tensor of shape {tuple(embeds.shape[:2])}, like the input, not {given}.")
    return im_mask
