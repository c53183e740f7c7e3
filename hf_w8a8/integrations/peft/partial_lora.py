"""PEFT on XComposer2, whose linear layers hold two more, which may be targets too."""

from typing import Any

from torch import nn

_HALVES = ("Plora_A", "Plora_B")


class ShowsPartialLora:
    """A mixin for PEFT's layers. PEFT looks for a target under its old path, also after it has wrapped the parent."""

    def __getattr__(self: Any, name: str) -> Any:
        return getattr(self.base_layer, name) if name in _HALVES else super().__getattr__(name)  # type: ignore[misc]

    def __setattr__(self: Any, name: str, value: Any) -> None:
        if name in _HALVES:
            setattr(self.base_layer, name, value)
        else:
            super().__setattr__(name, value)

    def unload_and_optionally_merge_module(self: Any, merge: bool, **options: Any) -> nn.Module:
        """PEFT would not find the inner adapters once this one is gone."""
        layer = self.get_base_layer()
        inner = {name: half for name in _HALVES if hasattr(type(half := getattr(layer, name)), "get_base_layer")}
        for adapted in (*inner.values(), self) if merge else ():
            adapted.merge(**options)
        for name, half in inner.items():
            setattr(layer, name, half.get_base_layer())
        return layer
