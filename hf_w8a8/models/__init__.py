"""The model families whose blocks are fused or smoothed. A new one is a file here: see docs/new-family.md."""

import pkgutil
from collections import defaultdict
from typing import Any

from torch import nn

from hf_w8a8.attention.int8 import Int8Attention
from hf_w8a8.compat.class_swap import class_path
from hf_w8a8.fallback import import_or_log
from hf_w8a8.fusion.family import Family, Int8DecoderFamily

_FAMILIES: dict[str, list[Family]] = defaultdict(list)
_UNFUSED: set[Family] = set()
_GRAPHED: dict[str, Any] = {}
for _file in pkgutil.iter_modules(__path__, f"{__name__}."):
    _module = import_or_log(_file.name, f"the family {_file.name.rpartition('.')[2]} is not supported")
    for _kind in ("DECODERS", "ENCODERS", "UNFUSED"):
        for _family in getattr(_module, _kind, ()):
            _FAMILIES[_family.layer_class].append(_family)
    _UNFUSED.update(getattr(_module, "UNFUSED", ()))
    _GRAPHED |= getattr(_module, "GRAPHED", {})


def family_of(layer: nn.Module) -> Family | None:
    """The description of the layer, if there is a fused block for it. The guard will say what is missing."""
    family = description_of(layer)
    if isinstance(family, Int8DecoderFamily):
        return family if isinstance(getattr(layer, family.attention, None), Int8Attention) else None
    return None if family in _UNFUSED else family


def description_of(layer: nn.Module) -> Family | None:
    """The one that fits the layer's children best."""
    if not (families := _FAMILIES.get(class_path(layer))):
        return None
    children = dict(layer.named_modules())
    return max(families, key=lambda family: sum(name in children for name in (*family.qkv, *family.up)))


def graph_mixin(module: nn.Module) -> type | None:
    """What gives the module CUDA graphs of its own, besides those of decoding."""
    return _GRAPHED.get(class_path(module))
