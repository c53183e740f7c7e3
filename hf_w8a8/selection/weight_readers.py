"""Finds layers whose weight the model's own code uses without calling the layer.

Code such as `F.linear(x, self.proj.weight)` or `x.to(self.proj.weight.dtype)` would take INT8 codes for weights,
sometimes without any error. Reading the source finds it in every architecture, remote code included.
"""

import ast
import functools
import inspect
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import NamedTuple, TypeGuard

from torch import nn

# Methods that build or initialise a model, and do not run once it is loaded.
_SET_UP = re.compile(r"init|reset_parameters|tie_|resize|load")
# Code that names one of these has a branch for quantized layers.
_KNOWS_QUANTIZATION = {"int8", "_is_quantized"}
_ANY_CHILD = r"\.\w+"


class _Read(NamedTuple):
    """A function reads the weight of the module at `path` from its variable `root`.

    `path` is a pattern with a dot before each name. With `first`, it reads that module's first parameter instead.
    """

    root: str
    path: str
    first: bool = False


def directly_read_layers(model: nn.Module) -> dict[nn.Module, str]:
    """Each such module, with the class that reads its weight."""
    found = {}
    for owner in model.modules():
        owner_class: type = type(owner)
        # Bloom reads the weights only on a path that emulates its training.
        if not (reads := _reads_of_class(owner_class)) or getattr(owner, "slow_but_exact", None) is False:
            continue
        for name, module in owner.named_modules():
            for path, first in reads:
                if re.fullmatch(path, name and f".{name}"):
                    found[_holder_of_first_parameter(module) if first else module] = owner_class.__name__
    return found


def _holder_of_first_parameter(module: nn.Module) -> nn.Module:
    return module.get_submodule(next((name for name, _ in module.named_parameters()), "").rpartition(".")[0])


@functools.cache
def _reads_of_class(owner: type) -> frozenset[tuple[str, bool]]:
    """Paths from an instance. `block.fc` stands for every `fc`, since `block` could be any module."""
    reads: set[_Read] = set()
    for base in owner.__mro__:
        if base.__module__ == "transformers.modeling_utils" or base is nn.Module:
            break
        for name, member in vars(base).items():
            if (function := _function_of(member)) and not _SET_UP.search(name):
                reads.update(_reads_in(function, owner))
    known = (read for read in reads if read.path or (read.root == "self" and read.first))
    return frozenset((".*" * (root != "self") + path, first) for root, path, first in known)


def _function_of(member: object) -> FunctionType | None:
    member = member.fget if isinstance(member, property) else member
    function = inspect.unwrap(member) if isinstance(member, FunctionType | staticmethod) else None
    return function if isinstance(function, FunctionType) else None


def _reads_in(function: FunctionType, owner: type, callers: tuple[FunctionType, ...] = ()) -> Iterator[_Read]:
    names = set(_names_in(function.__code__))
    helpers = dict(_helpers_that_read(function, names, owner, (*callers, function)))
    if not helpers and "weight" not in names and not names >= {"parameters", "dtype"}:
        return
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, SyntaxError):  # typed at a prompt: any child that it names may be the one
        yield from (_Read("self", rf"\.{re.escape(name)}") for name in names)
        return

    bindings = _bindings(tree)
    for node, read in (*_own_reads(tree, names), *_reads_through(helpers, tree)):
        for root, path in _modules_behind(node, bindings):
            yield _Read(root, path + read.path, read.first)


def _names_in(code: CodeType) -> Iterator[str]:
    """With its strings, and with those of its comprehensions and inner functions."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _own_reads(tree: ast.AST, names: set[str]) -> Iterator[tuple[ast.expr, _Read]]:
    attributes = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    only_inspected = {node.value for node in attributes if node.attr in ("device", "is_cuda")}
    if names & _KNOWS_QUANTIZATION:
        only_inspected.update(node.value for node in attributes if node.attr == "dtype")
        only_inspected.update(call.args[0] for call in ast.walk(tree) if _calls(call, "isinstance"))
    for node in attributes:
        if node.attr == "weight" and node not in only_inspected:
            yield node.value, _Read("", "")
        elif node.attr == "dtype" and _calls(node.value, "next") and _calls(listed := node.value.args[0], "parameters"):
            yield getattr(listed.func, "value", listed), _Read("", "", first=True)


def _helpers_that_read(
    function: FunctionType, names: set[str], owner: type, callers: tuple[FunctionType, ...]
) -> Iterator[tuple[str, tuple[list[str], list[_Read]]]]:
    """The methods and functions of its file that read a weight of an argument: their parameters, and those reads."""
    for name in names:
        method = next((vars(base)[name] for base in owner.__mro__ if name in vars(base)), None)
        helper = _function_of(method or function.__globals__.get(name))
        if helper and helper not in callers and helper.__globals__ is function.__globals__ and not _SET_UP.search(name):
            parameters = list(inspect.signature(helper).parameters)[
                isinstance(method, FunctionType) :
            ]  # without `self`
            if reads := [read for read in _reads_in(helper, owner, callers) if read.root in parameters]:
                yield name, (parameters, reads)


def _reads_through(
    helpers: dict[str, tuple[list[str], list[_Read]]], tree: ast.AST
) -> Iterator[tuple[ast.expr, _Read]]:
    for name, (parameters, reads) in helpers.items():
        for call in (node for node in ast.walk(tree) if _calls(node, name)):
            passed = dict(zip(parameters, call.args, strict=False)) | {item.arg: item.value for item in call.keywords}
            yield from ((passed[read.root], read) for read in reads if read.root in passed)


def _calls(node: ast.AST, *names: str) -> TypeGuard[ast.Call]:
    return isinstance(node, ast.Call) and getattr(node.func, "id", getattr(node.func, "attr", None)) in names


def _bindings(tree: ast.AST) -> dict[str, list[tuple[ast.expr, str]]]:
    """What each variable is ever set to: an expression, and the path from it."""
    found = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            targets, source = node.targets, (node.value, "")
        elif isinstance(node, ast.AnnAssign | ast.NamedExpr) and node.value:
            targets, source = [node.target], (node.value, "")
        elif isinstance(node, ast.For | ast.comprehension):
            targets, source = [node.target], (node.iter, f"({_ANY_CHILD})?")
        else:
            continue
        for part in (part for target in targets for part in ast.walk(target)):
            if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
                found[part.id].append(source)
    return found


def _modules_behind(node: ast.expr, bindings: dict[str, list[tuple[ast.expr, str]]]) -> Iterator[tuple[str, str]]:
    """The root and path of each module that an expression may stand for."""
    steps: list[tuple[ast.expr, str]] = []
    if isinstance(node, ast.Name):
        yield node.id, ""
        steps, bindings = bindings.get(node.id, []), bindings | {node.id: []}
    elif isinstance(node, ast.Attribute):
        steps = [(node.value, rf"\.{node.attr}")]
    elif isinstance(node, ast.Subscript):
        steps = [(node.value, "" if isinstance(node.slice, ast.Slice) else _child(node.slice))]
    elif isinstance(node, ast.IfExp):
        steps = [(node.body, ""), (node.orelse, "")]
    elif isinstance(node, ast.Tuple | ast.List):
        steps = [(element, "") for element in node.elts]
    elif _calls(node, "getattr"):
        steps = [(node.args[0], _child(node.args[1]))]
    elif _calls(node, "enumerate", "zip", "reversed"):
        steps = [(argument, "") for argument in node.args]
    elif _calls(node, "values", "items", "children") and isinstance(node.func, ast.Attribute):
        steps = [(node.func.value, "")]
    else:
        yield "", ""
    for inner, step in steps:
        yield from ((root, path + step) for root, path in _modules_behind(inner, bindings))


def _child(key: ast.expr) -> str:
    return r"\." + re.escape(str(key.value)) if isinstance(key, ast.Constant) else _ANY_CHILD
