"""Changes the class of a live module. Its children, names and hooks stay, and so does the class's own name."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn

_ORIGIN = "_w8a8_origin"


def change_class(module: Any, new_class: type[nn.Module]) -> None:
    # accelerate's hooks keep the bound method they replaced, and put it on the instance when they leave.
    own = type(module).forward
    stale = [name for name in ("_old_forward", "forward") if getattr(vars(module).get(name), "__func__", None) is own]
    module.__class__ = new_class
    for name in stale:
        setattr(module, name, new_class.forward.__get__(module))


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put `mixin` ahead of the module's class."""
    if not isinstance(module, mixin):
        change_class(module, _subclass(original_class(module), (mixin, *_origin(module)[1])))


def remove_mixins(module: nn.Module) -> None:
    if type(module) is not original_class(module):
        change_class(module, original_class(module))


def original_class(module: nn.Module) -> Any:
    return _origin(module)[0]


def class_path(module: nn.Module) -> str:
    """The original class's module and name."""
    kind = original_class(module)
    return f"{kind.__module__}.{kind.__qualname__}"


def _origin(module: nn.Module) -> tuple[type[nn.Module], tuple[type, ...]]:
    return vars(type(module)).get(_ORIGIN) or (type(module), ())


@functools.cache
def _subclass(base: type, mixins: tuple[type, ...]) -> type[nn.Module]:
    # transformers finds a model's recorded outputs, split points and task by the name of its class.
    namespace: dict[str, Any] = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    for mixin in reversed(mixins):  # the first one wins
        for name, method in vars(mixin).items():
            if isinstance(method, FunctionType) and hasattr(base, name):
                namespace[name] = _overriding(getattr(base, name), method, mixin)
    # pickle would look the class up by that name, and find the original.
    namespace["__reduce_ex__"] = lambda self, protocol: (_blank, (base, mixins), self.__getstate__())
    return type(base.__name__, (*mixins, base), namespace | {_ORIGIN: (base, mixins)})


def _overriding(original: Callable[..., Any], method: Callable[..., Any], mixin: type) -> Callable[..., Any]:
    """With the original's signature, which `generate` inspects to decide what to pass."""

    @functools.wraps(original)
    def overriding(self: Any, *args: Any, **kwargs: Any) -> Any:
        # PEFT keeps bound methods, which outlive the mixin.
        return (method if isinstance(self, mixin) else original)(self, *args, **kwargs)

    vars(overriding)["__signature__"] = inspect.signature(original)
    return overriding


def _blank(base: type, mixins: tuple[type, ...]) -> nn.Module:
    return object.__new__(_subclass(base, mixins))
