"""What keeps a class that stands in for remote code from loading a checkpoint of some other model."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn

from hf_w8a8.checkpoint.contents import read_contents
from hf_w8a8.checkpoint.conversions import match_to_model


def refuse(cause: str) -> NoReturn:
    raise ValueError(
        f"hf_w8a8 has no class for this checkpoint: {cause}. "
        "To run the checkpoint's own code instead, call hf_w8a8.set_stand_ins(False) before loading."
    )


def classes_named(config: Mapping[str, Any], known: Collection[str]) -> set[str]:
    """Those that a config.json names as its model. Refuses one that is not `known`."""
    auto_map = config.get("auto_map") or {}
    entries = [auto_map[key] for key in ("AutoConfig", "AutoModel", "AutoModelForCausalLM") if key in auto_map]
    names = {entry.rpartition(".")[2] for entry in (*entries, *(config.get("architectures") or ()))}
    if unknown := names - set(known):
        refuse(f"its config names {', '.join(sorted(unknown))}")
    return names


class StandInConfig:
    """A mixin for configs. It refuses a config.json that names some other class."""

    _known_classes: ClassVar[Collection[str]]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        classes_named(config_dict, cls._known_classes)
        # The authors' `attn_implementation` is no request to transformers.
        fields = {name: value for name, value in config_dict.items() if name != "attn_implementation"}
        return super().from_dict(fields, **kwargs)  # type: ignore[misc]


class StandIn:
    """A mixin for models. Variants share class names, so the tensors are checked too, before any is loaded."""

    # Tensors whose shapes tell a variant apart, and what to say about it.
    _telling_shapes: str | None = None
    _other_variants = ""

    @staticmethod
    def _load_pretrained_model(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
        if not model._hf_peft_config_loaded:  # adapters come this way too
            stored = read_contents(model, checkpoint_files) if state_dict is None else match_to_model(model, state_dict)
            if cause := _misfit(model, {name: item.tensor for name, item in stored.items()}):
                refuse(cause + model._other_variants)
        stock: Any = super(StandIn, type(model))
        return stock._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)


def _misfit(model: Any, stored: Mapping[str, Any]) -> str | None:
    """transformers would only warn, and then run on random weights or without some of the trained ones."""
    needed, kind = model.state_dict(), type(model).__name__
    for name in sorted(stored.keys() - needed.keys()):
        if not any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected):
            return f"it holds {name}, which is no part of {kind}"
    for name, tensor in needed.items():
        if name not in stored:
            if name not in model.all_tied_weights_keys:
                return f"it lacks {name}"
        elif model._telling_shapes and re.search(model._telling_shapes, name) and stored[name].shape != tensor.shape:
            return f"{name} has shape {tuple(stored[name].shape)}, and {kind} needs {tuple(tensor.shape)}"
    return None
