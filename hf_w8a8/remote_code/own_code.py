"""When a checkpoint's own code runs in place of our classes: if it is trusted, and was ported or is the only choice."""

import ast
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from transformers import PreTrainedConfig

from hf_w8a8.checkpoint import code
from hf_w8a8.compat.private import cached_file, get_class_from_dynamic_module
from hf_w8a8.fallback import log_once

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# How code for transformers 4 handles its cache.
_GONE = ("past_key_values[0][0]", "past_key_value[0]", "from_legacy_cache(", "get_usable_length(")


class NoReplacement(ValueError):
    pass


def choosing_configs(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For `AutoConfig.from_pretrained`. The class of the config then decides that of the model."""

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        place = pretrained_model_name_or_path
        try:
            result = stock(cls, place, *args, **kwargs)
        except NoReplacement:
            fields = PreTrainedConfig.get_config_dict(place, **_hub_options(kwargs))[0]
            if (own := own_class(place, fields.get("auto_map"), "AutoConfig", kwargs)) is None:
                raise
        else:
            config = result[0] if isinstance(result, tuple) else result
            if not _is_replacement(config) or not (auto_map := getattr(config, "auto_map", None)):
                return result
            reason = _why_replaced(place, config, kwargs)
            if reason or (own := own_class(place, auto_map, "AutoConfig", kwargs)) is None:
                if reason:
                    log_once(f"hf_w8a8's classes run in place of the code of {place}: {reason}")
                return result
        passed = {name: value for name, value in kwargs.items() if name not in ("trust_remote_code", "code_revision")}
        return own.from_pretrained(place, *args, name_or_path=place, **passed)

    return from_pretrained


def choosing_tokenizers(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For `AutoTokenizer.from_pretrained`. The tokenizer's code goes with the model's."""

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        place = pretrained_model_name_or_path
        tokenizer = stock(cls, place, *args, **kwargs)
        named = tokenizer.init_kwargs.get("auto_map") if _is_replacement(tokenizer) else None
        classes = named.get("AutoTokenizer") if isinstance(named, Mapping) else named
        if not classes or not _trees(place, [reference := classes[0] or classes[1]], kwargs):
            return tokenizer
        config = PreTrainedConfig.from_dict({"auto_map": _auto_map_of(place, kwargs)})
        if config.auto_map and _why_replaced(place, config, kwargs) is None:
            return own_class(place, {"": reference}, "", kwargs).from_pretrained(place, *args, **kwargs)
        log_once(f"hf_w8a8's tokenizer runs in place of that of {place}. set_stand_ins(False) runs its own")
        return tokenizer

    return from_pretrained


def own_class(place: Any, auto_map: Any, auto: str, options: Mapping[str, Any]) -> Any:
    """The class that the checkpoint names for that Auto class. None unless it is there, and is trusted."""
    reference = (auto_map or {}).get(auto)
    if not (reference and options.get("trust_remote_code") and _trees(place, [reference], options)):
        return None
    revision = options.get("code_revision")
    kind = get_class_from_dynamic_module(reference, place, code_revision=revision, **_hub_options(options))
    kind.register_for_auto_class(*[auto] * auto.startswith("AutoModel"))
    return kind


def _why_replaced(place: Any, config: Any, options: Mapping[str, Any]) -> str | None:
    """None if the checkpoint's code should run, and empty if it has none."""
    references = [value for key, value in config.auto_map.items() if key.startswith("AutoModel")]
    if not (trees := _trees(place, references, options)):
        return ""
    if not options.get("trust_remote_code"):
        return "trust_remote_code is not set"
    classes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    sign = _sign_of_transformers_4(classes, config.model_type)
    if {node.name for node in classes}.isdisjoint(reference.rpartition(".")[2] for reference in references):
        sign = "it does not define the model"
    return sign and f"it does not run on transformers 5 ({sign}). set_stand_ins(False) runs it all the same"


def _sign_of_transformers_4(classes: Iterable[ast.ClassDef], model_type: str) -> str | None:
    texts = {node: ast.unparse(node) for node in classes}
    for node, text in texts.items():
        if used := next((idiom for idiom in _GONE if idiom in text), None):
            return f"{node.name} uses {used.rstrip('(')}"
        is_model = any(ast.unparse(base).endswith("PreTrainedModel") for base in node.bases)
        if is_model and "def __init__" in text and "post_init" not in text:
            return f"{node.name} does not call post_init"
        if model_type.startswith("interns1") and "_tied_weights_keys = [" in text:  # it is newer, and shows no other
            return f"{node.name} lists its tied weights"
    return None


def _trees(place: Any, references: Iterable[str], options: Mapping[str, Any]) -> list[ast.Module]:
    """Of the files that the references need. Code on the Hub that is not trusted is not even downloaded."""
    trees: list[ast.Module] = []
    for reference in dict.fromkeys(references):
        repository, _, name = reference.rpartition("--")
        home = repository or os.fspath(place)
        lookup = _hub_options(options) | (
            {"revision": options.get("code_revision"), "subfolder": ""} if repository else {}
        )
        if not options.get("trust_remote_code"):
            lookup |= {"local_files_only": True, "force_download": False}
        trees += code.with_imports([name.rpartition(".")[0]], functools.partial(_find, home, lookup)).values()
    return trees


def _find(home: str, lookup: Mapping[str, Any], name: str) -> str | None:
    try:
        return cached_file(home, name, **lookup)
    except (OSError, ValueError):
        return None


def _auto_map_of(place: Any, options: Mapping[str, Any]) -> Any:
    return PreTrainedConfig.get_config_dict(place, **_hub_options(options))[0].get("auto_map")


def _hub_options(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: options[name] for name in _HUB_OPTIONS if name in options}


def _is_replacement(item: object) -> bool:
    return type(item).__module__.startswith("hf_w8a8.remote_code.")
