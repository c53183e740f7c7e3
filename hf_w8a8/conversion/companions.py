"""The files beside a checkpoint's weights that come along: its licence, and what its own files name or loaders read.

A folder may also hold weights in other formats, training state or private files.
"""

import ast
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import CONFIG_NAME, TOKENIZER_MAPPING, PreTrainedConfig
from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

from hf_w8a8.checkpoint import code, sentence_models

_SETTINGS = (
    *("tokenizer_config.json", "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", "generation_config.json"),
)
_READ_BY_LOADERS = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "tokenizer.model"),
    *("tokenizer.model.v[0-9]", "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    # sentence-transformers would pool in another way without these.
    *(sentence_models.MODULES, sentence_models.SETTINGS, "sentence_bert_config.json", "[0-9]_Pooling/config.json"),
)
_OF_A_SENTENCE_MODULE = ("config.json", "model.safetensors", "pytorch_model.bin")
# One of these comes along only if the tokenizer's class, its settings or its code names it.
_VOCABULARIES = (
    *("tokenizer*.json", "normalizer.json", "*vocab*.json", "*vocab*.txt", "merges.txt", "dict.txt", "bpe.codes"),
    *("*.model", "*.spm", "*.tiktoken"),
)
_LICENCE = re.compile(
    r"((model[ _-])?licen[cs]e([ _.-](agreement|model|weights|code|apache|mit|bsd)([ _-]?\d(\.\d)?)?)?"
    r"|(third[ _-]party[ _-])?notices?|copying|use_policy)(\.(txt|md|rst|pdf))?",
    re.IGNORECASE,
)
_LIKE_A_LICENCE = ("*licen?e*", "*notice*", "copying*", "use_policy*")
TO_DOWNLOAD = (
    *(*_SETTINGS, *_READ_BY_LOADERS, *_VOCABULARIES, "*.py", "[0-9]_*/*"),
    *(re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", pattern) for pattern in _LIKE_A_LICENCE),
)


def copy_companions(source: Path, target: Path, config: PreTrainedConfig) -> list[str]:
    """Returns their names. Links are followed, since the Hub's cache consists of them."""
    settings = {name: _read(source / name) for name in (CONFIG_NAME, *_SETTINGS)}
    programs = code.with_imports(code.modules_named(settings), lambda name: _if_there(source / name))
    named = {*_vocabulary_of(config, settings), *(text.removeprefix("./") for text in _texts_in(settings, programs))}

    files = {source / name for name in (*_SETTINGS, *programs)} | _matching(source, _READ_BY_LOADERS)
    files |= {file for file in _matching(source, _VOCABULARIES) if file.name in named}
    files |= {
        file for file in source.iterdir() if _LICENCE.fullmatch(file.name) or file.name == _linked_licence(source)
    }
    folders = {module.get("path") for module in _read(source / sentence_models.MODULES) or ()}
    files |= {each / name for each in source.iterdir() if each.name in folders for name in _OF_A_SENTENCE_MODULE}

    names = sorted(file.relative_to(source).as_posix() for file in files if file.is_file())
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source / name, target / name)
    return names


def _vocabulary_of(config: PreTrainedConfig, settings: dict[str, Any]) -> Iterator[str]:
    name = (settings["tokenizer_config.json"] or {}).get("tokenizer_class") or getattr(config, "tokenizer_class", None)
    for kind in (name and tokenizer_class_from_name(name), TOKENIZER_MAPPING.get(type(config), None)):
        yield from (file.removeprefix("./") for file in getattr(kind, "vocab_files_names", {}).values())


def _texts_in(settings: Any, programs: dict[str, ast.Module]) -> Iterator[str]:
    yield from re.findall(r'"([^"\\]+\.\w+)"', json.dumps(settings))
    for node in (node for tree in programs.values() for node in ast.walk(tree)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def _linked_licence(source: Path) -> str | None:
    """The file that the model card's `license_link` ends in."""
    card = _if_there(source / "README.md")
    link = card and re.search(rb"^license_link:[\s>-]*(.+)", card.read_bytes(), re.MULTILINE)
    return link[1].decode(errors="replace").strip(" \r'\"").rpartition("/")[2].replace("%20", " ") if link else None


def _matching(source: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in source.glob(pattern)}


def _if_there(path: Path) -> Path | None:
    return path if path.is_file() else None


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
