"""`quantize`: for a model that is already loaded."""

from typing import TypeVar

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.config import METHOD, W8A8Config
from hf_w8a8.layers.linear import W8A8Linear, convert
from hf_w8a8.loading import check_finite
from hf_w8a8.quantizer import W8A8Quantizer

Model = TypeVar("Model", bound=nn.Module)


def quantize(model: Model, config: W8A8Config | None = None) -> Model:
    """Convert a float model in place and return it. It ends up as if `from_pretrained` had been given `config`.

    Everything is checked first, so a model that is refused is left as it was.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"quantize() takes a model, not {type(model).__name__}. Load one with from_pretrained.")
    if not isinstance(config, W8A8Config | None):
        raise TypeError(f"quantize() takes a W8A8Config, not {type(config).__name__}.")
    _check_is_float(model)
    quantizer = W8A8Quantizer(config or W8A8Config(), pre_quantized=False)
    layers = [model.get_submodule(name) for name in sorted(quantizer.plan(model))]
    for layer in layers:
        quantizer.update_dtype(layer.get_parameter("weight").dtype)
    check_finite(model)

    for layer in layers:
        convert(layer, layer.get_parameter("weight"), quantizer.quantization_config.rotate)
    if isinstance(model, PreTrainedModel):
        vars(model).update(is_quantized=True, quantization_method=METHOD, hf_quantizer=quantizer)
        quantizer.postprocess_model(model)
    else:
        quantizer.finish(model)
    return model


def _check_is_float(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, W8A8Linear) or getattr(module, "hf_quantizer", None) is not None:
            method = getattr(module, "quantization_method", METHOD)
            raise ValueError(f"This model is already quantized ({getattr(method, 'value', method)}).")
        if getattr(module, "peft_config", None):
            raise ValueError("This model has PEFT adapters. Merge them first, or add them after quantizing.")
        if isinstance(module, PreTrainedModel) and not isinstance(model, PreTrainedModel):
            # The inner model would hold INT8 layers without knowing it, and save a checkpoint that loads as garbage.
            raise TypeError(f"Pass the {type(module).__name__} inside this {type(model).__name__} to quantize().")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is offloaded or on the meta device. Pass W8A8Config to from_pretrained instead.")
        if type(parameter) is not nn.Parameter:
            raise ValueError(f"{name} is a {type(parameter).__name__}: the model is sharded or already quantized.")
