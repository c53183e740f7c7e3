"""Whether a module's code is still what its library wrote. A fast path may skip only such code.

A function is judged by the file that it was compiled in, which `functools.wraps` does not change. A verdict lasts as
long as every name that led to it is bound as it was, which takes a microsecond to check.
"""

import dis
import functools
import sys
from collections.abc import Iterator
from itertools import pairwise, repeat
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import nn
from transformers import AttentionMaskInterface, activations
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_LIBRARIES = {"torch", "transformers", "kernels", "timm", "hf_w8a8", *sys.stdlib_module_names} - {"unittest"}
# Their functions are a model's arithmetic, so what those call is examined too.
_MODELS = (
    "transformers.models.",
    "transformers.activations",
    "transformers.integrations.sdpa",
    "hf_w8a8.models.",
    "hf_w8a8.remote_code.",
)
_MASKS = AttentionMaskInterface()


class _Unknown(Exception):
    pass


class _Survey:
    """All the names through which some code reaches its functions. `homes` are further modules that we know."""

    def __init__(self, homes: tuple[str, ...]) -> None:
        self._homes, self._seen = homes, set[tuple[int, str]]()
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self.attributes: set[str] = set()  # that the code may read from its module

    def holds(self) -> bool:
        return list(map(getattr, self._owners, self._names, repeat(None))) == self._values

    def visit_method(self, kind: type, name: str) -> None:
        if not self._watch(kind, name):
            return
        for base in (base for base in kind.__mro__ if name in vars(base)):
            self._watch(base, name)
            method = vars(base)[name]
            own = self._own_function(getattr(method, "__func__", method), base.__module__, base.__qualname__, name)
            self.visit_function(own, kind)
            if _home(own) != "hf_w8a8.compat.class_swap" and "super" not in own.__code__.co_names:
                break

    def visit_function(self, function: Any, kind: type | None = None) -> None:
        if not isinstance(function, FunctionType) or not _home(function).startswith((*_MODELS, *self._homes)):
            return
        reads = _reads_of(function.__code__)
        self.attributes |= reads.of_self
        for name in reads.of_globals:
            if _is_function(function.__globals__.get(name)):
                self._visit_global(sys.modules.get(_home(function)), name)
        for name in reads.of_functional:
            if _is_function(vars(F).get(name)):
                self._visit_global(F, name)
        for name in reads.of_self:
            if kind and _is_function(getattr(kind, name, None)):
                self.visit_method(kind, name)

    def _visit_global(self, home: ModuleType | None, name: str) -> None:
        if home is None or not self._watch(home, name):
            return
        if isinstance(value := getattr(home, name), nn.Module) and vars(activations).get(name) is value:
            self.visit_method(type(value), "forward")  # transformers keeps some activations ready-made
        else:
            self.visit_function(self._own_function(getattr(home, name), home.__name__, None, name))

    def _watch(self, owner: Any, name: str) -> bool:
        """False if it was watched already."""
        if (id(owner), name) in self._seen:
            return False
        self._seen.add((id(owner), name))
        self._owners.append(owner)
        self._names.append(name)
        self._values.append(getattr(owner, name, None))
        return True

    def _own_function(self, value: Any, module: str, owner: str | None, name: str) -> Any:
        """The function inside any decorators, if it is the one that belongs under this name."""
        layers = list(_layers(value))
        if all(is_known(layer, self._homes) for layer in layers):
            for layer in reversed([layer for layer in layers if not owner or isinstance(layer, FunctionType)]):
                home, title = _home(layer), getattr(layer, "__qualname__", "")
                if owner:  # torch and our mixins give methods other names
                    has_alias = home == "hf_w8a8.compat.class_swap" or (home == module and home.startswith("torch."))
                    if has_alias or (home == module and title.startswith(f"{owner}.")):
                        return layer
                elif title.rpartition(".")[2].replace("_", "") == name.replace("_", "") and (
                    home == module or not (home.startswith(_MODELS[0]) and module.startswith(_MODELS[0]))
                ):
                    return layer
        is_foreign = module.partition(".")[0] not in _LIBRARIES and not module.startswith(self._homes)
        raise _Unknown(
            f"{owner or module.rpartition('.')[2]}.{name} {'is unknown code' if is_foreign else 'was patched'}"
        )


def _layers(value: Any) -> Iterator[Any]:
    """A callable, and what it wraps."""
    if isinstance(value, nn.Module):  # the `kernels` library turns functions into modules
        value = type(value).forward
    yield value
    if (
        _home(value) == "hf_w8a8.compat.class_swap"
    ):  # it wraps only for the signature, and finds the original by `super`
        return
    if (wrapped := getattr(value, "__wrapped__", None)) is not None:
        yield from _layers(wrapped)
    elif isinstance(value, FunctionType) and "<locals>" in value.__qualname__:
        cells = (cell.cell_contents for cell in value.__closure__ or ())
        for inner in (cell for cell in cells if isinstance(cell, FunctionType) and cell is not value):
            yield from _layers(inner)


def _home(value: Any) -> str:
    value = getattr(value, "__func__", value)
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__"))
    return type(value).__module__ if type(value).__module__ != "builtins" else value.__module__ or "builtins"


class _Reads(NamedTuple):
    of_globals: set[str]
    of_self: set[str]
    of_functional: set[str]


@functools.cache
def _reads_of(code: CodeType) -> _Reads:
    """The names that a function reads, with its comprehensions and inner functions."""
    reads, codes = _Reads(set(), set(), set()), [code]
    for each in codes:
        codes += [constant for constant in each.co_consts if isinstance(constant, CodeType)]
        for before, step in pairwise([None, *dis.get_instructions(each)]):
            owner = before and (before.argval[-1] if before.opname.count("FAST") == 2 else before.argval)
            if step and step.opname == "LOAD_GLOBAL":
                reads.of_globals.add(step.argval)
            elif step and step.opname in ("LOAD_ATTR", "LOAD_METHOD") and owner in ("self", "F", "functional"):
                (reads.of_self if owner == "self" else reads.of_functional).add(step.argval)
    return reads


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def is_known(function: Any, homes: tuple[str, ...] = ()) -> bool:
    """Whether a callable itself, whatever it calls, comes from a library that we know."""
    home = _home(getattr(function, "func", function))  # a partial's
    return home.partition(".")[0] in _LIBRARIES or home.startswith(homes)


def is_written_in(function: Any, home: str) -> bool:
    """And not wrapped by anyone else."""
    layers = list(_layers(function))
    return all(map(is_known, layers)) and _home(layers[-1]) == home


def in_plain_torch(method: Any) -> Any:
    """A copy that calls the functions of its file without their decorators, which may call GPU kernels instead."""
    own = list(_layers(method))[-1]
    names, home = dict(own.__globals__), _home(own)

    def copied(function: FunctionType) -> FunctionType:
        twin = FunctionType(function.__code__, names, function.__name__, function.__defaults__, function.__closure__)
        twin.__kwdefaults__ = function.__kwdefaults__
        return twin

    for name, value in own.__globals__.items():
        inner = (
            [each for each in _layers(value) if _home(each) == home]
            if isinstance(value, FunctionType | nn.Module)
            else []
        )
        if inner:
            names[name] = copied(inner[-1])
    return copied(own)


def is_plainly(callback: object, kind: type) -> bool:
    """Whether it is of that very class, whose call nobody has changed."""
    return type(callback) is kind and is_written_in(kind.__call__, kind.__module__)


# Only those that found nothing. A patch may refer to a model, which a survey would keep alive.
_clean: dict[Any, _Survey] = {}


def why_patched(kind: type, homes: tuple[str, ...] = ()) -> str | None:
    """What a call of a module of this class would run that we do not know."""
    if (survey := _clean.get((kind, homes))) is None or not survey.holds():
        survey = _Survey(homes)
        try:
            survey.visit_method(kind, "__call__")
            survey.visit_method(kind, "forward")
        except _Unknown as finding:
            return str(finding)
        _clean[kind, homes] = survey
    return None


def why_overridden(module: nn.Module, homes: tuple[str, ...] = ()) -> str | None:
    """The same for the functions that one module holds itself, once its class has passed."""
    state = vars(module)
    for name in _clean[type(module), homes].attributes.intersection(state):
        if callable(state[name]) and name != "forward" and not is_known(state[name], homes):
            return f"its {name} is unknown code"
    return None


def why_unknown_attention(implementation: str | None) -> str | None:
    """Anyone may register a function, also under the name of one of transformers' own."""
    function, mask = ALL_ATTENTION_FUNCTIONS.get(implementation), _MASKS.get(implementation)
    if function is None or "w8a8_" in str(implementation) or _home(function).startswith("hf_w8a8."):
        return None
    if (survey := _clean.get((function, mask))) is None or not survey.holds():
        survey, layers = _Survey(()), list(_layers(function))
        if not all(map(is_known, (*layers, *(_layers(mask) if mask else ())))):
            return f"its attention function {implementation} is unknown code"
        try:
            survey.visit_function(layers[-1])
        except _Unknown as finding:
            return str(finding)
        _clean[function, mask] = survey
    return None
