"""One process's part of an INT8 layer, or of INT8 experts, under tensor parallelism.

It holds a slice of the very codes that a single process would hold. transformers puts its own collectives around
`forward`.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from hf_w8a8.compat.class_swap import change_class, mix_in
from hf_w8a8.compat.parallel import divided, is_dtensor, local, whole
from hf_w8a8.compat.private import DtensorShardOperation
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import Operands, Rounding, W8A8Linear, calibrated_buffers, features
from hf_w8a8.ops.linear import linear
from hf_w8a8.ops.reference import ROTATION_BLOCK, stored_width
from hf_w8a8_kernels.operands import Weights

# The attribute in which a module keeps the `Split` of each of its tensors of codes, by name.
SPLITS = "_w8a8_splits"


class Split:
    """How transformers divides one parameter among the processes."""

    def __init__(self, parameter: Any) -> None:
        self._class, self._mesh, self._placements = type(parameter), parameter.device_mesh, parameter.placements
        self._operation = DtensorShardOperation(parameter)
        # Heads that are fewer than the processes are also repeated, along a second axis of the mesh.
        placement, self.parts = self._placements[0], self._mesh.size(0)
        self.axis: int = getattr(placement, "dim", 0) % parameter.ndim
        self.packs: int = getattr(placement, "split_factor", 1)
        self.of_inputs = self.axis == parameter.ndim - 1
        self.of_experts = self.axis == 0 and parameter.ndim == 3

    def own_part(self, whole: torch.Tensor) -> torch.Tensor:
        """A copy, which lets the whole go."""
        return self._operation.shard_tensor(whole).clone(memory_format=torch.contiguous_format)

    def own_span(self, length: int) -> range:
        """This process's indices along an axis that is not packed."""
        size = -(-length // self.parts)
        return range(length)[self._mesh.get_local_rank(0) * size :][:size]

    def add_up(self, bias: torch.Tensor | None, part: torch.Tensor) -> torch.Tensor:
        """The processes' partial products, in place, and then the bias. transformers' wrapper sends the very same."""
        if self.parts > 1:
            torch.distributed.all_reduce(part, group=self._group)
        return part if bias is None else part.add_(bias)

    @functools.cached_property
    def _group(self) -> Any:
        return self._mesh.get_group(0)

    def joined(self, part: torch.Tensor, shape: Sequence[int]) -> Any:
        """The DTensor that the processes' parts make up."""
        whole = torch.empty(shape, device="meta")
        joined = self._class.from_local(
            part.contiguous(), self._mesh, self._placements, shape=whole.shape, stride=whole.stride()
        )
        # torch 2.11 takes packed parts for an order of the mesh's axes, and then cannot gather them.
        if self.packs > 1 and getattr(joined._spec, "use_strided_shard_as_shard_order", False):
            joined._spec = dataclasses.replace(joined._spec, use_strided_shard_as_shard_order=False)
        return joined


class W8A8LinearShard(W8A8Linear):
    """Its tensors are plain. `in_features` and `out_features` stay the whole layer's, since transformers reads them.

    Where a split of the inputs cuts a block of the rotation, both neighbours hold that block's codes, and each puts
    zeros in place of the other's inputs. The rotation is linear, so their products add up to the whole layer's.
    """

    _hf_quantized_needs_local_tp = True
    inputs: range  # those that this process is given
    columns: range  # of the whole layer's codes

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        inputs, columns = self.inputs, self.columns
        if input.shape[-1] != len(inputs):
            raise ValueError(f"This process takes {len(inputs)} features, but the input has {input.shape[-1]}.")
        # The operation itself pads a last block.
        stop = inputs.stop if columns.stop - inputs.stop < ROTATION_BLOCK else min(columns.stop, self.in_features)
        if (columns.start, stop) != (inputs.start, inputs.stop):
            input = F.pad(input, (inputs.start - columns.start, stop - inputs.stop))
        divisor, static_scale = calibrated_buffers(self)
        divisor = None if divisor is None else divisor[columns.start : stop]
        return linear(input, self.weight, self.weight_scale, self.bias, self.rotate, divisor, static_scale)

    def operands(self, with_images: bool = False) -> Operands | None:
        """None where the wrapper gathers or scatters, or the inputs begin inside a block of the rotation."""
        inputs, columns, style = self.inputs, self.columns, (wrapper := divided(self)) and wrapper.style
        is_padded = (columns.start, len(columns)) != (inputs.start, stored_width(len(inputs), self.rotate))
        if not (style and any(style)) or is_padded or inputs.start % 4:  # kernels read a divisor 16 bytes at a time
            return None
        bias, (divisor, static_scale) = None if self.bias is None else local(self.bias), calibrated_buffers(self)
        rounding = Rounding(self.rotate, None if divisor is None else divisor[inputs.start : inputs.stop], static_scale)
        if style.gives_part:
            return Operands(Weights(self.weight, self.weight_scale, bias), rounding)
        collective = functools.partial(self.split.add_up, bias)
        return Operands(Weights(self.weight, self.weight_scale, None), rounding, collective=collective)

    @property
    def split(self) -> Split:
        return vars(self)[SPLITS]["weight"]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """DTensors, which `save_pretrained` gathers."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        split, codes, width = self.split, self.weight.detach(), stored_width(self.in_features, self.rotate)
        if split.of_inputs:
            share = split.own_span(width)
            codes = codes.narrow(1, share.start - self.columns.start, len(share))
        else:
            destination[f"{prefix}weight_scale"] = split.joined(self.weight_scale, (self.out_features, 1))
        destination[f"{prefix}weight"] = split.joined(codes, (self.out_features, width))

    def check_can_load(self) -> None:
        refuse_if_split(self, "load a state dict")


class ExpertsShard:
    """A mixin. The codes stay DTensors, by which transformers 5.17 knows that it must add up the results."""

    def _save_to_state_dict(self: Any, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[misc]
        for name, split in vars(self)[SPLITS].items():
            codes = destination[prefix + name]
            destination[prefix + name] = split.joined(local(codes), codes.shape)
            if not split.of_inputs:
                key = f"{prefix}{name}_scale"
                destination[key] = split.joined(destination[key], (*codes.shape[:2], 1))


def keep_own_part(module: nn.Module, name: str, split: Split) -> None:
    """Cut the named codes, which are whole or a DTensor, and their scales, which are whole."""
    vars(module).setdefault(SPLITS, {})[name] = split
    if not split.of_inputs:
        setattr(module, f"{name}_scale", split.own_part(module.get_buffer(f"{name}_scale")))
    if not isinstance(module, W8A8Experts):
        _cut_layer(module, split)
        return
    if not is_dtensor(codes := module.get_parameter(name)):
        setattr(module, name, nn.Parameter(split.joined(split.own_part(codes), codes.shape), requires_grad=False))
    mix_in(module, ExpertsShard)


def _cut_layer(layer: Any, split: Split) -> None:
    codes, width = layer.weight.detach(), stored_width(layer.in_features, layer.rotate)
    layer.inputs, layer.columns = range(layer.in_features), range(width)
    if split.of_inputs:
        # It also covers an even share of the codes, which is what this process gives to a state dict.
        layer.inputs, share = split.own_span(layer.in_features), split.own_span(width)
        start, stop = layer.inputs.start, max(layer.inputs.stop, share.stop)
        block = ROTATION_BLOCK if layer.rotate else 1
        layer.columns = range(start - start % block, stored_width(stop, layer.rotate))

    if split.of_inputs and cuts_a_block(layer.in_features, split, layer.rotate):
        codes = whole(codes)[:, layer.columns.start : layer.columns.stop].clone(memory_format=torch.contiguous_format)
    else:
        codes = local(codes) if is_dtensor(codes) else split.own_part(codes)
    layer.weight = nn.Parameter(codes, requires_grad=False)
    change_class(layer, W8A8LinearShard)


def cuts_a_block(width: int, split: Split, rotate: bool) -> bool:
    return rotate and width % (split.parts * ROTATION_BLOCK) != 0


def own_features(layer: W8A8Linear) -> tuple[int, int]:
    """The (outputs, inputs) that this process computes."""
    return len(layer.weight), len(layer.inputs) if isinstance(layer, W8A8LinearShard) else layer.in_features


def features_in_a_call(layer: nn.Module) -> tuple[int, int]:
    """The (outputs, inputs) that the caller of any linear layer sees."""
    outputs, inputs = features(layer)
    if isinstance(layer, W8A8LinearShard) and (wrapper := divided(layer)) and (style := wrapper.style):
        return len(layer.weight) if style.gives_part else outputs, len(layer.inputs) if style.takes_part else inputs
    return outputs, inputs


def whole_stack_shapes(experts: W8A8Experts) -> dict[str, Any]:
    """Those of all processes together, among which its router chooses."""
    shapes = {name: list(shape) for name, shape in experts.stack_shapes.items()}
    for name, split in vars(experts).get(SPLITS, {}).items():
        shapes[name][split.axis] *= split.parts
    return {name: tuple(shape) for name, shape in shapes.items()}


def describe(module: nn.Module) -> str:
    """For `summary`: the end of a sentence about an INT8 module, which is empty if it is whole."""
    if not (splits := vars(module).get(SPLITS)):
        return ""
    split = next(iter(splits.values()))
    axis = "inputs" if split.of_inputs else "experts" if split.of_experts else "outputs"
    return f", {axis} split {split.parts} ways"


def refuse_if_split(model: nn.Module, action: str) -> None:
    if any(SPLITS in vars(module) for module in model.modules()):
        raise NotImplementedError(
            f"An INT8 model that is split across processes cannot {action}. "
            "Load it in one process, with device_map='auto' if it needs several devices."
        )
