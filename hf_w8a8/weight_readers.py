"""Finds layers whose weight the model's own code uses without calling the layer.

Code such as `F.linear(x, self.proj.weight)` or `x.to(self.proj.weight.dtype)` would take INT8 codes for weights,
sometimes without any error. Reading the source finds it in every architecture, remote code included.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from types import FunctionType
from typing import TypeGuard

from torch import nn

# Methods that build or initialise a model, and do not run once it is loaded.
_SET_UP = re.compile(r"init|reset_parameters|tie_|resize|load")
# Code that names one of these has a branch for quantized layers.
_KNOWS_QUANTIZATION = {"int8", "_is_quantized"}


def directly_read_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Each such module, with the class that reads its weight."""
    found = {}
    for owner in model.modules():
        owner_class: type = type(owner)
        # Bloom reads the weights only on a path that emulates its training.
        if not (paths := _paths_read(owner_class)) or getattr(owner, "slow_but_exact", None) is False:
            continue
        for name, module in owner.named_modules():
            if any(re.fullmatch(path, name) for path in paths):
                found[module] = owner_class.__name__
    return found


@functools.cache
def _paths_read(owner: type) -> frozenset[str]:
    """Patterns for the names, relative to an instance, of modules whose `.weight` a method of the class reads."""
    paths: set[str] = set()
    for base in owner.__mro__:
        if base.__module__ == "transformers.modeling_utils" or base is nn.Module:
            break
        for name, member in vars(base).items():
            function = member.fget if isinstance(member, property) else member
            if isinstance(function, FunctionType) and not _SET_UP.search(name):
                paths.update(_paths_in(inspect.unwrap(function)))
    return frozenset(paths)


def _paths_in(function: FunctionType) -> Iterator[str]:
    names = function.__code__.co_names
    if "weight" not in names:
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt: any child that it names may be the one
        yield from map(re.escape, names)
        return

    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    only_inspected = {node.value for node in attributes if node.attr in ("device", "is_cuda")}
    if _handles_quantized(function):
        only_inspected.update(node.value for node in attributes if node.attr == "dtype")
        only_inspected.update(call.args[0] for call in ast.walk(tree) if _is_isinstance(call))
    for node in attributes:
        if node.attr == "weight" and node not in only_inspected and (path := _path_of(node.value)):
            yield path


def _handles_quantized(function: FunctionType) -> bool:
    return not _KNOWS_QUANTIZATION.isdisjoint((*function.__code__.co_names, *function.__code__.co_consts))


def _is_isinstance(node: ast.AST) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "id", None) == "isinstance"


def _path_of(node: ast.expr) -> str | None:
    """`self.blocks[0].fc` gives a pattern for that one module, and `block.fc` one for every `fc`."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
        else:
            parts.insert(0, re.escape(str(node.slice.value)) if isinstance(node.slice, ast.Constant) else r"\w+")
        node = node.value
    start = "" if getattr(node, "id", None) == "self" else r"(.*\.)?"
    return start + r"\.".join(parts) if parts else None
