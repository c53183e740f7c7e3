"""Prepares a quantized model so that transformers' own `save_pretrained` writes our format."""

from collections.abc import Iterator

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from hf_w8a8.checkpoint.conversions import conversions_for_saving, count_in_file, is_converted_on_save
from hf_w8a8.checkpoint.format import Layout
from hf_w8a8.config import W8A8Config
from hf_w8a8.fusion.int8_attention import Int8Attention
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.selection import linear_layers, stacked_experts


def describe_in_configs(model: PreTrainedModel, config: W8A8Config) -> None:
    model._weight_conversions = conversions_for_saving(model)
    layers = linear_layers(model)
    float_layers = [name for name, layer in layers.items() if not isinstance(layer, W8A8Linear)]
    divisors = count_in_file(model, (name for name, _ in model.named_buffers() if name.endswith(".input_divisor")))
    stock_loader_is_right = (
        not config.rotate
        and not divisors
        and not any(isinstance(module, Int8Attention) for module in model.modules())
        and all(getattr(layer, "float_class", nn.Linear) is nn.Linear for layer in layers.values())
        and not (config.quantize_lm_head and getattr(model.config, "tie_word_embeddings", False))
        and not stacked_experts(model)
        and not is_converted_on_save(model)
    )
    int8_experts = any(isinstance(module, W8A8Experts) for module in model.modules())
    config._layout = Layout(_under_any_class(model, float_layers), stock_loader_is_right, divisors, int8_experts)

    # A tower that is loaded or saved alone sees only its own config, and would take the codes for floats.
    for_parts = config._fresh_copy()
    for_parts._layout = Layout(config._layout.float_layers, stock_loader_is_right=False, int8_experts=int8_experts)
    of_models = {id(module.config) for module in model.modules() if isinstance(module, PreTrainedModel)}
    for each in _all_configs(model):
        # The others are mere groups of options, and may refuse a key that they do not know, as DBRX's do.
        if each.model_type or id(each) in of_models:
            each.quantization_config = config if each is model.config else for_parts


def clear_configs(model: PreTrainedModel) -> None:
    for config in _all_configs(model):
        vars(config).pop("quantization_config", None)
        vars(config).pop("_is_quantized", None)


def _all_configs(model: PreTrainedModel) -> Iterator[PreTrainedConfig]:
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
