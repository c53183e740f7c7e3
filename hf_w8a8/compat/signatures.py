"""The parameters of a module's `forward`, and a call's arguments by their names."""

import functools
import inspect
from typing import Any


@functools.cache
def parameters_of(kind: Any) -> list[inspect.Parameter]:
    """Those of its `forward`, after `self`."""
    return list(inspect.signature(kind.forward).parameters.values())[1:]


def by_name(kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None if an argument has no name, or comes twice."""
    names = [each.name for each in parameters_of(kind)[: len(args)] if each.kind is each.POSITIONAL_OR_KEYWORD]
    arguments = dict(zip(names, args, strict=False), **kwargs)
    return arguments if len(arguments) == len(args) + len(kwargs) else None
