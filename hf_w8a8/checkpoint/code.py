"""The Python files of a checkpoint with remote code. They are only read here."""

import ast
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any


def modules_named(settings: Any) -> Iterator[str]:
    """Those of its own folder in a config.json or the like, at any depth. "--" names another repository."""
    for key, value in settings.items() if isinstance(settings, Mapping) else ():
        entries = value.values() if key == "auto_map" and isinstance(value, Mapping) else [value]
        for entry in entries if key in ("auto_map", "impl") else ():
            names = (name for name in (entry if isinstance(entry, list) else [entry]) if isinstance(name, str))
            yield from (name.rpartition(".")[0] for name in names if "--" not in name)
        yield from modules_named(value)


def with_imports(modules: Iterable[str], find: Callable[[str], str | Path | None]) -> dict[str, ast.Module]:
    """The modules and all that they import from their folder, by the names of the files that `find` finds."""
    pending, trees = list(dict.fromkeys(modules)), {}
    for module in pending:
        if "/" not in module and (path := find(name := f"{module.replace('.', '/')}.py")):
            try:
                trees[name] = ast.parse(Path(path).read_bytes())
            except SyntaxError:
                trees[name] = ast.parse("")
            for node in ast.walk(trees[name]):
                if isinstance(node, ast.ImportFrom) and node.level == 1:
                    imported = [node.module] if node.module else [alias.name for alias in node.names]
                    pending += [each for each in imported if each not in pending]
    return trees
