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
from hf_w8a8.layers.linear import Operands, Rounding, features, is_linear
from hf_w8a8.ops.dispatch import Backend
from hf_w8a8.ops.reference import stored_width
from hf_w8a8_kernels.operands import LowRank, Norm

MISFIT = "the widths of its layers do not fit together"
_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")


@dataclass
class Parts:
    """Without kernels, norms and activations are left to their modules, and so round as those do.

    `rounded_apart` are the layers whose calibration differs from that of the one before them in their projection.
    `notes` gets what is called as it is, although the backend has kernels for its like.
    """

    children: dict[str, Any]
    backend: Backend
    dtype: torch.dtype
    device: torch.device
    uses_kernels: bool
    rounded_apart: frozenset[str] = frozenset()
    with_images: bool = False
    notes: list[str] = field(default_factory=list)

    def child(self, path: str) -> Any:
        if path not in self.children:
            raise Unfusable(f"it has no {path}")
        return self.children[path]

    def call_as_it_is(self, path: str) -> Any:
        self.notes.append(path)
        return self.child(path)

    def projection(self, *paths: str) -> Projection:
        pieces: list[Any] = []
        widths, inputs, previous, lead = [], set(), None, None
        for path in paths:
            if not is_linear(layer := self.child(path)):
                raise Unfusable(f"{path} is no linear layer")
            N, K = features(layer)
            widths.append(N)
            inputs.add(K)
            if (operands := self._operands(path, layer, N, K)) is None:
                pieces.append(self.call_as_it_is(path))
                previous = None
                continue
            weights, rounding, low_rank = operands
            kind = weights.bias is None, rounding.rotate, rounding.divisor is None, rounding.static_scale is None
            # Two branches share a launch only under a gate.
            if (
                kind != previous
                or path in self.rounded_apart
                or (low_rank and not _are_halves(pieces[-1], low_rank, paths))
            ):
                pieces.append(Gemm([], rounding, []))
                lead = lead or pieces[-1]
            pieces[-1].parts.append(weights)
            pieces[-1].low_ranks.extend([low_rank] if low_rank else ())
            previous = kind
        if len(inputs) > 1:
            raise Unfusable(MISFIT)
        is_merged, rounding = pieces[0] is lead is pieces[-1], lead.rounding if lead else Rounding()
        keeps_floats = self.with_images or not is_merged
        return Projection(self.backend.blocks, self.dtype, pieces, lead, is_merged, rounding, keeps_floats, K, widths)

    def _operands(self, path: str, layer: Any, N: int, K: int) -> Operands | None:
        operands = layer.operands(self.with_images) if hasattr(type(layer), "operands") else None
        if operands is not None:
            (codes, scales, bias), (rotate, divisor, static_scale), low_rank = operands
            self.check(path, codes, torch.int8, (N, stored_width(K, rotate)))
            self.check(path, scales, torch.float32, (N, 1))
            if bias is not None:
                self.check(path, bias, self.dtype, (N,))
            if divisor is not None:
                self.check(path, divisor, torch.float32, (K,), aligned=True)
            if static_scale is not None:
                self.check(path, static_scale, torch.float32, (1,))
            if low_rank:
                self.check(path, low_rank.down, self.dtype, (len(low_rank.down), K), aligned=True)
                self.check(path, low_rank.up, self.dtype, (N, len(low_rank.down)), aligned=True)
        return operands

    def norm(self, step: NormStep | None, width: int) -> Norm | nn.Module | None:
        if step is None:
            return None
        if step.kind is None:
            return self.call_as_it_is(step.path)
        norm = self.defined_norm(step, width)
        return norm if self.uses_kernels else self.children[step.path]

    def defined_norm(self, step: NormStep, width: int) -> Norm:
        module = self.child(step.path)
        weight, bias, state = module._parameters.get("weight"), module._parameters.get("bias"), vars(module)
        for tensor in (weight,) if bias is None else (weight, bias):
            self.check(step.path, tensor, self.dtype, (width,), aligned=True)
        for name in _EPS_NAMES:
            if step.kind and isinstance(state.get(name), float):
                return Norm(step.kind, weight, bias, state[name])
        raise Unfusable(f"{step.path} is no norm that we know")

    def factor(self, factor: float | str | None, width: int) -> torch.Tensor | float | None:
        if not isinstance(factor, str):
            return factor
        owner, _, name = factor.rpartition(".")
        tensor: torch.Tensor = self.child(owner)._parameters.get(name, self.child(owner)._buffers.get(name))
        self.check(factor, tensor, self.dtype, (1,) if getattr(tensor, "shape", None) == (1,) else (width,))
        return tensor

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


def _are_halves(gemm: Gemm, low_rank: LowRank, paths: tuple[str, ...]) -> bool:
    return len(paths) == 2 and [other.up.shape for other in gemm.low_ranks] == [low_rank.up.shape]
