"""What the files of sentence-transformers say about a checkpoint."""

import json
from pathlib import Path

MODULES, SETTINGS = "modules.json", "config_sentence_transformers.json"
_OTHER_CLASSES = ("CrossEncoder", "SparseEncoder")


def pools(modules: Path) -> bool:
    """Whether the modules in that file make one dense embedding of a text."""
    return any(str(module.get("type")).endswith(".Pooling") for module in json.loads(modules.read_bytes()))


def loading_class(folder: Path) -> str | None:
    """That of sentence-transformers which the folder was saved from."""
    if not (folder / MODULES).is_file():
        return None
    settings = json.loads(path.read_bytes()) if (path := folder / SETTINGS).is_file() else {}
    if settings.get("model_type") in _OTHER_CLASSES:
        return settings["model_type"]
    return "SentenceTransformer" if pools(folder / MODULES) else None
