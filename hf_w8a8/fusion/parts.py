"""A layer's children, checked and turned into what the fused operations take.

This runs on every call, because users add hooks and adapters and move tensors at any time. The kernels take bare
addresses, so nothing after it would catch a wrong tensor.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.hooks import has_global_hooks, intercepted, is_replica
from hf_w8a8.compat.known_code import why_overridden, why_patched
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.family import Family
from hf_w8a8.layers.linear import W8A8Linear, calibrated_buffers
from hf_w8a8.layers.partial_lora import W8A8PartialLoraLinear
from hf_w8a8.ops.blocks import BlockOps, Branch, Norm, Part, Rows
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8.ops.reference import stored_width

_PLAIN_HOMES = ("torch.nn.", "transformers.activations", "transformers.integrations.", "kernels.", "hf_w8a8.")
_INT8_CLASSES = (W8A8Linear, W8A8PartialLoraLinear)
MISFIT = "the widths of its layers do not fit together"
TRAINING = "the model is in training mode"


class Projection(NamedTuple):
    """Linear layers that read the same rows. `branches` has one entry for each, or none in a call without images."""

    parts: list[Part]
    inputs: int
    widths: list[int]
    rotate: bool
    branches: list[Branch]
    divisor: torch.Tensor | None
    static_scale: torch.Tensor | None

    def rounding(self, keep_floats: bool = False) -> tuple[Any, ...]:
        """The last arguments of the operations that compute this projection's rows and round them."""
        return self.rotate, keep_floats, self.divisor, self.static_scale

    def quantize(self, ops: BlockOps, floats: torch.Tensor) -> Rows:
        return ops.quantize_rows(floats, self.rotate, self.divisor, self.static_scale)

    def input_of(self, gated: torch.Tensor) -> torch.Tensor:
        """A GEMM pads what it has gated as the rotation would."""
        return gated if self.rotate and self.divisor is None else gated[..., : self.inputs]


def check_input(x: Any, axes: int) -> None:
    if type(x) is not torch.Tensor or x.dtype not in FLOAT_TYPES or x.ndim != axes or not x.numel() or x.is_meta:
        raise Unfusable("its input is no plain batch of tokens")
    if torch.is_grad_enabled() and x.requires_grad:
        raise Unfusable("gradients are on (use torch.no_grad)")
    if torch.is_autocast_enabled(x.device.type):
        raise Unfusable("autocast is on")


def _children_of(layer: nn.Module, borrows_from: tuple[str, ...]) -> dict[str, Any]:
    """By their paths. Raises `Unfusable` if calling the layer would do more than their classes' own code."""
    homes = original_class(layer).__module__, *borrows_from
    if reason := why_patched(type(layer), homes):
        raise Unfusable(reason)
    if has_global_hooks():
        raise Unfusable("there is a hook on all modules")
    if is_replica(layer):
        raise Unfusable("it is a replica of nn.DataParallel")
    children: dict[str, Any] = {}
    _collect(layer, "", homes, children, set())
    return children


def _collect(module: nn.Module, prefix: str, homes: tuple[str, ...], found: dict[str, Any], known: set[type]) -> None:
    for name, child in module._modules.items():
        if child is None:
            continue
        found[path := prefix + name] = child
        if reason := intercepted(child):
            raise Unfusable(f"{path} {reason}")
        if (kind := type(child)) not in known:
            _check_class(kind, path, homes)
            known.add(kind)
        if kind not in _INT8_CLASSES:
            if reason := why_overridden(child, homes):
                raise Unfusable(f"{path} was patched: {reason}")
            if child.training and (child._modules or kind is nn.Dropout):
                raise Unfusable(TRAINING)
            _collect(child, f"{path}.", homes, found, known)


def _check_class(kind: type, path: str, homes: tuple[str, ...]) -> None:
    if not kind.__module__.startswith(homes) and not kind.__module__.startswith(_PLAIN_HOMES):
        if kind.__module__.startswith("peft."):
            raise Unfusable(f"{path} has an adapter (merge it to generate faster)")
        raise Unfusable(f"{path} was replaced ({kind.__module__}.{kind.__name__})")
    if reason := why_patched(kind, homes):
        raise Unfusable(reason)


class Parts(NamedTuple):
    children: dict[str, Any]
    norm_kinds: Mapping[str, str]  # by the name of the class
    dtype: torch.dtype
    device: torch.device
    has_images: bool = False

    @classmethod
    def of(
        cls, layer: nn.Module, family: Family, dtype: torch.dtype, device: torch.device, has_images: bool = False
    ) -> "Parts":
        return cls(_children_of(layer, family.borrows_from), family.norm_kinds, dtype, device, has_images)

    def child(self, name: str) -> Any:
        if name not in self.children:
            raise Unfusable(f"it has no {name}")
        return self.children[name]

    def attention(self, family: Family) -> tuple[Any, Projection, Projection]:
        """The module, and the projections before and after it."""
        qkv, out = self.projection(*family.qkv), self.projection(family.out)
        if out.widths[0] != qkv.inputs:
            raise Unfusable(MISFIT)
        return self.child(family.attention), qkv, out

    def projection(self, *names: str) -> Projection:
        parts: list[Any] = []
        widths, kinds = [], set()
        for name in names:
            layer = self.child(name)
            if layer.__class__ not in _INT8_CLASSES:
                is_int8 = isinstance(layer, W8A8Linear)
                raise Unfusable(f"{name} is a {type(layer).__name__}" if is_int8 else f"{name} is not INT8")
            weight, bias, scale = layer._parameters["weight"], layer._parameters["bias"], layer._buffers["weight_scale"]
            N, K = layer.out_features, layer.in_features
            self.check(name, weight, torch.int8, (N, stored_width(K, layer.rotate)))
            self.check(name, scale, torch.float32, (N, 1))
            if bias is not None:
                self.check(name, bias, self.dtype, (N,))
            parts.append((weight, scale, bias))
            widths.append(N)
            divisor, static_scale = calibrated_buffers(layer)
            kinds.add((K, layer.rotate, bias is None, divisor is None, static_scale is None))
        if len(kinds) > 1:
            raise Unfusable(f"{' and '.join(names)} differ in width, rotation, bias or calibration")
        # The last layer's serve all: `switch.fuse` has compared them.
        if divisor is not None:
            self.check(name, divisor, torch.float32, (K,), aligned=True)
        if static_scale is not None:
            self.check(name, static_scale, torch.float32, (1,))
        branches = [self._branch(name) for name in names] if self.has_images else []
        if len(branches) > 1 and branches[0][0].shape != branches[1][0].shape:
            raise Unfusable(f"the low-rank branches of {' and '.join(names)} differ in rank")
        return Projection(parts, K, widths, layer.rotate, branches, divisor, static_scale)

    def _branch(self, name: str) -> Branch:
        layer = self.children[name]
        matrices: list[Any] = []
        for half in map(layer._modules.get, ("Plora_A", "Plora_B")):
            if type(half) is not nn.Linear or half._parameters["bias"] is not None or intercepted(half):
                raise Unfusable(f"the low-rank branch of {name} was replaced, or has a hook")
            matrices.append(half._parameters["weight"])
        down, up = matrices
        rank = down.shape[0]
        self.check(name, down, self.dtype, (rank, layer.in_features), aligned=True)
        self.check(name, up, self.dtype, (layer.out_features, rank), aligned=True)
        return down, up, layer.lora_scaling

    def norm(self, name: str, width: int) -> Norm:
        if (kind := self.norm_kinds.get(type(module := self.child(name)).__name__)) is None:
            raise Unfusable(f"{name} is no {' or '.join(self.norm_kinds)}")
        weight, bias, state = module._parameters.get("weight"), module._parameters.get("bias"), vars(module)
        for tensor in (weight,) if bias is None else (weight, bias):
            self.check(name, tensor, self.dtype, (width,), aligned=True)
        return Norm(kind, weight, bias, state["eps"] if "eps" in state else state["variance_epsilon"])

    def twin_norms(self, names: tuple[str, ...], width: int) -> tuple[Norm, ...]:
        """Those of queries and of keys."""
        norms = tuple(self.norm(name, width) for name in names)
        if len({norm.eps for norm in norms}) > 1 or any(norm.kind == "layer" for norm in norms):
            raise Unfusable("the norms of queries and keys differ, or are no RMS norms")
        return norms

    def vector(self, layer: nn.Module, path: str, width: int) -> torch.Tensor:
        owner, _, name = path.rpartition(".")
        tensor: Any = (self.child(owner) if owner else layer)._parameters.get(name)
        self.check(path, tensor, self.dtype, (width,))
        return tensor

    def scale(self, owner: str, name: str) -> torch.Tensor:
        tensor: torch.Tensor = self.child(owner)._buffers.get(name)
        self.check(f"{owner}.{name}", tensor, torch.float32, (1,))
        return tensor

    def check(self, name: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], aligned: bool = False) -> None:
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
