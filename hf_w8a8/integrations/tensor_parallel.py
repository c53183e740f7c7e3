"""Loading under transformers' tensor parallelism: it divides the parameters, and we keep scales and blocks in step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import ConversionOps, PreTrainedModel

from hf_w8a8.checkpoint.headers import read_contents
from hf_w8a8.compat.parallel import Divided, is_dtensor, is_wrapper, local, whole
from hf_w8a8.integrations.parallel_plans import check_heads, complete_plan
from hf_w8a8.layers import experts, shard
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.partial_lora import PartialLora
from hf_w8a8.layers.shard import Split
from hf_w8a8.selection.rules import linear_layers

_REARRANGED = "_w8a8_rearranged"


def check_options(model: PreTrainedModel) -> None:
    options = getattr(model.config, "distributed_config", None)
    if any((getattr(options, size, None) or 1) > 1 for size in ("fsdp_size", "dp_replicate_size", "pp_size")):
        raise NotImplementedError(
            "hf_w8a8 does not support FSDP or pipeline parallelism. Use tensor parallelism or device_map='auto'."
        )


def prepare(model: PreTrainedModel, files: list[str] | None) -> None:
    """For an empty model, before transformers divides it."""
    if (processes := _processes(model)) == 1:
        return
    layers = linear_layers(model)
    if any(isinstance(layer, PartialLora) for layer in layers.values()):
        raise NotImplementedError("Tensor parallelism cannot divide a Partial LoRA. Use device_map='auto'.")

    # transformers wraps the method that it finds now, and their classes are yet to change.
    for module in (*layers.values(), *filter(experts.is_experts, model.modules())):
        module.forward = functools.partial(_forward_of_class, module)
    stored = read_contents(model, files or ())
    for name, layer in layers.items():
        if (item := stored.get(f"{name}.weight")) and not item.as_is:
            vars(layer)[_REARRANGED] = True
        # Parts of a wrong shape would stall the processes when they meet.
        elif item and item.tensor.shape != (needed := layer.get_parameter("weight").shape):
            raise ValueError(
                f"{item.key} has shape {tuple(item.tensor.shape)} in the checkpoint, "
                f"but the model needs {tuple(needed)}."
            )
    complete_plan(model, processes, {layer for layer in layers.values() if _REARRANGED in vars(layer)})


def of_first_process(model: nn.Module, value: Any) -> Any:
    """Each process measures for itself, so that none waits long. But their parts must make up one model."""
    if (divided := next(filter(is_dtensor, model.parameters()), None)) is None:
        return value
    held = [value]
    for group in divided.device_mesh.get_all_groups():  # type: ignore[attr-defined]
        torch.distributed.broadcast_object_list(held, group=group, group_src=0)
    return held[0]


class OnWholeTensors(ConversionOps):
    """Gives `operation` each tensor whole, and keeps this process's part of its results.

    Codes, scales and smoothing are then those of a single process.
    """

    def __init__(self, operation: ConversionOps) -> None:
        self.operation = operation

    def convert(self, input_dict: Mapping[str, Any], model: nn.Module, **kwargs: Any) -> dict[str, torch.Tensor]:
        tensors, placeholders = dict(input_dict), {}
        for key, value in input_dict.items():
            module, name = _owner(model, key)
            if is_dtensor(placeholder := getattr(module, name)):
                placeholders[key] = placeholder
                part = value[0] if isinstance(value, list) else value
                tensors[key] = whole(Split(placeholder).joined(part, placeholder.shape))
                setattr(module, name, nn.Parameter(torch.empty_like(tensors[key], device="meta"), requires_grad=False))

        results = self.operation.convert(tensors, model=model, **kwargs)

        for key, placeholder in placeholders.items():
            module, name = _owner(model, key)
            if results[key].is_floating_point():
                setattr(module, name, placeholder)
                results[key] = Split(placeholder).own_part(results[key])
            else:
                shard.keep_own_part(module, name, Split(placeholder))
                results |= {key: local(getattr(module, name)), f"{key}_scale": getattr(module, f"{name}_scale")}
        return results


def convert_tied(head: nn.Module, convert: Callable[[nn.Module, torch.Tensor], W8A8Linear]) -> None:
    """Applies `convert` to a head and the weight that it shares with the embedding, which may be divided."""
    weight = head.get_parameter("weight")
    convert(head, whole(weight.detach()))
    if is_dtensor(weight):
        shard.keep_own_part(head, "weight", Split(weight))


def finish(model: PreTrainedModel) -> None:
    """Once all is loaded: cut the scales of saved codes, and refuse a division that would run wrongly."""
    if (processes := _processes(model)) == 1:
        return
    check_heads(model, processes)
    for path, module in model.named_modules():
        if getattr(module.forward, "func", None) is _forward_of_class:
            del module.forward
        elif is_wrapper(vars(module).get("forward")):
            module.forward = Divided(module.forward)
        is_rearranged = vars(module).pop(_REARRANGED, False)
        if not isinstance(module, W8A8Linear | experts.W8A8Experts):
            continue
        for name, codes in list(module.named_parameters(recurse=False)):
            if is_dtensor(codes) and codes.dtype == torch.int8 and name not in vars(module).get(shard.SPLITS, ()):
                shard.keep_own_part(module, name, Split(codes))
        if shard.SPLITS not in vars(module):
            continue
        if "forward" not in vars(module):
            _refuse(path, "the plan names its weight, but not the module itself")
        if isinstance(module, experts.W8A8Experts):
            _fit_experts(path, module)
        else:
            _check_layer(path, module, is_rearranged)


def _check_layer(path: str, layer: Any, is_rearranged: bool) -> None:
    split = layer.split
    if is_rearranged and not split.of_inputs:
        _refuse(path, "the checkpoint stores its rows in another arrangement")
    if split.packs > 1 and (split.of_inputs or layer.bias is not None):
        _refuse(path, "a packed style serves only the outputs of a layer without bias")
    if split.packs > 1 and layer.out_features % (split.packs * split.parts):
        _refuse(path, "its packed outputs do not divide evenly")


def _fit_experts(path: str, module: Any) -> None:
    """Tell the module the shapes of its own part."""
    remedy = "Give each process whole experts: see expert parallelism in docs/big-models.md."
    shapes = {name: list(shape) for name, shape in module.stack_shapes.items()}
    for name, split in vars(module)[shard.SPLITS].items():
        size = shapes[name][split.axis]
        if not split.of_experts and (experts.is_transposed(module) or module.has_bias):
            _refuse(path, "its experts are transposed or have a bias", remedy)
        if size % (split.packs * split.parts) or (split.of_inputs and shard.cuts_a_block(size, split, module.rotate)):
            _refuse(path, f"{split.parts} parts of {size} would be unequal, or cut a block of the rotation", remedy)
        shapes[name][split.axis] //= split.parts
    module.stack_shapes = {name: tuple(shape) for name, shape in shapes.items()}


def _refuse(path: str, cause: str, remedy: str = "Pass a `tp_plan` that leaves it whole.") -> NoReturn:
    raise NotImplementedError(f"Tensor parallelism cannot divide {path}: {cause}. {remedy}")


def _processes(model: nn.Module) -> int:
    options = getattr(getattr(model, "config", None), "distributed_config", None)
    return getattr(options, "tp_size", None) or 1


def _forward_of_class(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _owner(model: nn.Module, key: str) -> tuple[nn.Module, str]:
    path, _, name = key.rpartition(".")
    return model.get_submodule(path), name
