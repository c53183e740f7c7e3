"""The steps of `from_pretrained` that concern single tensors: quantizing each one, and checking what arrived."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import nn
from transformers import ConversionOps, PreTrainedModel

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.calibration.recipe import Recipe
from hf_w8a8.checkpoint.experts import STACKS
from hf_w8a8.compat.parallel import local
from hf_w8a8.compat.private import get_dtype_plan, why_missing
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import CALIBRATED, KeepsScales, W8A8Linear, restore
from hf_w8a8.selection.rules import expert_modules, matches_fp32_pattern
from hf_w8a8.selection.weight_readers import directly_read_layers

_WEIGHTS = {"bias", *(name + kind for name in ("weight", *STACKS) for kind in ("", "_scale", "_bias"))}


class QuantizeOnLoad(ConversionOps):
    """Converts each planned layer, or stack of experts, at the moment that its float weight arrives.

    Until then the placeholder is float: transformers 5.17 casts a tensor to its placeholder's dtype.
    A bad weight is passed on as it is, and noted in `flaws`. An error raised here would lose its cause.
    """

    def __init__(self, planned: set[str], recipe: Recipe, stacks: Collection[str], flaws: list[str]) -> None:
        self.planned, self.recipe, self.stacks, self.flaws = planned, recipe, stacks, flaws

    def convert(
        self, input_dict: Mapping[str, Any], model: nn.Module, missing_keys: set[str], **kwargs: Any
    ) -> dict[str, torch.Tensor]:
        tensors = {}
        for key, value in input_dict.items():
            tensors[key] = weight = value[0] if isinstance(value, list) else value
            name = key.removesuffix(".weight")
            if key in self.stacks and self._is_sound(model, key, weight):
                owner, _, stack = key.rpartition(".")
                module = self.recipe.convert_stack(owner, model.get_submodule(owner), stack, weight)
                tensors |= {key: module.get_parameter(stack), f"{key}_scale": module.get_buffer(f"{stack}_scale")}
                if stack != "down_proj" and "input_divisor" in module._buffers:
                    tensors[f"{owner}.input_divisor"] = module.get_buffer("input_divisor")
            if name not in self.planned:
                if self.recipe.changes(key):
                    tensors[key] = self.recipe.adjusted(model, key, weight)
                continue
            layer = model.get_submodule(name)
            if self._is_sound(model, key, weight):
                self.recipe.check_fingerprint(name, weight)
                layer = self.recipe.convert(name, layer, weight)
                tensors[key] = layer.weight
                tensors |= dict(layer.named_buffers(name, recurse=False))
                if f"{name}.bias" not in missing_keys:
                    mark_initialized(layer)
        return tensors

    def _is_sound(self, model: nn.Module, key: str, weight: torch.Tensor) -> bool:
        """Once it is offloaded or divided, no check of the model would see all of it."""
        if weight.shape != (needed := model.get_parameter(key).shape):
            self.flaws.append(_misshapen(key, weight, needed))
        elif not is_finite(weight):
            self.flaws.append(_not_finite(key, weight))
        else:
            return True
        return False


def mark_initialized(layer: nn.Module) -> None:
    """Keeps transformers from drawing random numbers into INT8 tensors."""
    codes = (tensor for tensor in layer.parameters(recurse=False) if tensor.dtype == torch.int8)
    for item in (layer, *codes, *layer.buffers(recurse=False)):
        item._is_hf_initialized = True  # type: ignore[attr-defined]


def is_finite(tensor: torch.Tensor) -> bool:
    """In one pass, with no temporary of the tensor's size."""
    return tensor.numel() == 0 or bool(torch.stack(torch.aminmax(tensor.detach())).isfinite().all())


def check_finite(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        # Other tensors, such as masks and clipping bounds, may be infinite on purpose.
        if name.rpartition(".")[2] in _WEIGHTS and _holds_floats(tensor):
            is_mask = name.endswith("bias") and not isinstance(tensor, nn.Parameter)
            if not is_mask and not is_finite(local(tensor)):
                raise ValueError(_not_finite(name, tensor))


def check_static_scales(model: nn.Module) -> None:
    """Rounding would turn a bad one into codes that look like any others."""
    for name, tensor in model.named_buffers():
        is_ours = name.rpartition(".")[2] in (*CALIBRATED, *SCALES) and isinstance(
            model.get_submodule(name.rpartition(".")[0]), KeepsScales
        )
        if is_ours and not tensor.is_meta and not (is_finite(tensor) and tensor.min() > 0):
            raise ValueError(f"{name} must be positive and finite, so the model is unusable.")


def check_experts(model: nn.Module) -> None:
    """A checkpoint may lack one of a module's two stacks, or the scales of one expert."""
    for name, module in expert_modules(model).items():
        if isinstance(module, W8A8Experts):
            for stack, (count, outputs, _) in module.stack_shapes.items():
                scales = getattr(module, f"{stack}_scale", None)
                if scales is None or scales.shape != (count, outputs, 1) or scales.dtype != torch.float32:
                    raise ValueError(
                        f"The checkpoint is incomplete: {name}.{stack} needs {count} experts, each with its weight "
                        f"and, if that is INT8, float32 scales of shape ({outputs}, 1)."
                    )


def check_shapes(tensors: Iterable[tuple[str, torch.Tensor]], expected: Mapping[str, torch.Tensor]) -> None:
    """transformers checks few shapes, or none, when a quantizer is present."""
    for name, tensor in tensors:
        if name in expected and tensor.shape != expected[name].shape:
            raise ValueError(_misshapen(name, tensor, expected[name].shape))


def cast_as_requested(model: PreTrainedModel, placeholders: Mapping[str, torch.Tensor]) -> None:
    """transformers 5.17 leaves the renamed tensors of a quantized checkpoint in the dtype of the file."""
    if why_missing(get_dtype_plan):
        return
    in_fp32 = model._get_dtype_plan(model.config.dtype)
    for name, parameter in model.named_parameters():
        if name in placeholders and _holds_floats(parameter):
            kept = matches_fp32_pattern(name, in_fp32)
            if (dtype := torch.float32 if kept else placeholders[name].dtype) != parameter.dtype:
                _set_data(parameter, parameter.data.to(dtype))


def restore_read_layers(model: PreTrainedModel) -> None:
    """Another class, or another release of transformers, may read a weight that was saved in INT8."""
    readers = {layer: name for layer, name in directly_read_layers(model).items() if isinstance(layer, W8A8Linear)}
    for layer in readers:
        restore(layer, model.dtype)
    if readers:
        _recompute_buffers(model, model, set(readers.values()))


@torch.no_grad()
def _recompute_buffers(module: nn.Module, owner: PreTrainedModel, classes: set[str]) -> None:
    """transformers has already filled the buffers that no file holds, and Swin V2 rounds one to its weight's dtype."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    if type(module).__name__ in classes and module._non_persistent_buffers_set:
        loaded = [(tensor, tensor.clone()) for tensor in module.state_dict().values()]
        owner._init_weights(module)
        for tensor, value in loaded:
            tensor.copy_(value)
    for child in module.children():
        _recompute_buffers(child, owner, classes)


def copy_out_of_file(model: nn.Module, only_unaligned: bool) -> None:
    """On the CPU, tensors stay mapped from their file, at whatever address it gave them.

    One such tensor keeps all the pages of a float checkpoint resident. And BLAS sums in another order at another
    alignment, so a reloaded model would not be bit-identical.
    """
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_cpu and tensor.dtype != torch.int8 and (local(tensor).data_ptr() % 64 or not only_unaligned):
            _set_data(tensor, tensor.data.clone())


def _set_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    if local(tensor) is tensor:
        tensor.data = data
    else:  # a DTensor would keep its old part
        replacement = nn.Parameter(data, tensor.requires_grad)
        vars(replacement).update(vars(tensor))
        torch.utils.swap_tensors(tensor, replacement)


def _misshapen(name: str, tensor: torch.Tensor, needed: torch.Size) -> str:
    return f"{name} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {tuple(needed)}."


def _not_finite(name: str, tensor: torch.Tensor) -> str:
    return f"{name} holds NaN or infinite values (as {tensor.dtype}), so the model is unusable."


def _holds_floats(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and not tensor.is_meta
