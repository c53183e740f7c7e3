"""Describes a model's layers in its configs, so that transformers' own `save_pretrained` writes our format."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.calibration import fold_metadata, folding
from hf_w8a8.checkpoint import identity
from hf_w8a8.checkpoint.format import Layout
from hf_w8a8.checkpoint.headers import headers_on_save
from hf_w8a8.checkpoint.key_mapping import conversions_for_saving, count_in_file, is_converted_on_save
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers import lm_head
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.folds import Folds, folds_of
from hf_w8a8.layers.linear import FULL_RANGE_SCALE, W8A8Linear
from hf_w8a8.layers.state_dicts import rotation_of
from hf_w8a8.ops.reference import ROTATION_BLOCK
from hf_w8a8.selection.rules import int8_modules, linear_layers, stacked_experts

# SGLang builds these parts of LLaVA and InternVL in float, and passes over the scales that it has no place for.
_TOWERS = {"vision_tower", "vision_model", "multi_modal_projector", "mlp1"}


class Undividing(NamedTuple):
    """What saving does to the default's divisors: the `folds` that it makes, and whether it takes out the rest too."""

    folds: Mapping[str, Folds] = {}
    rounds_again: bool = False

    @classmethod
    def of(cls, model: nn.Module, config: W8A8Config, for_export: bool = False) -> "Undividing":
        if config.calibration or (config.rotate and not for_export):
            return cls()
        return cls(folding.planned_folds(model), for_export)

    def left(self, model: nn.Module) -> list[str]:
        """The modules whose divisors no fold takes."""
        dividing = (name for name, module in model.named_modules() if "input_divisor" in module._buffers)
        return [name for name in dividing if self.folds.get(name, Folds()).inputs is None]

    def applied(self, model: nn.Module, state_dict: Any) -> Any:
        """None stands for the model's own."""
        if not (self.folds or (self.rounds_again and self.left(model))):
            return state_dict
        tensors = folding.folded(model, model.state_dict() if state_dict is None else state_dict, self.folds)
        return folding.without_divisors(model, tensors) if self.rounds_again else tensors


def describe_in_configs(model: PreTrainedModel, config: W8A8Config, for_export: bool = False) -> Undividing:
    """Sets `config` to what the layers are, and puts it in the model's configs. Raises if no config describes them."""
    int8, layers = int8_modules(model), linear_layers(model)
    model._weight_conversions = conversions_for_saving(model)
    rotations = _read_options(model, int8, config)
    float_layers = _under_any_class(model, [name for name in layers if name not in int8])
    undividing = Undividing.of(model, config, for_export)
    kept = [] if undividing.rounds_again else undividing.left(model)
    divisors = count_in_file(model, (f"{name}.input_divisor" for name in kept))
    is_folded = not config.calibration and (bool(undividing.folds) or any(map(folds_of, model.modules())))
    int8_head = not lm_head.output_heads(model).isdisjoint(int8.values())
    is_plain = (
        not (config.rotate or rotations or divisors)
        and not any(isinstance(module, Int8Attention) for module in model.modules())
        and all(getattr(layer, "float_class", nn.Linear) is nn.Linear for layer in layers.values())
        and not (int8_head and getattr(model.config, "tie_word_embeddings", False))
        and not stacked_experts(model)
        and not is_converted_on_save(model)
    )
    readers = {"transformers", "vLLM", *["SGLang"] * suits_sglang(model)} if is_plain else set()
    int8_experts = any(isinstance(module, W8A8Experts) for module in int8.values())
    config._layout = Layout(float_layers, frozenset(readers), divisors, int8_experts, rotations, int8_head, is_folded)

    # A tower that is loaded alone sees only its own config, and would take the codes for floats.
    for_parts = config._fresh_copy()
    for_parts._layout = Layout(
        float_layers, frozenset(), int8_experts=int8_experts, rotations=rotations, folded=is_folded
    )
    of_models = {id(module.config) for module in model.modules() if isinstance(module, PreTrainedModel)}
    for each in all_configs(model):
        # The others are mere groups of options, and may refuse a key that they do not know, as DBRX's do.
        if each.model_type or id(each) in of_models:
            each.quantization_config = config if each is model.config else for_parts
    return undividing


def suits_sglang(model: PreTrainedModel) -> bool:
    int8 = int8_modules(model)
    keeps_towers = model.config.model_type.startswith(("llava", "internvl", "interns1"))
    has_int8_tower = any(not _TOWERS.isdisjoint(name.split(".")) for name in int8)
    return not any(map(rotation_of, int8.values())) and not (keeps_towers and has_int8_tower)


def _read_options(
    model: PreTrainedModel, int8: dict[str, nn.Module], config: W8A8Config
) -> tuple[tuple[int, tuple[str, ...]], ...]:
    """Returns the rotations that `rotate` does not tell."""
    layers = {name: layer for name, layer in int8.items() if isinstance(layer, W8A8Linear)}
    static = {name: layer for name, layer in layers.items() if "input_scale" in layer._buffers}
    if static and (dynamic := layers.keys() - static.keys()):
        _refuse(f"{min(static)} has static activations, and {min(dynamic)} dynamic ones")
    by_block = defaultdict(list)
    for name, module in int8.items():
        by_block[rotation_of(module)].append(name)
    rotate = by_block.keys() == {ROTATION_BLOCK}
    rotated = {} if rotate else {block: names for block, names in by_block.items() if block}

    of_another_tool = config._is_static and not config.calibration
    of_another_tool |= any(FULL_RANGE_SCALE in layer._buffers for layer in static.values())
    is_calibrated = bool(static) and not of_another_tool
    divides = any("input_divisor" in each._buffers for each in int8.values())
    for block, names in rotated.items():
        # Such a checkpoint is read as another tool's is, which has no padding and no calibration of ours.
        is_simple = not (is_calibrated or divides) and all(layer.float_class is nn.Linear for layer in layers.values())
        if not (is_simple and all(name in layers and layers[name].in_features % block == 0 for name in names)):
            _refuse(f"{names[0]} is rotated, and other layers are not")

    config.rotate = rotate
    if layers:
        config.activations = "static" if static else "dynamic"
    is_opaque = any(not folds.are_known for folds in filter(None, map(folds_of, model.modules())))
    if is_calibrated or (is_opaque and not of_another_tool and not rotated):
        config.calibration = True
    config.quantize_lm_head |= not lm_head.output_heads(model).isdisjoint(layers.values())
    return tuple(
        (block, tuple(key.removesuffix(".weight") for key in headers_on_save(model, [f"{n}.weight" for n in names])))
        for block, names in rotated.items()
    )


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"This model cannot be saved as one: {cause}. Quantize all its parts with the same options.")


def file_metadata(model: nn.Module, config: W8A8Config, on_save: Mapping[str, Folds]) -> dict[str, str]:
    """Adapters on the reloaded model need the divisors that are folded into its weights, or will be `on_save`."""
    scheme = identity.of_entry(config.to_dict()) if config._layout else identity.of_options(config._options())
    return {identity.KEY: scheme} | fold_metadata.metadata(model, bool(config.calibration), on_save)


def clear_configs(model: PreTrainedModel) -> None:
    for config in all_configs(model):
        vars(config).pop("quantization_config", None)
        vars(config).pop("_is_quantized", None)


def all_configs(model: PreTrainedModel) -> Iterator[PreTrainedConfig]:
    pending = [module.config for module in model.modules() if isinstance(module, PreTrainedModel)]
    while pending:
        config = pending.pop()
        pending += [value for value in vars(config).values() if isinstance(value, PreTrainedConfig)]
        yield config


def _under_any_class(model: PreTrainedModel, names: list[str]) -> tuple[str, ...]:
    """The names, and those that the layers have when the model is loaded with its head, or without."""
    prefix = f"{model.base_model_prefix}."
    if model.base_model is model:
        return (*names, *(prefix + name for name in names), "lm_head")
    return (*names, *(name.removeprefix(prefix) for name in names if name.startswith(prefix)))
