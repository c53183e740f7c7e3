"""Makes room in an empty model for the divisors and static scales of a checkpoint, and checks them."""

from collections.abc import Mapping

import torch
from torch import nn

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.checkpoint.format import MARKER
from hf_w8a8.checkpoint.headers import keys_in
from hf_w8a8.checkpoint.identity import entry_beside
from hf_w8a8.checkpoint.key_mapping import Stored
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.models import opt


def add_placeholders(
    model: nn.Module, config: W8A8Config, stored: Mapping[str, Stored], files: list[str] | None
) -> None:
    """The model's INT8 layers are already converted."""

    def placeholder(name: str, length: int) -> torch.Tensor:
        if name not in stored:
            raise ValueError(f"The checkpoint is incomplete: {name} is missing.")
        key, tensor, as_is = stored[name]
        if tensor.dtype != torch.float32 or (as_is and tensor.shape != (length,)):
            raise ValueError(
                f"{key} should be float32 of shape ({length},), but is {tensor.dtype} {tuple(tensor.shape)}."
            )
        return torch.empty(length, dtype=torch.float32, device="meta")

    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if isinstance(module, W8A8Linear)}
    for name, layer in layers.items():
        if f"{name}.input_divisor" in stored:
            layer.register_buffer("input_divisor", placeholder(f"{name}.input_divisor", layer.in_features))
        if config._is_static and config.calibration:
            layer.register_buffer("input_scale", placeholder(f"{name}.input_scale", 1))
    stacked = {name: module for name, module in modules.items() if isinstance(module, W8A8Experts)}
    for name, module in stacked.items():
        if f"{name}.input_divisor" in stored:
            _, _, width = next(iter(module.stack_shapes.values()))
            module.register_buffer("input_divisor", placeholder(f"{name}.input_divisor", width))
    if config._is_static and config.calibration and not config.rotate:
        for name, attention in opt.attentions(model, layers).items():
            opt.convert_attention(attention, [placeholder(f"{name}.{scale}", 1) for scale in SCALES])

    for name in stored:
        owner, _, kind = name.rpartition(".")
        # A whole part that this class lacks, such as a head, takes its divisors with it.
        if kind == "input_divisor" and owner not in layers | stacked and not _is_stored_int8(owner, stored):
            raise ValueError(
                f"{name} belongs to no INT8 layer of {type(model).__name__} in this release of transformers."
            )
    if files:
        _check_count(files)


def _is_stored_int8(name: str, stored: Mapping[str, Stored]) -> bool:
    return f"{name}.weight_scale" in stored or f"{name}.down_proj_scale" in stored


def _check_count(files: list[str]) -> None:
    saved = entry_beside(files[0]).get(MARKER, {}).get("divisors", 0)
    if (found := sum(key.endswith(".input_divisor") for file in files for key in keys_in(file))) < saved:
        raise ValueError(f"The checkpoint is incomplete: it has {found} of its {saved} `input_divisor` tensors.")
