"""Quantizes experts that the files hold one by one, without stacking them: a stack can be larger than several shards.

Each row has its own scale, so an expert gets the same codes alone as in its stack.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from hf_w8a8.calibration.recipe import Recipe
from hf_w8a8.layers import experts
from hf_w8a8.quantizer.loading import is_finite


class Expert(NamedTuple):
    """One matrix of one expert. `saved_as` is its name in the new files."""

    saved_as: str
    dtype: torch.dtype
    rotate: bool
    factors: torch.Tensor | None

    def quantized(self, key: str, stored: torch.Tensor) -> dict[str, torch.Tensor]:
        if not is_finite(weight := stored.to(self.dtype)):
            raise ValueError(f"{key} holds NaN or infinite values (as {self.dtype}), so the model is unusable.")
        (codes,), (scales,) = experts.quantize_stack(weight[None], self.rotate, self.factors)
        return {self.saved_as: codes, f"{self.saved_as}_scale": scales}


def take_apart(model: PreTrainedModel, stack: str, keys: list[str], recipe: Recipe) -> Mapping[str, Expert]:
    """By the stored `keys` that fill `stack`, which becomes an INT8 placeholder. Empty if it is stored in one piece."""
    owner, _, kind = stack.rpartition(".")
    module, placeholder = model.get_submodule(owner), model.get_parameter(stack)
    saved = {_number_and_role(name): name for name in revert_weight_conversion(model, {stack: placeholder})}
    if len(keys) == 1 or experts.is_transposed(module) or sorted(saved) != sorted(map(_number_and_role, keys)):
        return {}
    converted = recipe.convert_stack(owner, module, kind, placeholder)
    factors = None if kind == "down_proj" else recipe._get(owner, "input_divisor", torch.device("cpu"))
    if factors is not None:
        module.register_buffer("input_divisor", factors)  # the placeholder's is empty
    return {key: Expert(saved[_number_and_role(key)], placeholder.dtype, converted.rotate, factors) for key in keys}


def _number_and_role(name: str) -> tuple[str, ...]:
    """Such as 3.up_proj.weight. What comes before it may be renamed on the way through the model."""
    return tuple(name.split(".")[-3:])
