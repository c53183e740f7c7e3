"""transformers renames, splits and merges tensors between files and models. Scales must follow their weights.

Files keep the names of the original checkpoint, because the names inside a model change between its releases.
"""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, WeightConverter

from hf_w8a8.checkpoint import experts
from hf_w8a8.compat.private import (
    PrefixChange,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
    why_missing,
)
from hf_w8a8.compat.releases import NEWEST
from hf_w8a8.fallback import describe_error, log_once

# These only regroup or reorder rows (given `dim` 0), so codes and scales can each go through them.
_ROW_OPERATIONS = {"Chunk", "Concatenate", "Interleave", "PermuteForRope"}


class Stored(NamedTuple):
    """The tensor in a file that fills a tensor of the model: as it is, or through a conversion."""

    key: str
    tensor: torch.Tensor
    as_is: bool


class _Rules:
    """A list of conversions, applied to names alone."""

    def __init__(self, conversions: Iterable[Any]) -> None:
        conversions = list(conversions)
        self._renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
        self._converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]

    def apply(self, name: str, reverse: bool = False) -> tuple[str, Any]:
        """The new name, and the converter that the tensor goes through, if any."""
        if not (self._renamings or self._converters):
            return name, None
        name, pattern = rename_source_key(name, self._renamings, self._converters, reverse=reverse)
        return name, next((item for item in reversed(self._converters) if pattern in item.source_patterns), None)


@functools.cache
def _why_opaque() -> str | None:
    """The rules are private. Where we cannot follow them, files hold tensors under their names in the model."""
    try:
        rules = _Rules(_with_twins([WeightRenaming("old.weight", "new.weight")]))
        reverse = _Rules(rule.reverse_transform() for rule in rules._renamings)
        names = rules.apply("old.weight_scale")[0], reverse.apply("new.weight_scale", reverse=True)[0]
        reason = why_missing(PrefixChange, get_model_conversion_mapping)
        if names != ("new.weight_scale", "old.weight_scale"):
            reason = "they do not rename a scale with its weight"
    except Exception as error:
        reason = describe_error(error)
    if reason:
        log_once(f"transformers' rules for renaming tensors cannot be followed ({reason}), so saving renames none")
    return reason


def with_rules_for_scales(conversions: list[Any]) -> list[Any]:
    """Each rule that names `weight` or a stack of experts, followed by its twin for the scales."""
    if not (reason := _why_opaque()):
        return _with_twins(conversions)
    if any(isinstance(conversion, WeightConverter) for conversion in conversions):
        raise ImportError(
            f"This model's tensors are rearranged as they load, by rules that hf_w8a8 cannot follow ({reason}). "
            f"Upgrade hf_w8a8, or install transformers {NEWEST}."
        )
    return conversions


def _with_twins(conversions: list[Any]) -> list[Any]:
    if WeightRenaming("weight", "other").rename_source_key("weight_scale")[1] is not None:
        # Before transformers 5.21, a pattern also matches longer names.
        return list(map(experts.safe_for_longer_names, conversions))
    known = {tuple(conversion._original_source_patterns) for conversion in conversions}
    extended = []
    for conversion in conversions:
        extended.append(conversion)
        sides = conversion._original_source_patterns, conversion._original_target_patterns
        names_weights = all(pattern.removesuffix("$").endswith("weight") for side in sides for pattern in side)
        if experts.fills_a_stack(conversion):
            names_weights = not isinstance(conversion, WeightConverter) or experts.only_stacks(conversion)
        if type(conversion) in (WeightRenaming, WeightConverter) and names_weights:
            sources, targets = ([f"{pattern.removesuffix('$')}_scale" for pattern in side] for side in sides)
            if tuple(sources) not in known:
                steps = {"operations": conversion.operations} if isinstance(conversion, WeightConverter) else {}
                if steps and experts.fills_a_stack(conversion):
                    steps = {"operations": experts.keeping_axes(conversion)}
                twin = type(conversion)(sources, targets, **steps)
                twin.scope_prefix, twin.base_model_prefix = conversion.scope_prefix, conversion.base_model_prefix
                extended.append(twin)
    return extended


def conversions_for_saving(model: PreTrainedModel) -> list[Any]:
    """What `save_pretrained` will reverse, with the rules for scales."""
    if _why_opaque():
        return []
    conversions = getattr(model, "_weight_conversions", None)
    if conversions is None:
        mapping = get_model_conversion_mapping(model, add_legacy=False)
        conversions = [conversion for conversion in mapping if not isinstance(conversion, PrefixChange)]
    return with_rules_for_scales(conversions)


def match_to_model(model: PreTrainedModel, tensors: Mapping[str, torch.Tensor]) -> dict[str, Stored]:
    """A checkpoint's tensors by the names that they have in the model."""
    rules = _loading_rules(model)
    state = model.state_dict()
    # The loader adds or strips the base model's prefix by what the model has, and it has no scales yet.
    added = {key.rpartition(".")[2] for key in tensors if key.endswith(("_scale", "_divisor"))}
    added |= {f"{stack}_scale" for stack in experts.STACKS if added}
    state |= dict.fromkeys((f"{name}.{kind}" for name, _ in model.named_modules() for kind in added), torch.empty(0))

    matched, prefix = {}, f"{model.base_model_prefix}."
    for key, tensor in tensors.items():
        name, converter = rules.apply(key)
        if name.startswith(prefix) and name.removeprefix(prefix) in state:
            name = name.removeprefix(prefix)
        elif prefix + name in state:
            name = prefix + name
        if name not in state and key in state:
            name, converter = key, None
        targets = [name] if converter is None else converter.target_patterns
        for target in targets:
            matched[name.replace(targets[0], target)] = Stored(key, tensor, as_is=converter is None)
    return matched


def is_converted_on_save(model: PreTrainedModel) -> bool:
    """Whether any tensor is named or arranged differently in the file."""
    rules = _saving_rules(model)
    return any(rules.apply(name, reverse=True) != (name, None) for name in model.state_dict())


def count_in_file(model: PreTrainedModel, names: Iterable[str]) -> int:
    """At least this many tensors of the file hold the named ones."""
    rules = _saving_rules(model)
    return len({rules.apply(name, reverse=True)[0] for name in names})


def weights_that_cannot_be_saved(model: PreTrainedModel, names: Iterable[str]) -> set[str]:
    """Those of the named weights and stacks whose codes and scales would not travel together to the file and back."""
    saving, loading = _saving_rules(model), _loading_rules(model)

    def survives(name: str) -> bool:
        weight, scale = name, f"{name}_scale"
        is_stack = name.endswith(experts.STACKS)
        for rules, reverse in ((saving, True), (loading, False)):
            (weight, converter), (scale, _) = rules.apply(weight, reverse=reverse), rules.apply(scale, reverse=reverse)
            if scale != f"{weight}_scale" or (not is_stack and converter is not None and not _keeps_rows(converter)):
                return False
        if is_stack and converter is not None:
            return experts.only_stacks(converter) or experts.transposes_to_fit(converter)
        return True

    return {name for name in names if not survives(name)}


def _keeps_rows(converter: Any) -> bool:
    return all(type(step).__name__ in _ROW_OPERATIONS and getattr(step, "dim", 0) == 0 for step in converter.operations)


def _loading_rules(model: PreTrainedModel) -> _Rules:
    return _Rules(() if _why_opaque() else _with_twins(get_model_conversion_mapping(model)))


def _saving_rules(model: PreTrainedModel) -> _Rules:
    return _Rules(conversion.reverse_transform() for conversion in reversed(conversions_for_saving(model)))
