"""What keeps a class that stands in for remote code from loading a checkpoint of some other model."""

import re
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NoReturn

from hf_w8a8.checkpoint.float_view import entry_beside, holds_adapters
from hf_w8a8.checkpoint.float_weights import in_files
from hf_w8a8.checkpoint.headers import read_contents
from hf_w8a8.checkpoint.key_mapping import match_to_model
from hf_w8a8.config import METHOD
from hf_w8a8.fallback import log_once
from hf_w8a8.layers.linear import is_linear
from hf_w8a8.remote_code.own_code import NoReplacement, own_class

_DEPTHS = (1, 2, 3)  # of a tensor under its layer, as in bitsandbytes' `weight.quant_state.bitsandbytes__nf4`


def refuse(cause: str) -> NoReturn:
    raise NoReplacement(
        f"hf_w8a8 has no class for this checkpoint: {cause}. "
        "Its own code runs instead if it is there and you pass trust_remote_code=True, or after "
        "hf_w8a8.set_stand_ins(False)."
    )


def classes_named(config: Mapping[str, Any], known: Collection[str]) -> set[str]:
    """Those that a config.json names as its model. Refuses one that is not `known`."""
    auto_map = config.get("auto_map") or {}
    entries = [auto_map[key] for key in ("AutoConfig", "AutoModel", "AutoModelForCausalLM") if key in auto_map]
    names = {entry.rpartition(".")[2] for entry in (*entries, *(config.get("architectures") or ()))}
    if unknown := names - set(known):
        refuse(f"its config names {', '.join(sorted(unknown))}")
    return names


class ReplacementConfig:
    """A mixin for configs. It refuses a config.json that names some other class."""

    _known_classes: ClassVar[Collection[str]]

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        classes_named(config_dict, cls._known_classes)
        # The authors' `attn_implementation` is no request to transformers.
        fields = {name: value for name, value in config_dict.items() if name != "attn_implementation"}
        return super().from_dict(fields, **kwargs)  # type: ignore[misc]


class Replacement:
    """A mixin for models. Variants share class names, so the tensors are checked too, before any is loaded."""

    # Tensors whose shapes tell a variant apart, and what to say about it.
    _telling_shapes: str | None = None
    _other_variants = ""
    _new_head: str | None = None  # tensors that a checkpoint may lack

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        place = pretrained_model_name_or_path
        try:
            return super().from_pretrained(place, *args, **kwargs)  # type: ignore[misc]
        except NoReplacement as refusal:
            auto_map = getattr(config := kwargs.get("config"), "auto_map", None) or {}
            published = cls.__name__.replace("HD", "")  # 4KHD's class has the name of VL's
            auto = next((key for key, value in auto_map.items() if value.endswith(f".{published}")), "")
            own_config, own = (own_class(place, auto_map, key, kwargs) for key in ("AutoConfig", auto))
            if config is None or own_config is None or own is None:
                raise
            log_once(f"the code of {place} runs: {str(refusal).partition('. Its own')[0]}")
        return own.from_pretrained(place, *args, **kwargs | {"config": own_config.from_dict(config.to_dict())})

    @staticmethod
    def _load_pretrained_model(model: Any, state_dict: Any, checkpoint_files: Any, *args: Any, **kwargs: Any) -> Any:
        if not model._hf_peft_config_loaded:  # adapters come this way too
            stored = read_contents(model, checkpoint_files) if state_dict is None else match_to_model(model, state_dict)
            if cause := _misfit(model, {name: item.tensor for name, item in stored.items()}):
                refuse(cause + model._other_variants)
            if state_dict is None and holds_adapters(entry_beside(checkpoint_files)):
                state_dict, checkpoint_files = dict(in_files(checkpoint_files)), None
        stock: Any = super(Replacement, type(model))
        return stock._load_pretrained_model(model, state_dict, checkpoint_files, *args, **kwargs)


def _misfit(model: Any, stored: Mapping[str, Any]) -> str | None:
    """transformers would only warn, and then run on random weights or without some of the trained ones."""
    needed, kind = model.state_dict(), type(model).__name__
    excused = [*model._keys_to_ignore_on_load_unexpected, *filter(None, [model._new_head])]
    if not str(getattr(model, "quantization_method", METHOD)).startswith(METHOD):
        # Another quantizer stores its layers under names and in shapes of its own.
        layers = (name for name, module in model.named_modules() if is_linear(module) or not module._modules)
        present = {name.rsplit(".", depth)[0] for name in stored for depth in _DEPTHS}
        held = present.intersection(layers)
        stored, needed = (
            {name: each for name, each in table.items() if not _is_in(name, held)} for table in (stored, needed)
        )
    for name in sorted(stored.keys() - needed.keys()):
        if not any(re.search(pattern, name) for pattern in excused):
            return f"it holds {name}, which is no part of {kind}"
    for name, tensor in needed.items():
        if name not in stored:
            if name not in model.all_tied_weights_keys and not (model._new_head and re.search(model._new_head, name)):
                return f"it lacks {name}"
        elif model._telling_shapes and re.search(model._telling_shapes, name) and stored[name].shape != tensor.shape:
            return f"{name} has shape {tuple(stored[name].shape)}, and {kind} needs {tuple(tensor.shape)}"
    return None


def _is_in(name: str, layers: Collection[str]) -> bool:
    """A Partial LoRA under a layer that has none is no tensor of a quantizer's."""
    owners = (name.rsplit(".", depth)[0] for depth in _DEPTHS)
    return any(owner in layers and "lora" not in name.removeprefix(owner) for owner in owners)
