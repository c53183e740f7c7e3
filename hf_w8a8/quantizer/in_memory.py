"""`quantize`: for a model that is already loaded."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.calibration.recipe import recipe_in_memory
from hf_w8a8.config import METHOD, W8A8Config, checked_config
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.quantizer.loading import check_finite
from hf_w8a8.selection.rules import check_is_float

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, config: W8A8Config | None = None) -> Model:
    """Convert a float model in place and return it. It ends up as if `from_pretrained` had been given `config`.

    Everything is checked first, so a model that is refused is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize() takes a model, not {type(model).__name__}. Load one with from_pretrained.")
    config = W8A8Config() if config is None else checked_config(config, "quantize")
    _check_can_convert(model)
    quantizer = W8A8Quantizer(config, pre_quantized=False)
    layers = {name: model.get_submodule(name) for name in sorted(quantizer.plan(model))}
    for layer in layers.values():
        quantizer.update_dtype(layer.get_parameter("weight").dtype)
    for name in quantizer.planned_stacks:
        quantizer.update_dtype(model.get_parameter(name).dtype)
    check_finite(model)
    recipe = quantizer.recipe = recipe_in_memory(model, quantizer.quantization_config, quantizer.planned_modules)
    for name, layer in layers.items():
        recipe.check_fingerprint(name, layer.get_parameter("weight"))
    recipe.check_weights()

    for name, parameter in model.named_parameters():
        if recipe.changes(name) and not (name.endswith(".weight") and name.removesuffix(".weight") in layers):
            parameter.data = recipe.adjusted(model, name, parameter.data)
    for name, layer in layers.items():
        recipe.convert(name, layer, layer.get_parameter("weight"))
    for name in sorted(quantizer.planned_stacks, reverse=True):
        owner, _, stack = name.rpartition(".")
        recipe.convert_stack(owner, model.get_submodule(owner), stack, model.get_parameter(name))
    if isinstance(model, PreTrainedModel):
        vars(model).update(is_quantized=True, quantization_method=METHOD, hf_quantizer=quantizer)
        quantizer.postprocess_model(model)
    else:
        quantizer.finish(model)
    return model


def _check_can_convert(model: nn.Module) -> None:
    check_is_float(model)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not isinstance(model, PreTrainedModel):
            # The inner model would hold INT8 layers without knowing it, and save a checkpoint that loads as garbage.
            raise TypeError(f"Pass the {type(module).__name__} inside this {type(model).__name__} to quantize().")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is offloaded or on the meta device. Pass W8A8Config to from_pretrained instead.")
        if type(parameter) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(parameter).__name__}: the model is sharded or already quantized.")
