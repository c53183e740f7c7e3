"""The steps of `from_pretrained` that concern single tensors: quantizing each one, and checking what arrived."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps

from hf_w8a8.calibration.recipe import Recipe
from hf_w8a8.fusion.int8_attention import SCALES
from hf_w8a8.layers.linear import CALIBRATED, KeepsScales
from hf_w8a8.selection import matches_fp32_pattern


class QuantizeOnLoad(ConversionOps):
    """Converts each planned layer at the moment that its float weight arrives.

    Until then the placeholder is float: transformers 5.17 casts a tensor to its placeholder's dtype.
    """

    def __init__(self, planned: set[str], recipe: Recipe) -> None:
        self.planned, self.recipe = planned, recipe

    def convert(
        self, input_dict: Mapping[str, Any], model: nn.Module, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        tensors = {}
        for key, value in input_dict.items():
            tensors[key] = weight = value[0] if isinstance(value, list) else value
            name = key.removesuffix(".weight")
            if name not in self.planned:
                if self.recipe.changes(key):
                    tensors[key] = self.recipe.adjusted(model, key, weight)
                continue
            layer = model.get_submodule(name)
            # A bad weight is passed on as it is. An error raised here would reach the user without its cause.
            if weight.shape == layer.weight.shape and is_finite(weight):
                self.recipe.look_at(name, weight)
                layer = self.recipe.convert(name, layer, weight)
                tensors[key] = layer.weight
                tensors |= dict(layer.named_buffers(name, recurse=False))
                if f"{name}.bias" not in missing_keys:
                    mark_initialized(layer)
        return tensors


def mark_initialized(layer: nn.Module) -> None:
    """Keeps transformers from drawing random numbers into INT8 tensors."""
    for item in (layer, layer.weight, *layer.buffers(recurse=False)):
        item._is_hf_initialized = True  # type: ignore[union-attr]


def is_finite(tensor: torch.Tensor) -> bool:
    """In one pass, with no temporary of the tensor's size."""
    return tensor.numel() == 0 or bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def check_finite(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # Other tensors, such as masks and clipping bounds, may be infinite on purpose.
        if name.rpartition(".")[2] in ("weight", "bias", "weight_scale") and _holds_floats(tensor):
            is_mask = name.endswith("bias") and not isinstance(tensor, nn.Parameter)
            if not is_mask and not is_finite(tensor):
                raise ValueError(f"{name} holds NaN or infinite values (as {tensor.dtype}), so the model is unusable.")


def check_static_scales(model: nn.Module) -> None:
    """Rounding would turn a bad one into codes that look like any others."""
    for name, tensor in model.named_buffers():
        is_ours = name.rpartition(".")[2] in (*CALIBRATED, *SCALES) and isinstance(
            model.get_submodule(name.rpartition(".")[0]), KeepsScales
        )
        if is_ours and not tensor.is_meta and not (is_finite(tensor) and tensor.min() > 0):
            raise ValueError(f"{name} must be positive and finite, so the model is unusable.")


def check_shapes(tensors: Iterable[tuple[str, torch.Tensor]], expected: Mapping[str, torch.Tensor]) -> None:
    """transformers checks few shapes, or none, when a quantizer is present."""
    for name, tensor in tensors:
        if name in expected and tensor.shape != expected[name].shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)} in the checkpoint, "
                f"but the model needs {tuple(expected[name].shape)}."
            )


def cast_as_requested(model: PreTrainedModel, placeholders: Mapping[str, torch.Tensor]) -> None:
    """transformers 5.17 leaves the renamed tensors of a quantized checkpoint in the dtype of the file."""
    in_fp32 = model._get_dtype_plan(model.config.dtype)
    for name, parameter in model.named_parameters():
        if name in placeholders and _holds_floats(parameter):
            kept = matches_fp32_pattern(name, in_fp32)
            parameter.data = parameter.data.to(torch.float32 if kept else placeholders[name].dtype)


def copy_out_of_file(model: nn.Module, only_unaligned: bool) -> None:
    """On the CPU, tensors stay mapped from their file, at whatever address it gave them.

    One such tensor keeps all the pages of a float checkpoint resident. And BLAS sums in another order at another
    alignment, so a reloaded model would not be bit-identical.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.dtype != torch.int8 and (tensor.data_ptr() % 64 or not only_unaligned):
            tensor.data = tensor.data.clone()


def _holds_floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_meta
