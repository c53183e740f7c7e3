"""transformers renames, splits and merges tensors between files and models. This follows its rules."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

# These only regroup or reorder rows (given `dim` 0), so codes and scales can each go through them.
_ROW_OPERATIONS = {"Chunk", "Concatenate", "Interleave", "PermuteForRope", "Split"}


class Stored(NamedTuple):
    """The tensor in a file that fills a tensor of the model: as it is, or through a conversion."""

    key: str
    tensor: torch.Tensor
    as_is: bool


def match_to_model(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    """A checkpoint's tensors by the names that they have in the model."""
    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    state = model.state_dict()
    # The loader adds or strips the base model's prefix by what the model has, and it has no scales yet.
    state |= {f"{name}_scale": tensor for name, tensor in state.items() if name.endswith(".weight")}

    matched = {}
    for key, tensor in tensors.items():
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        targets = [name] if pattern is None else by_pattern[pattern].target_patterns
        for target in targets:
            matched[name.replace(targets[0], target)] = Stored(key, tensor, as_is=pattern is None)
    return matched


def is_converted_on_save(model: PreTrainedModel) -> bool:
    """Whether any tensor is named or arranged differently in the file."""
    reversed_conversions = list(_reversed_conversions(model))
    return any(_applies(conversion, name) for name in model.state_dict() for conversion in reversed_conversions)


def layers_that_cannot_be_saved(model: PreTrainedModel, names: list[str]) -> set[str]:
    """Those of the named layers whose codes and scales would not survive the way to the file and back."""
    lost = set()
    for converter in _reversed_conversions(model):
        if isinstance(converter, WeightConverter):
            keeps_rows = all(
                type(step).__name__ in _ROW_OPERATIONS and getattr(step, "dim", 0) == 0 for step in converter.operations
            )
            for name in names:
                if _applies(converter, f"{name}.weight") and not (
                    keeps_rows and _applies(converter, f"{name}.weight_scale")
                ):
                    lost.add(name)
    return lost


def _reversed_conversions(model: PreTrainedModel) -> Iterator[Any]:
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        conversions = get_model_conversion_mapping(model, add_legacy=False)
    return (conversion.reverse_transform() for conversion in conversions)


def _applies(conversion: Any, name: str) -> bool:
    return conversion.rename_source_key(name)[1] is not None
