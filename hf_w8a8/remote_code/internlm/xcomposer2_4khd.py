"""XComposer2-4KHD, which sees an image as an overview and a mosaic of tiles."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn

from hf_w8a8.compat.pictures import opened
from hf_w8a8.remote_code import images
from hf_w8a8.remote_code.internlm.chat import sampling
from hf_w8a8.remote_code.internlm.configuration import InternLMXcomposer2HDConfig
from hf_w8a8.remote_code.internlm.prompts import XCOMPOSER2_SYSTEM, History
from hf_w8a8.remote_code.internlm.xcomposer2 import InternLMXComposer2ForCausalLM


class InternLMXComposer2HDForCausalLM(InternLMXComposer2ForCausalLM):
    config: InternLMXcomposer2HDConfig
    _patches_per_token = 4

    def _add_children(self, config: Any) -> None:
        super()._add_children(config)
        width = self._patches_per_token * config.vision_config.hidden_size
        self.plora_glb_GN = nn.Parameter(torch.zeros(1, 1, width))  # ends the overview
        self.plora_sub_GN = nn.Parameter(torch.zeros(1, 1, 1, width))  # ends each row

    def chat(  # type: ignore[override]
        self,
        tokenizer: Any,
        query: str,
        image: Any = None,
        hd_num: int = 25,
        history: History | None = None,
        streamer: Any = None,
        max_new_tokens: int = 1024,
        do_sample: bool = True,
        num_beams: int = 1,
        temperature: float = 1.0,
        top_p: float = 0.8,
        repetition_penalty: float = 1.005,
        meta_instruction: str = XCOMPOSER2_SYSTEM,
        **generate_kwargs: Any,
    ) -> tuple[str, History]:
        """As the VL model's. Each image is cut into at most `hd_num` tiles."""
        options = {"streamer": streamer, "max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
        options |= sampling(do_sample, temperature, top_p) | {"num_beams": num_beams} | generate_kwargs
        encode = functools.partial(self._encode, hd_num=_checked(hd_num))
        return self._chat(tokenizer, query, image, history, meta_instruction, encode, options)

    def vis_processor(self, image: Any) -> torch.Tensor:
        """A picture to normalized pixels. As the authors', it keeps the size."""
        return images.normalized(opened(image))

    def encode_img(self, image: Any, hd_num: int = 25) -> torch.Tensor | None:
        if image is None:
            return None
        embeds = self._encode(self._at_least_one(image), _checked(hd_num))
        if len(set(map(len, embeds))) > 1:
            raise ValueError("These images differ in their number of tiles. Encode them one at a time.")
        return torch.stack(embeds)

    def _encode(self, listed: Sequence[Any], hd_num: int = 25) -> list[torch.Tensor]:
        return [self._encode_one(image, hd_num) for image in listed]

    def _encode_one(self, image: Any, hd_num: int) -> torch.Tensor:
        vision, device = self.config.vision_config, self._input_device
        size = vision.image_size
        if not torch.is_tensor(image):
            image = images.normalized(images.tiled(opened(image), size, hd_num), device)
        (down, spare_rows), (across, spare_columns) = (divmod(side, size) for side in image.shape[1:])
        if spare_rows or spare_columns or not 1 <= down * across <= images.MAX_TILES:
            raise ValueError(
                f"This model takes tensors of 1 to {images.MAX_TILES} whole tiles of {size} x {size} pixels, "
                f"not {tuple(image.shape[1:])}."
            )
        image = image.to(device)
        overview = F.interpolate(image[None].float(), (size, size), mode="bicubic")
        tiles = rearrange(image, "c (down y) (across x) -> (down across) c y x", y=size, x=size)
        features = self.vit(torch.cat([overview.to(self.dtype), tiles.to(self.dtype)]))
        pieces = self._rows(features[:1], 1), self.plora_glb_GN[0].to(features), self._rows(features[1:], down)
        return self.vision_proj(torch.cat(pieces))

    def _rows(self, features: torch.Tensor, down: int) -> torch.Tensor:
        """Tiles' features to the rows of their mosaic, with each 2 x 2 patches joined into one token."""
        side = self.config.vision_config.image_size // self.config.vision_config.patch_size // 2
        layout = "(down across) (y i x j) c -> (down y) (across x) (i j c)"
        mosaic = rearrange(features, layout, down=down, y=side, x=side, i=2, j=2)
        return torch.cat([mosaic, self.plora_sub_GN[0].to(mosaic).expand(len(mosaic), 1, -1)], 1).flatten(0, 1)


def _checked(hd_num: int) -> int:
    if not isinstance(hd_num, int) or not 1 <= hd_num <= images.MAX_TILES:
        raise ValueError(f"`hd_num` must be a whole number from 1 to {images.MAX_TILES}, not {hd_num!r:.40}.")
    return hd_num
