"""Reads the compressed-tensors entry that another tool wrote, and refuses by name what the kernels do not run."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

METHOD = "compressed-tensors"

_FORMATS = ("int-quantized", "naive-quantized")
_PRESETS = ("W8A8", "INT8")  # both stand for weights by channel and dynamic inputs by token
# A transform at these places is part of the stored weights, and leaves nothing to do at run time.
_FOLDED = ("weight_input", "weight_output")


@dataclass(frozen=True)
class Rotation:
    """A Hadamard rotation of some layers' inputs. Without a `block`, it spans each layer's whole width."""

    name: str
    block: int | None
    targets: tuple[str, ...]
    ignore: tuple[str, ...]

    def applies_to(self, names: Collection[str], classes: Collection[str]) -> bool:
        """`names` are those that one module has in the model and in the files."""
        is_target, is_ignored = (
            _matches(patterns, names) or any(name in patterns for name in classes)
            for patterns in (self.targets, self.ignore)
        )
        return is_target and not is_ignored


@dataclass(frozen=True)
class Scheme:
    """`activations` holds "static", "dynamic", or both where groups of layers differ."""

    activations: frozenset[str]
    rotations: tuple[Rotation, ...] = ()
    quantizes_cache: bool = False


def read_scheme(entry: Mapping[str, Any]) -> Scheme:
    """Keys that writers have added or dropped over time may be absent or null."""
    try:
        for key in ("sparsity_config", "moe_sparsity_config"):
            if (sparsity := entry.get(key)) and (layout := sparsity.get("format")) != "dense":
                refuse(f"sparsity ({key}, {layout or 'no format'})")
        if not (groups := entry.get("config_groups")):
            refuse("no quantized layers (config_groups is empty)")
        activations = frozenset(_read_group(name, group, entry.get("format")) for name, group in groups.items())
        transforms = (entry.get("transform_config") or {}).get("config_groups") or {}
        rotations = tuple(rotation for name, group in transforms.items() for rotation in _read_transform(name, group))
    except (AttributeError, KeyError, TypeError, re.error) as error:
        raise ValueError(f"quantization_config in config.json is damaged: {error!r}.") from error
    return Scheme(activations, rotations, quantizes_cache=bool(entry.get("kv_cache_scheme")))


def refuse(what: str) -> NoReturn:
    raise ValueError(
        f"This compressed-tensors checkpoint has {what}, which hf_w8a8 does not run. "
        "Load its float original with W8A8Config, or run this one with the tool that it was made for."
    )


def _read_group(name: str, group: Any, shared_format: str | None) -> str:
    if isinstance(group, list):
        if name.upper() not in _PRESETS:
            refuse(f"the preset scheme {name}")
        activations, layout = "dynamic", shared_format
    else:
        weights, inputs = group.get("weights"), group.get("input_activations")
        if not weights:
            refuse(f"quantized activations without quantized weights ({name})")
        if (kind := _kind_of(weights, "weights", name)) not in ("static channel", "static tensor"):
            refuse(f"weights with {kind} scales ({name})")
        if not inputs:
            refuse(f"weight-only quantization ({name})")
        if (kind := _kind_of(inputs, "activations", name)) not in ("dynamic token", "static tensor"):
            refuse(f"activations with {kind} scales ({name})")
        if group.get("output_activations"):
            refuse(f"quantized output activations ({name})")
        activations, layout = kind.split()[0], group.get("format") or shared_format
    if layout is not None and layout.lower() not in _FORMATS:
        refuse(f"the storage format {layout!r} ({name})")
    return activations


def _kind_of(arguments: Mapping[str, Any], role: str, group: str) -> str:
    """Such as "dynamic token", of symmetric INT8."""
    bits, kind = arguments.get("num_bits", 8), arguments.get("type", "int").lower()
    if (bits, kind) != (8, "int"):
        refuse(f"{bits}-bit {kind} {role} ({group})")
    if not arguments.get("symmetric", True):
        refuse(f"asymmetric {role} ({group})")
    if (size := arguments.get("group_size") or 0) > 0:
        refuse(f"grouped {role} ({group}, groups of {size})")
    strategy = arguments.get("strategy") or ("channel" if size == -1 else "tensor")
    return f"{'dynamic' if arguments.get('dynamic') else 'static'} {strategy.lower()}"


def _read_transform(name: str, group: Mapping[str, Any]) -> Iterator[Rotation]:
    for step in group["apply"]:
        if (location := step["location"]) in _FOLDED:
            continue
        if location != "input":
            refuse(f"a run-time transform at {location!r} ({name})")
        if group["type"] != "hadamard":
            refuse(f"a run-time transform of type {group['type']!r} ({name})")
        if group.get("randomize") or group.get("requires_grad"):
            refuse(f"a randomized or trained Hadamard transform ({name})")
        yield Rotation(name, group.get("head_dim"), _patterns(step["targets"]), _patterns(step.get("ignore") or ()))


def _patterns(listed: Any) -> tuple[str, ...]:
    patterns = (listed,) if isinstance(listed, str) else tuple(listed)
    _matches(patterns, [""])  # so that a damaged one fails here
    return patterns


def _matches(patterns: tuple[str, ...], names: Collection[str]) -> bool:
    expressions = [re.compile(pattern.removeprefix("re:")) for pattern in patterns if pattern.startswith("re:")]
    return any(name in patterns or any(expression.match(name) for expression in expressions) for name in names)


def has_int8_weights(entry: Any) -> bool:
    """Of an entry that may be any tool's, and need not be one that we run."""
    groups = entry.get("config_groups") if isinstance(entry, Mapping) else None
    if not isinstance(groups, Mapping) or entry.get("format") not in _FORMATS:
        return False
    weights = (group.get("weights") or {} for group in groups.values() if isinstance(group, Mapping))
    return any((each.get("num_bits"), each.get("type")) == (8, "int") for each in weights) or any(
        name.upper() in _PRESETS for name in groups
    )


def is_misread_by_transformers(entry: Any) -> bool:
    """Whether its INT8 weights expect a transform at run time, which transformers' own loader skips."""
    transforms = has_int8_weights(entry) and (entry.get("transform_config") or {}).get("config_groups")
    steps = (step for group in (transforms or {}).values() for step in group.get("apply", ()))
    return any(step.get("location") not in _FOLDED for step in steps)
