"""What inference cannot tell of a family. A new one is a file here: see docs/new-family.md."""

import pkgutil
from collections import defaultdict
from typing import Any

from torch import nn

from hf_w8a8.compat.class_swap import class_path
from hf_w8a8.fallback import import_or_log
from hf_w8a8.fusion.family import Family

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


def describes_fusion(family: Family | None) -> bool:
    """One that is listed as `UNFUSED` serves smoothing alone."""
    return family is not None and family not in _UNFUSED


def description_of(layer: nn.Module) -> Family | None:
    """The one that fits the layer's children best."""
    if not (families := _FAMILIES.get(class_path(layer))):
        return None
    children = dict(layer.named_modules())
    return max(families, key=lambda family: sum(name in children for name in (*family.qkv, *family.up)))


def graph_mixin(module: nn.Module) -> type | None:
    """What gives the module CUDA graphs of its own, besides those of decoding."""
    return _GRAPHED.get(class_path(module))
