"""Goes around every model's `save_pretrained`, so that its layers decide what is written, and not its config.

A model does not know that one of its parts was quantized, and it may share its config with a model that was.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import distributed
from transformers import PreTrainedModel

from hf_w8a8.checkpoint import identity
from hf_w8a8.checkpoint.format import is_ours
from hf_w8a8.checkpoint.key_mapping import weights_that_cannot_be_saved
from hf_w8a8.config import W8A8Config
from hf_w8a8.integrations.disk_offload import files_in_use
from hf_w8a8.layers import lm_head
from hf_w8a8.layers.experts import stack_names
from hf_w8a8.layers.linear import is_linear
from hf_w8a8.quantizer import card, saving
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.selection import rules


def saving_by_layers(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def save_pretrained(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(stock).bind(self, *args, **kwargs).arguments
        folder, variant = Path(given["save_directory"]), given.get("variant")
        single = folder / (f"model.{variant}.safetensors" if variant else "model.safetensors")
        is_int8 = bool(rules.int8_modules(self))
        if getattr(self, "_hf_peft_config_loaded", False):  # only the adapter is written
            return stock(self, *args, **kwargs)
        if is_int8 and folder.is_dir() and any(folder.samefile(file.parent) for file in files_in_use(self)):
            raise ValueError(f"This model reads its offloaded layers from {folder}. Save it to another folder.")
        replacing = _without_the_older_save(single) if is_int8 or _holds_ours(single) else contextlib.nullcontext()
        with described(self, given.get("state_dict")), replacing:
            result = stock(self, *args, **kwargs)
        is_main = given.get("is_main_process", True) and not _is_a_later_rank()
        if is_int8 and is_main and folder.is_dir():
            offer_card(self, folder, folder.resolve().name)
        return result

    return save_pretrained


def uploading_a_card(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Just before, transformers has put the repository's card into the folder, or else a blank form."""

    @functools.wraps(stock)
    def upload(self: PreTrainedModel, working_dir: str, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if rules.int8_modules(self) and not getattr(self, "_hf_peft_config_loaded", False):
            offer_card(self, Path(working_dir), repo_id)
        return stock(self, working_dir, repo_id, *args, **kwargs)

    return upload


def offer_card(model: PreTrainedModel, folder: Path, location: str, is_export: bool = False) -> None:
    settings = _options_of(model)._options()
    card.offer(card.card_of(model, settings, card.Origin.of(model), folder, location, is_export), folder)


class _Saver(W8A8Quantizer):
    state_dict: Any = None
    undividing = saving.Undividing()

    def get_state_dict_and_metadata(self, model: PreTrainedModel) -> tuple[Any, dict[str, str]]:
        """transformers puts the first in place of the `state_dict` that its caller gave."""
        metadata = saving.file_metadata(model, self.quantization_config, self.undividing.folds)
        return self.undividing.applied(model, self.state_dict), metadata


@contextlib.contextmanager
def described(model: PreTrainedModel, state_dict: Any = None, for_export: bool = False) -> Iterator[saving.Undividing]:
    """Within it, the model's configs and its quantizer say what its files will hold."""
    if isinstance(outer := vars(model).get("hf_quantizer"), _Saver):  # `export` calls `save_pretrained`
        yield outer.undividing
        return
    places = [(vars(config), "quantization_config") for config in saving.all_configs(model)]
    places.append((vars(model), "hf_quantizer"))
    before = [(table, key, table[key]) for table, key in places if key in table]
    stale = [(table, key) for table, key, value in before if _is_ours(value)]
    if not (is_int8 := bool(rules.int8_modules(model))) and not stale:
        yield saving.Undividing()
        return
    try:
        undividing = saving.Undividing()
        if is_int8:
            _check_can_save(model)
            model.hf_quantizer = saver = _Saver(_options_of(model))
            saver.state_dict = state_dict
            lm_head.detach_int8_heads(model)
            undividing = saver.undividing = saving.describe_in_configs(model, saver.quantization_config, for_export)
        else:
            for table, key in stale:
                table.pop(key, None)
        yield undividing
    finally:
        for table, key in places:
            table.pop(key, None)
        for table, key, value in before:
            table[key] = value


def _is_a_later_rank() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_rank() > 0


def _is_ours(value: object) -> bool:
    return isinstance(value, W8A8Config | W8A8Quantizer) or (isinstance(value, dict) and is_ours(value))


def _options_of(model: PreTrainedModel) -> W8A8Config:
    """Those that the layers do not show, such as `kv_cache`. A part of a quantized model has them in its config."""
    quantizers = (getattr(module, "hf_quantizer", None) for module in model.modules())
    found = (*(each.quantization_config for each in quantizers if each), vars(model.config).get("quantization_config"))
    return next((each for each in found if isinstance(each, W8A8Config)), W8A8Config())


def _check_can_save(model: PreTrainedModel) -> None:
    if not isinstance(getattr(model, "hf_quantizer", None), W8A8Quantizer | None):
        raise ValueError("This model holds layers of two methods of quantization, which no checkpoint describes.")
    modules = rules.int8_modules(model).items()
    names = (
        f"{name}.{kind}" for name, each in modules for kind in (["weight"] if is_linear(each) else stack_names(each))
    )
    if lost := weights_that_cannot_be_saved(model, names):
        raise ValueError(
            f"{type(model).__name__} rearranges {min(lost)} as it is saved, which INT8 codes do not allow. "
            "Quantize the whole model, which leaves that layer in float."
        )


def _holds_ours(file: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, AttributeError, TypeError):
        return is_ours(identity.entry_beside(file))
    return False


@contextlib.contextmanager
def _without_the_older_save(single: Path) -> Iterator[None]:
    """transformers removes older shards, but neither their index nor an older single file, which it would then load."""
    files = single, single.with_name(f"{single.name}.index.json")
    before = list(map(_stamp, files))
    yield
    untouched = [file for file, stamp in zip(files, before, strict=True) if _stamp(file) == stamp]
    if len(untouched) == 1:
        untouched[0].unlink(missing_ok=True)


def _stamp(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        return (status := os.stat(file)).st_ino, status.st_mtime_ns
    return None


def without_our_config(stock: Callable[..., Any]) -> Callable[..., Any]:
    """For a tokenizer's `save_pretrained`. `pipeline` gives it the model's arguments, which it would write as JSON."""

    @functools.wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.init_kwargs.get("quantization_config"), W8A8Config):
            del self.init_kwargs["quantization_config"]
        return stock(self, *args, **kwargs)

    return save_pretrained
