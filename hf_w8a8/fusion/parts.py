"""A layer's children, turned into what the fused operations take.

The kernels take bare addresses, so nothing after these checks would catch a wrong tensor.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import NormStep
from hf_w8a8.fusion.projection import Gemm, Projection
from hf_w8a8.layers.adapters import LowRankWrapper
from hf_w8a8.layers.linear import Operands, Rounding, is_linear
from hf_w8a8.layers.shard import features_in_a_call
from hf_w8a8.ops.dispatch import Backend
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8.ops.reference import stored_width
from hf_w8a8_kernels.operands import LowRank, Norm

MISFIT = "the widths of its layers do not fit together"
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_MAX_PARTS = 3  # of one GEMM


def linear_in(module: Any) -> Any:
    """A linear layer itself, or the one whose inputs and outputs this module clips."""
    if vars(module).get("use_clipped_linears") and list(module._modules) == ["linear"]:
        module = module.linear.base_layer if isinstance(module.linear, LowRankWrapper) else module.linear
    return module if is_linear(module) else None


def eps_of(module: nn.Module, path: str) -> float:
    for name in _EPS_NAMES:
        if isinstance(eps := vars(module).get(name), float):
            return eps
    raise Unfusable(f"{path} is no norm that we know")


@dataclass
class Parts:
    """Without kernels, norms and activations are left to their modules, and so round as those do.

    `rounded_apart` are the layers whose calibration differs from that of the one before them in their projection.
    `wrappers` are the adapters' layers around some children.
    `notes` gets what is called as it is, although the backend has kernels for its like.
    """

    children: dict[str, Any]
    backend: Backend
    dtype: torch.dtype
    device: torch.device
    uses_kernels: bool
    rounded_apart: frozenset[str] = frozenset()
    with_images: bool = False
    wrappers: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def child(self, path: str) -> Any:
        if path not in self.children:
            raise Unfusable(f"it has no {path}")
        return self.children[path]

    def call_as_it_is(self, path: str) -> Any:
        self.notes.append(path)
        return self.wrappers[path] if path in self.wrappers else self.child(path)

    def call_in_its_dtype(self, path: str, width: int) -> Any:
        """A part whose result is `width` wide. T5 keeps one in float32, because that would overflow in float16."""
        for name, each in self.child(path).named_modules(prefix=path):
            is_float = isinstance(each, nn.Linear) and each.weight.is_floating_point()
            if is_float and each.out_features == width and each.weight.dtype is not self.dtype:
                raise Unfusable(f"{name} has another dtype than the layer's input")
        return self.call_as_it_is(path)

    def projection(self, *paths: str) -> Projection:
        pieces: list[Any] = []
        widths, inputs, previous, lead = [], set(), None, None
        for path in paths:
            if (linear := linear_in(layer := self.child(path))) is None:
                raise Unfusable(f"{path} is no linear layer")
            N, K = features_in_a_call(linear)
            widths.append(N)
            inputs.add(K)
            operands = self._operands(path, layer, N, K)
            operands = None if operands and operands.collective and len(paths) > 1 else operands
            if operands is None or (low_ranks := self._low_ranks(path, operands, N, K)) is None:
                pieces.append(self.call_in_its_dtype(path, N))
                previous = None
                continue
            weights, rounding, _, collective = operands
            kind = weights.bias is None, rounding.rotate, rounding.divisor is None, rounding.static_scale is None
            if kind != previous or path in self.rounded_apart:
                pieces.append(Gemm([], rounding, {}, [], collective))
                lead = lead or pieces[-1]
            elif len(pieces[-1].parts) == _MAX_PARTS:
                pieces.append(Gemm([], pieces[-1].rounding, {}, []))
            pieces[-1].add(weights, N, low_ranks)
            previous = kind
        if len(inputs) > 1:
            raise Unfusable(MISFIT)
        is_merged, rounding = pieces[0] is lead is pieces[-1], lead.rounding if lead else Rounding()
        keeps_floats = not all(
            isinstance(each, Gemm) and each.rounding is rounding and not each.low_ranks for each in pieces
        )
        is_usual = is_merged and not keeps_floats and rounding.rotate and rounding.static_scale is None
        ops, kernels = self.backend.blocks, self.backend.kernels if is_usual else None
        return Projection(ops, self.dtype, pieces, lead, is_merged, rounding, keeps_floats, K, widths, kernels)

    def _operands(self, path: str, layer: Any, N: int, K: int) -> Operands | None:
        operands = layer.operands(self.with_images) if hasattr(type(layer), "operands") else None
        if operands is not None:
            (codes, scales, bias), (rotate, divisor, static_scale), *_ = operands
            self.check(path, codes, torch.int8, (N, stored_width(K, rotate)))
            self.check(path, scales, torch.float32, (N, 1))
            if bias is not None:
                self.check(path, bias, self.dtype, (N,))
            if divisor is not None:
                self.check(path, divisor, torch.float32, (K,), aligned=True)
            if static_scale is not None:
                self.check(path, static_scale, torch.float32, (1,))
        return operands

    def _low_ranks(self, path: str, operands: Operands, N: int, K: int) -> dict[str | None, LowRank] | None:
        """By the adapter, and under None that of image tokens. None for a layer that must be called."""
        found = self.wrappers[path].low_ranks() if path in self.wrappers else {}
        if operands.low_rank and path in self.wrappers:
            raise Unfusable(f"{path} has an adapter (merge it to generate faster)")
        found = {None: operands.low_rank} if operands.low_rank else found
        for down, up, *_ in (found or {}).values():
            dtype = down.dtype if down.dtype in FLOAT_TYPES else self.dtype  # PEFT keeps its adapters in float32
            self.check(path, down, dtype, (len(down), K), aligned=True)
            self.check(path, up, dtype, (N, len(down)), aligned=True)
        return found

    def norm(self, step: NormStep | None, width: int) -> Norm | nn.Module | None:
        if step is None:
            return None
        if any(
            each.element_size() == 2 and each.dtype is not self.dtype for each in self.child(step.path).parameters()
        ):
            raise Unfusable(f"{step.path} has another dtype than the layer's input")  # so its result may have too
        if step.kind is None:
            return self.call_as_it_is(step.path)
        norm = self.defined_norm(step, width)
        return norm if self.uses_kernels else self.children[step.path]

    def defined_norm(self, step: NormStep, width: int) -> Norm:
        module = self.child(step.path)
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        for tensor in (weight,) if bias is None else (weight, bias):
            self.check(step.path, tensor, self.dtype, (width,), aligned=True)
        if not step.kind:
            raise Unfusable(f"{step.path} is no norm that we know")
        return Norm(step.kind, weight, bias, eps_of(module, step.path))

    def tensor(
        self, path: str, shape: tuple[int, ...], dtype: torch.dtype | None = None, aligned: bool = False
    ) -> torch.Tensor:
        """A parameter or a buffer. Without a `dtype`, any float will do."""
        tensor = self._held(path)
        self.check(
            path,
            tensor,
            dtype or (tensor.dtype if getattr(tensor, "dtype", None) in FLOAT_TYPES else self.dtype),
            shape,
            aligned,
        )
        return tensor

    def _held(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        return self.child(owner)._parameters.get(name, self.child(owner)._buffers.get(name))

    def factor(self, factor: float | str | None, width: int) -> torch.Tensor | float | None:
        if not isinstance(factor, str):
            return factor
        return self.tensor(factor, (1,) if getattr(self._held(factor), "shape", None) == (1,) else (width,), self.dtype)

    def check(self, path: str, tensor: Any, dtype: torch.dtype, shape: tuple[int, ...], aligned: bool = False) -> None:
        if (
            type(tensor) not in (nn.Parameter, torch.Tensor)
            or tensor.dtype is not dtype
            or tensor.shape != shape
            or tensor.device != self.device
            or not tensor.is_contiguous()
        ):
            raise Unfusable(f"{path} holds a tensor of another dtype, shape, device or layout than the kernels need")
        if aligned and tensor.data_ptr() % 16:
            raise Unfusable(f"{path} is not aligned in memory")
