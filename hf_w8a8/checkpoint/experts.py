"""Stacked experts between files and models. Files mostly hold them one by one, each with its own `weight_scale`."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from transformers import MergeModulelist, SplitModulelist, WeightConverter

STACKS = ("gate_up_proj", "up_proj", "down_proj")


class _Split(SplitModulelist):
    """Before 5.23, transformers squeezes every axis, and so would save scales of another shape."""

    def convert(self, *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        parts = super().convert(*args, **kwargs)
        return {name: part[:, None] if part.ndim == 1 else part for name, part in parts.items()}


class _Merge(MergeModulelist):
    def convert(self, input_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
        """hf_w8a8 0.1 saved such squeezed scales on transformers 5.21 and 5.22."""
        stacks = super().convert(input_dict, *args, **kwargs)
        return {
            name: each[..., None] if each.ndim == 2 and each.shape[1] > 1 else each for name, each in stacks.items()
        }

    @property
    def reverse_op(self) -> _Split:
        return _Split(self.dim)


def fills_a_stack(conversion: Any) -> bool:
    return all(pattern.removesuffix("$").endswith(STACKS) for pattern in conversion._original_target_patterns)


def only_stacks(converter: Any) -> bool:
    """Whether it stacks the experts and joins their rows, which codes and scales can each go through."""
    first, *rest = converter.operations
    joins_rows = all(type(step).__name__ == "Concatenate" and step.dim == 1 for step in rest)
    return isinstance(first, MergeModulelist) and first.dim == 0 and joins_rows


def keeping_axes(converter: Any) -> list[Any]:
    """The operations of a converter that `only_stacks`, for scales too."""
    return [_Merge(0), *converter.operations[1:]]


def transposes_to_fit(converter: Any) -> bool:
    """Such a rule leaves codes alone, since they have the shape that the model expects."""
    return all(type(step).__name__ == "Transpose" and step.check_dims for step in converter.operations)


def safe_for_longer_names(conversion: Any) -> Any:
    """The rule for transformers before 5.21, where a stack's pattern also matches the name of its scales."""
    if type(conversion) is not WeightConverter or not fills_a_stack(conversion):
        return conversion
    sides = conversion._original_source_patterns, conversion._original_target_patterns
    if only_stacks(conversion):
        changed = WeightConverter(*map(list, sides), keeping_axes(conversion))
    elif transposes_to_fit(conversion):
        anchored = ([f"{pattern.removesuffix('$')}$" for pattern in side] for side in sides)
        changed = WeightConverter(*anchored, conversion.operations)
    else:
        return conversion
    for name in ("scope_prefix", "base_model_prefix", "force_cpu"):
        setattr(changed, name, getattr(conversion, name))
    return changed


def stored_as_int8(contents: Mapping[str, Any], module: str, stacks: Iterable[str]) -> bool:
    """Whether a checkpoint holds these stacks of a module in INT8. Raises if it holds a part of them."""
    wanted = {f"{module}.{stack}{kind}": kind for stack in stacks for kind in ("", "_scale")}
    if all(
        name not in contents or (not kind and contents[name].tensor.is_floating_point())
        for name, kind in wanted.items()
    ):
        return False
    for name, kind in wanted.items():
        if name not in contents:
            raise ValueError(f"The checkpoint is incomplete: {name} is missing.")
        if not kind and (dtype := contents[name].tensor.dtype) != torch.int8:
            raise ValueError(f"{contents[name].key} has a scale, so it should be int8, but it is {dtype}.")
    return True
