"""The files beside a checkpoint's weights that belong to the model, and so come along."""

import shutil
from pathlib import Path

from transformers import CONFIG_NAME

# Named one by one, because a folder may also hold weights in other formats, training state or private files.
_NAMES = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("*vocab*.json", "*vocab*.txt", "merges.txt", "dict.txt", "bpe.codes", "tokenizer.model*"),
    *("*.model", "*.spm", "*.tiktoken"),
    *("*processor_config.json", "chat_template.*", "additional_chat_templates/*.jinja", "generation_config.json"),
    *("*licen[cs]e*", "notice*", "copying*", "use_policy*"),
    # sentence-transformers would pool in another way without these.
    *("modules.json", "sentence_*_config.json", "config_sentence_transformers.json", "[0-9]_*/*"),
)
_CODE = "*.py"


def _in_any_case(pattern: str) -> str:
    return pattern.replace("[cs]", "?").translate(
        {letter: f"[{chr(letter)}{chr(letter).upper()}]" for letter in range(ord("a"), ord("z") + 1)}
    )


_PATTERNS = tuple(map(_in_any_case, _NAMES))
TO_DOWNLOAD = (*_PATTERNS, _CODE)


def copy_companions(source: Path, target: Path) -> list[str]:
    """Returns their names. Links are followed, since the Hub's cache consists of them."""
    files = {file for pattern in _PATTERNS for file in source.glob(pattern) if file.is_file()}
    configs = (source / CONFIG_NAME, *(file for file in files if file.name.endswith("_config.json")))
    if any(b'"auto_map"' in config.read_bytes() for config in configs):
        files.update(source.glob(_CODE))
    names = sorted(file.relative_to(source).as_posix() for file in files)
    for name in names:
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(source / name, target / name)
    return names
