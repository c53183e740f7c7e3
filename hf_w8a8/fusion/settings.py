"""What a proof takes for granted besides the layer's code. A change of it calls for a new proof."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import nn

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.layers.linear import is_linear

ABSENT = object()
_NO_SETTINGS = ("training", "forward", "gradient_checkpointing")


def settings_of(module: nn.Module) -> dict[str, Any]:
    """Its public attributes, as they are now."""
    own = vars(module).items()
    return {name: _kept(value) for name, value in own if name[0] != "_" and name not in _NO_SETTINGS}


def _kept(value: Any) -> Any:
    return copy.copy(value) if isinstance(value, list | dict | set) else value


class Settings:
    """The classes and attributes of a layer's children, and the entries of configs that its code has read."""

    def __init__(self, children: dict[str, Any]) -> None:
        self._classes = {path: type(child) for path, child in children.items() if path}
        self._own_class = original_class(children[""])
        own = ((path, settings_of(child)) for path, child in children.items() if not is_linear(child))
        self._attributes = {path: (list(found), list(found.values())) for path, found in own if found}
        live = (value for child in children.values() for name, value in vars(child).items() if name[0] != "_")
        self._containers = [value for value in live if isinstance(value, list | dict | set)]
        self._contents = list(map(_kept, self._containers))
        self._entries: dict[tuple[int, str], tuple[Any, str, Any]] = {}

    def read(self, config: Any, name: str) -> Any:
        value = getattr(config, name, ABSENT)
        self._entries[id(config), name] = config, name, _kept(value)
        return _kept(value)

    def leave_out(self, called: str | None) -> None:
        """A body that is called as it is may change."""
        inside = f"{called}."
        self._classes = {path: kind for path, kind in self._classes.items() if not path.startswith(inside)}
        self._attributes = {path: own for path, own in self._attributes.items() if not f"{path}.".startswith(inside)}

    def hold(self, children: dict[str, Any]) -> bool:
        if list(map(type, children.values()))[1:] != list(self._classes.values()):
            return False
        return self._have_their_values((children.get(path), *own) for path, own in self._attributes.items())

    def hold_outside_children(self, layer: nn.Module) -> bool:
        """`hold`, where it is known that nothing was assigned to any child."""
        return self._have_their_values([(layer, *self._attributes.get("", ([], [])))])

    def _have_their_values(self, attributes: Iterable[tuple[Any, list[str], list[Any]]]) -> bool:
        try:
            for module, names, values in attributes:
                if module is None or list(map(vars(module).get, names)) != values:
                    return False
            for config, name, value in self._entries.values():
                if getattr(config, name, ABSENT) != value:
                    return False
            return self._containers == self._contents
        except RuntimeError:  # two tensors have no single truth
            return False

    def key(self) -> str:
        """Equal for layers that are likely to have one description."""
        plain = bool, int, float, str, type(None)
        pairs = (pair for names, values in self._attributes.values() for pair in zip(names, values, strict=True))
        values = [value for name, value in pairs if isinstance(value, plain) and not name.startswith("layer_i")]
        return repr([self._own_class, *self._classes.items(), *values])
