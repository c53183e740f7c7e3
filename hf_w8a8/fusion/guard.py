"""Decides whether a layer may be fused right now, and gathers its tensors.

It runs on every call, because users add hooks and adapters and move tensors at any time. The kernels take bare
addresses, so nothing after it would catch a wrong tensor.
"""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.interception import has_global_hooks, intercepted, is_defined_in
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.partial_lora import W8A8PartialLoraLinear
from hf_w8a8.ops.blocks import Branch, Norm, Part
from hf_w8a8.ops.reference import stored_width

_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_PLAIN_HOMES = ("torch.nn.", "transformers.activations", "transformers.integrations.", "kernels.", "hf_w8a8.")
_INT8_CLASSES = (W8A8Linear, W8A8PartialLoraLinear)


class Unfusable(Exception):
    """The message says why."""


class Projection(NamedTuple):
    """Linear layers that read the same rows. `branches` has one entry for each, or none in a call without images."""

    parts: list[Part]
    inputs: int
    widths: list[int]
    rotate: bool
    branches: list[Branch]


class Block(NamedTuple):
    attention: Any
    query_heads: int
    kv_heads: int
    attention_norm: Norm
    qkv: Projection
    head_norms: tuple[Norm, ...]
    out: Projection
    mlp_norm: Norm
    up: Projection
    activation: str
    down: Projection
    output_norms: tuple[Norm, ...]


def gather(
    layer: nn.Module, family: DecoderFamily, dtype: torch.dtype, device: torch.device, has_images: bool = False
) -> Block:
    """Raises `Unfusable` unless the layer's children are what the family describes, and nothing watches them."""
    if has_global_hooks():
        raise Unfusable("there is a hook on all modules")
    children: dict[str, Any] = {}
    _collect(layer, "", (type(layer).__module__, *family.borrows_from, *_PLAIN_HOMES), children)
    parts = _Parts(children, family, dtype, device, has_images)

    qkv, out = parts.projection(*family.qkv), parts.projection(family.out)
    up, down = parts.projection(*family.up), parts.projection(family.down)
    attention, width = parts.child(family.attention), qkv.inputs
    size = attention.head_dim
    query_heads, kv_heads = out.inputs // size, (sum(qkv.widths) - out.inputs) // (2 * size)
    expected = [query_heads * size, kv_heads * size, kv_heads * size]
    if (
        qkv.widths not in (expected, [sum(expected)])
        or (out.inputs, query_heads) != (expected[0], kv_heads * attention.num_key_value_groups)
        or up.widths not in (([down.inputs] * 2, [down.inputs * 2]) if family.gated else ([down.inputs],))
        or not (up.inputs == out.widths[0] == down.widths[0] == width)
    ):
        raise Unfusable("the widths of its layers do not fit together")
    if (activation := _ACTIVATIONS.get(name := type(parts.child(family.activation)).__name__)) is None:
        raise Unfusable(f"there is no kernel for {name}")
    head_norms = tuple(parts.norm(name, size) for name in family.head_norms)
    if len({norm.eps for norm in head_norms}) > 1:
        raise Unfusable("the norms of queries and keys differ")
    output_norms = tuple(parts.norm(name, width) for name in family.output_norms)
    first, second = parts.norm(family.attention_norm, width), parts.norm(family.mlp_norm, width)
    return Block(
        attention, query_heads, kv_heads, first, qkv, head_norms, out, second, up, activation, down, output_norms
    )


def _collect(module: nn.Module, prefix: str, homes: tuple[str, ...], found: dict[str, Any]) -> None:
    for name, child in module._modules.items():
        if child is None:
            continue
        found[path := prefix + name] = child
        kind = type(child)
        if reason := intercepted(child):
            raise Unfusable(f"{path} {reason}")
        if kind not in _INT8_CLASSES:
            if not (kind.__module__.startswith(homes) and is_defined_in(kind.forward, homes)):
                raise Unfusable(f"{path} was replaced or patched ({kind.__module__}.{kind.__name__})")
            if child.training and (child._modules or kind is nn.Dropout):
                raise Unfusable("the model is in training mode")
            _collect(child, f"{path}.", homes, found)


class _Parts(NamedTuple):
    children: dict[str, Any]
    family: DecoderFamily
    dtype: torch.dtype
    device: torch.device
    has_images: bool

    def child(self, name: str) -> Any:
        if name not in self.children:
            raise Unfusable(f"it has no {name}")
        return self.children[name]

    def projection(self, *names: str) -> Projection:
        parts: list[Any] = []
        widths, kinds = [], set()
        for name in names:
            layer = self.child(name)
            if layer.__class__ not in _INT8_CLASSES:
                raise Unfusable(f"{name} is not INT8")
            weight, bias, scale = layer._parameters["weight"], layer._parameters["bias"], layer._buffers["weight_scale"]
            N, K = layer.out_features, layer.in_features
            self._check(name, weight, torch.int8, (N, stored_width(K, layer.rotate)))
            self._check(name, scale, torch.float32, (N, 1))
            if bias is not None:
                self._check(name, bias, self.dtype, (N,))
            parts.append((weight, scale, bias))
            widths.append(N)
            kinds.add((K, layer.rotate, bias is None))
        if len(kinds) > 1:
            raise Unfusable(f"{' and '.join(names)} differ in width, rotation or bias")
        branches = [self._branch(name) for name in names] if self.has_images else []
        if len(branches) > 1 and branches[0][0].shape != branches[1][0].shape:
            raise Unfusable(f"the low-rank branches of {' and '.join(names)} differ in rank")
        return Projection(parts, K, widths, layer.rotate, branches)

    def _branch(self, name: str) -> Branch:
        layer = self.children[name]
        matrices: list[Any] = []
        for half in map(layer._modules.get, ("Plora_A", "Plora_B")):
            if type(half) is not nn.Linear or half._parameters["bias"] is not None or intercepted(half):
                raise Unfusable(f"the low-rank branch of {name} was replaced, or has a hook")
            matrices.append(half._parameters["weight"])
        down, up = matrices
        rank = down.shape[0]
        self._check(name, down, self.dtype, (rank, layer.in_features), aligned=True)
        self._check(name, up, self.dtype, (layer.out_features, rank), aligned=True)
        return down, up, layer.lora_scaling

    def norm(self, name: str, width: int) -> Norm:
        if type(module := self.child(name)).__name__ != self.family.norm_class:
            raise Unfusable(f"{name} is no {self.family.norm_class}")
        weight, bias, state = module._parameters.get("weight"), module._parameters.get("bias"), vars(module)
        for tensor in (weight,) if bias is None else (weight, bias):
            self._check(name, tensor, self.dtype, (width,), aligned=True)
        return Norm(self.family.norm_kind, weight, bias, state["eps"] if "eps" in state else state["variance_epsilon"])

    def _check(self, name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], aligned: bool = False) -> None:
        if (
            type(tensor) not in (nn.Parameter, torch.Tensor)
            or tensor.dtype is not dtype
            or tensor.shape != shape
            or tensor.device != self.device
            or not tensor.is_contiguous()
        ):
            raise Unfusable(f"{name} holds a tensor of another dtype, shape, device or layout than the kernels need")
        if aligned and tensor.data_ptr() % 16:
            raise Unfusable(f"{name} is not aligned in memory")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Unfusable("gradients are on (use torch.no_grad)")
