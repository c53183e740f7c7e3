"""InternVL's training code saves a model with PEFT's LoRA layers in it. Each weight is merged when it is read."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from hf_w8a8.checkpoint.block_floats import shape_of

METHOD = "unmerged LoRA"
FIELDS = ("use_llm_lora", "use_backbone_lora")  # of its config. Each is a rank.
_SCALING = 2.0  # that code sets alpha to twice the rank
_WRAPPED = re.compile(r"(language_model|vision_model)\.base_model\.model\.(.+)")
_HALVES = ("lora_A.default.weight", "lora_B.default.weight")


def are_announced(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "internvl_chat" and any(map(config.get, FIELDS))


def stored_keys(keys: Iterable[str]) -> dict[str, tuple[str, ...]]:
    """By the key in a plain checkpoint, that of the tensor and then those of its adapter, if it has one."""
    names, found = set(keys), dict[str, tuple[str, ...]]()
    for key in keys:
        if (match := _WRAPPED.fullmatch(key)) and not key.endswith(_HALVES):
            layer = key.removesuffix(".weight").removesuffix(".base_layer")  # older releases of PEFT lack the latter
            halves = [f"{layer}.{half}" for half in _HALVES]
            plain = f"{match[1]}.{match[2]}".replace(".base_layer.", ".")
            found[plain] = (key, *halves) if names.issuperset(halves) else (key,)
    return found


class Merged:
    """It stands where transformers expects a slice of a file."""

    def __init__(self, key: str, weight: Any, down: Any, up: Any) -> None:
        self._key, self._parts = key, (weight, down, up)

    def get_shape(self) -> list[int]:
        return shape_of(self._parts[0])

    def header(self) -> torch.Tensor:
        """It is made from headers, and checks them."""
        weight, down, up = map(shape_of, self._parts)
        if len(down) != 2 or len(up) != 2 or [up[0], down[1]] != weight or up[1] != down[0]:
            raise ValueError(f"The adapter of {self._key} does not fit it: {up} times {down} is not {weight}.")
        return self._parts[0]

    def __getitem__(self, index: Any) -> torch.Tensor:
        weight, down, up = (each[...].float() for each in self._parts)
        return torch.addmm(weight, up, down, alpha=_SCALING)[index]
