"""What `load_vision_tower` returns: the part of `encode` that all families share."""

import copy
import os
import warnings
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import torch
from PIL import Image
from transformers import PreTrainedConfig, PreTrainedModel

from hf_w8a8.compat.pictures import opened
from hf_w8a8.remote_code.internlm.chat import input_device


class Encoded(NamedTuple):
    """`embeddings` is [tokens, width], and `ranges[i]` are the rows of image i."""

    embeddings: torch.Tensor
    ranges: list[range]


class VisionTower(PreTrainedModel):
    """A tower and its projector, under the names that they have in the whole model."""

    main_input_name = "pixel_values"
    input_modalities = ("image",)
    _supports_sdpa = _supports_flash_attn = _supports_attention_backend = True

    # The tower's name, and then that of a projector outside it, which the checkpoint need not have.
    _parts: ClassVar[tuple[str, ...]]
    # The argument of `encode` that says which patches belong to which image.
    _layout: ClassVar[str]
    _processor_class: ClassVar[Any]
    _depth_field: ClassVar = "num_hidden_layers"

    def __init__(self, config: PreTrainedConfig, depth: int, whole: bool, announced_tensors: Any = None) -> None:
        """Has the first `depth` layers, and if `whole`, all that follows the layers. `config` is the checkpoint's."""
        super().__init__(config)
        self.announced_tensors, self._has_own_settings = announced_tensors, True
        vision = copy.deepcopy(vision_config(config))
        setattr(vision, self._depth_field, depth)
        self._add_children(vision, whole)
        self.post_init()

    @torch.no_grad()
    def encode(
        self,
        images: Any = None,
        *,
        pixel_values: torch.Tensor | None = None,
        patch_embeddings: torch.Tensor | None = None,
        grid_thw: Any = None,
        tiles_per_image: Any = None,
    ) -> Encoded:
        """Takes one of `images` (paths or PIL images), `pixel_values` and `patch_embeddings` (the first layer's input).

        With the last two, `grid_thw` (Qwen2.5-VL) or `tiles_per_image` (the others) divides them into images.
        """
        inputs = {"images": images, "pixel_values": pixel_values, "patch_embeddings": patch_embeddings}
        if len(given := [name for name, value in inputs.items() if value is not None]) != 1:
            raise TypeError(
                f"encode takes exactly one of {', '.join(inputs)}, and got {' and '.join(given) or 'none'}."
            )
        layouts = {"grid_thw": grid_thw, "tiles_per_image": tiles_per_image}
        for name, value in layouts.items():
            if value is not None and (images is not None or name != self._layout):
                raise TypeError(f"`{name}` does not apply. This tower takes `{self._layout}`, and only with tensors.")

        if images is None:
            tensor, layout = inputs[given[0]], layouts[self._layout]
            if not (torch.is_tensor(tensor) and tensor.is_floating_point()):
                kind = getattr(tensor, "dtype", type(tensor).__name__)
                raise TypeError(f"`{given[0]}` must be a torch tensor of floats, not {kind}.")
        else:
            tensor, layout = self._preprocess(self._open(images))
        embeddings, counts = self._encode(tensor, layout, is_embedded=patch_embeddings is not None)
        return Encoded(embeddings, [range(*ends) for ends in pairwise(accumulate(counts, initial=0))])

    forward = encode

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """A checkpoint of the tower alone, which `load_vision_tower` reads."""
        self.image_processor.save_pretrained(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    def _set_image_processor(self, settings: Mapping[str, Any] | None) -> None:
        self._has_own_settings = settings is not None
        own = {name: value for name, value in (settings or {}).items() if name not in ("auto_map", "processor_class")}
        self.image_processor = self._processor_class.from_dict(own or self._published_settings())

    def _open(self, images: Any) -> list[Image.Image]:
        is_one = isinstance(images, str | bytes) or not isinstance(images, Iterable) or hasattr(images, "shape")
        if not (listed := [images] if is_one else list(images)):
            raise ValueError("The list of images is empty.")
        for image in listed:
            if not isinstance(image, str | os.PathLike | Image.Image):
                raise TypeError(
                    f"An image is a path or a PIL image, not {type(image).__name__}. "
                    "Pass preprocessed pixels as `pixel_values=`."
                )
        if not self._has_own_settings:
            self._has_own_settings = True
            message = "The checkpoint has no preprocessor_config.json, so images get the family's published settings."
            warnings.warn(f"{message} They are in `image_processor`.", stacklevel=4)
        return list(map(opened, listed))

    def _placed(self, tensor: torch.Tensor) -> torch.Tensor:
        tower = self.get_submodule(self._parts[0])
        return tensor.to(input_device(tower), tower.dtype)

    @classmethod
    def _depth(cls, config: Any) -> int:
        return getattr(vision_config(config), cls._depth_field)

    @classmethod
    def _layers_used(cls, config: Any) -> int:
        """By the projector."""
        return cls._depth(config)

    def _add_children(self, vision: Any, whole: bool) -> None:
        raise NotImplementedError

    def _published_settings(self) -> dict[str, Any]:
        raise NotImplementedError

    def _preprocess(self, images: list[Image.Image]) -> tuple[torch.Tensor, Any]:
        """The pixels and their layout."""
        raise NotImplementedError

    def _encode(self, tensor: torch.Tensor, layout: Any, is_embedded: bool) -> tuple[torch.Tensor, list[int]]:
        """[tokens, width], and the number of tokens of each image."""
        raise NotImplementedError


def vision_config(config: Any) -> Any:
    """A tower that was saved alone has no config around its own."""
    return getattr(config, "vision_config", config)
