"""`load_vision_tower`: which tensors of a checkpoint a tower needs, and that they are all there."""

import copy
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NoReturn

import torch
from transformers import InternVLConfig, InternVLVisionConfig, Qwen2_5_VLConfig
from transformers.models.qwen2_5_vl.configuration_qwen2_5_vl import Qwen2_5_VLVisionConfig

from hf_w8a8.checkpoint.format import is_ours
from hf_w8a8.checkpoint.headers import refuse_other_method
from hf_w8a8.checkpoint.hub import HUB_OPTIONS, Checkpoint
from hf_w8a8.config import W8A8Config, checked_config
from hf_w8a8.remote_code.internvl.configuration import InternVisionConfig, InternVLChatConfig
from hf_w8a8.remote_code.internvl.intern_s1 import InternS1Config, InternS1VisionConfig
from hf_w8a8.vision_tower.base import VisionTower, vision_config
from hf_w8a8.vision_tower.intern_vit import InternViTTower, InternVLChatTower
from hf_w8a8.vision_tower.internvl import InternVLTower
from hf_w8a8.vision_tower.qwen import QwenTower

_TOWERS: dict[Any, type[VisionTower]] = {
    InternVisionConfig: InternViTTower,
    InternVLChatConfig: InternVLChatTower,
    InternVLConfig: InternVLTower,
    InternVLVisionConfig: InternVLTower,
    InternS1Config: InternVLTower,
    InternS1VisionConfig: InternVLTower,
    Qwen2_5_VLConfig: QwenTower,
    Qwen2_5_VLVisionConfig: QwenTower,
}


def load_vision_tower(
    checkpoint: str | os.PathLike[str],
    quantization_config: W8A8Config | None = None,
    *,
    stop_after: int | None = None,
    dtype: torch.dtype | str | None = "auto",
    device_map: Any = None,
    attn_implementation: str | None = None,
    trust_remote_code: bool | None = None,
    **hub_options: Any,
) -> VisionTower:
    """The vision tower and projector of InternViT, InternVL, Intern-S1 or Qwen2.5-VL, without the language model.

    Args:
        checkpoint: A folder or a Hub id. Shards that hold none of the tower's tensors are not read or downloaded.
        quantization_config: Makes a float tower INT8. One that hf_w8a8 saved in INT8 needs none.
        stop_after: Load only this many layers, and no projector. `encode` then gives a row for each patch.
        dtype: As for `from_pretrained`, like `device_map` and `attn_implementation`.
        trust_remote_code: Has no effect, since a checkpoint's code is never run.
        hub_options: `revision`, `token`, `cache_dir`, `subfolder`, `local_files_only`, `force_download`, `proxies`.
    """
    if not isinstance(checkpoint, str | os.PathLike):
        raise TypeError(f"load_vision_tower() takes a folder or a Hub id, not {type(checkpoint).__name__}.")
    if quantization_config is not None:
        checked_config(quantization_config, "load_vision_tower")
    if unknown := hub_options.keys() - set(HUB_OPTIONS):
        raise TypeError(f"load_vision_tower() has no option {min(unknown)!r}. See its docstring for those it has.")

    source = Checkpoint(checkpoint, hub_options)
    family, config = _family_and_config(source)
    depth = family._depth(config)
    if stop_after is not None and (type(stop_after) is not int or not 1 <= stop_after <= depth):
        raise ValueError(f"`stop_after` must be a number of layers from 1 to {depth}, not {stop_after!r}.")
    extent = {"depth": stop_after or family._layers_used(config), "whole": stop_after is None}

    entry = source.config.get("quantization_config") or {}
    tensors = _read(source, family, config, extent, entry)
    # The tower of a quantized model may have been left in float.
    if is_ours(entry) and any(tensor.dtype == torch.int8 for tensor in tensors.values()):
        config.quantization_config = _without_text_options(W8A8Config.from_dict(entry)).to_dict()
    tower = family.from_pretrained(
        None,
        config=config,
        state_dict=tensors,
        announced_tensors={name: tensor.to("meta") for name, tensor in tensors.items()},
        quantization_config=quantization_config and _without_text_options(quantization_config),
        dtype=dtype,
        device_map=device_map,
        use_kernels=False,
        **extent | ({"attn_implementation": attn_implementation} if attn_implementation else {}),
    )
    tower._set_image_processor(source.image_settings())
    return tower


def _family_and_config(source: Checkpoint) -> tuple[type[VisionTower], Any]:
    kind = source.config.get("model_type")
    for config_class, family in _TOWERS.items():
        if config_class.model_type == kind:
            fields = _without_quantization(source.config)
            if fields.get("architectures") == [family.__name__]:  # saved by the tower itself
                del fields["architectures"]
            return family, config_class.from_dict(fields)
    has_one = "vision_config" in source.config
    raise ValueError(
        f"{source.name} has no vision tower{' of a supported family' * has_one}: its model type is {kind!r}. "
        "load_vision_tower reads InternViT, InternVL, Intern-S1 and Qwen2.5-VL."
    )


def _without_quantization(fields: Mapping[str, Any]) -> dict[str, Any]:
    kept = {name: value for name, value in fields.items() if name != "quantization_config"}
    return {name: _without_quantization(value) if isinstance(value, dict) else value for name, value in kept.items()}


def _without_text_options(config: W8A8Config) -> W8A8Config:
    """So that the whole model's config serves, with no warning that they have no effect."""
    config = config._fresh_copy()
    config.kv_cache, config.quantize_lm_head = None, False
    return config


def _read(
    source: Checkpoint, family: type[VisionTower], config: Any, extent: dict[str, Any], entry: Mapping[str, Any]
) -> dict[str, torch.Tensor]:
    """The tensors by their names in the tower. transformers would only warn of a misfit, and run on random weights."""

    def refuse(cause: str) -> NoReturn:
        if entry and not is_ours(entry):
            refuse_other_method(f"{entry.get('quant_method')}: {cause}")
        raise ValueError(f"The vision tower of {source.name} does not fit its config.json: {cause}.")

    index, needed = source.index(), _shapes(family, config, **extent)
    names = _visual_names(index, family, is_alone=vision_config(config) is config)
    if not names:
        raise ValueError(f"{source.name} has no vision tower: none of its tensors is under `{family._parts[0]}`.")
    # Scales and divisors go with their weight.
    owners = {
        key: re.sub(r"(weight_scale|input_scale|input_divisor)$", "weight", name) if is_ours(entry) else name
        for key, name in names.items()
    }
    known = set(_shapes(family, config, depth=family._depth(config), whole=True))
    known |= {f"{family._parts[0]}.layernorm.{name}" for name in ("weight", "bias")}  # unused below the last layer
    if strays := [key for key, owner in owners.items() if owner not in known and not key.endswith(".inv_freq")]:
        refuse(f"it holds {min(strays)}, which is no part of the tower")
    if missing := needed.keys() - set(names.values()):
        refuse(f"it lacks {min(missing)}")

    shards = defaultdict(set)
    for key, owner in owners.items():
        if owner in needed:
            shards[index[key]].add(key)
    tensors = {names[key]: tensor for file, keys in shards.items() for key, tensor in source.read(file, keys).items()}
    for name in sorted(needed):
        if name not in tensors:
            refuse(f"its index lists {name}, but that file does not hold it")
        is_float = tensors[name].is_floating_point() and tensors[name].element_size() > 1
        if is_float == (f"{name}_scale" in tensors):
            refuse(f"{name} is {tensors[name].dtype} and has {'a' if is_float else 'no'} scale")
        if is_float and tensors[name].shape != needed[name]:  # the quantizer checks the codes, which are padded
            refuse(f"{name} has shape {tuple(tensors[name].shape)}, and not {needed[name]}")
    return tensors


def _shapes(family: type[VisionTower], config: Any, **extent: Any) -> dict[str, tuple[int, ...]]:
    with torch.device("meta"):
        tensors = family(copy.deepcopy(config), **extent).state_dict()
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _visual_names(keys: Mapping[str, str], family: type[VisionTower], is_alone: bool) -> dict[str, str]:
    """The name in the tower of each visual tensor. Some releases of transformers save them under `model.`."""
    prefixes = tuple(f"{part}." for part in family._parts)
    names = {
        key: prefixes[0] + key.removeprefix(prefixes[0]) if is_alone else key.removeprefix("model.") for key in keys
    }
    return {key: name for key, name in names.items() if name.startswith(prefixes)}
