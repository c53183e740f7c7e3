"""What a backend offers. Tensors that reach it are contiguous, aligned to 16 bytes, and were checked.

`blocks` and `experts` define the operations in torch. The GPU's backend is a module with the same functions.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from hf_w8a8_kernels.operands import (
    CacheRef,
    ClampedGate,
    Column,
    DeltaInputs,
    DeltaRule,
    Expansion,
    Fresh,
    Growth,
    HeadLayout,
    LowRank,
    MaskRef,
    Norm,
    Packing,
    Quantized,
    Rope,
    Routing,
    Sampling,
    States,
    Unrounded,
    Weights,
)


class Linear(Protocol):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        rotate: bool,
        divisor: Tensor | None = None,
        static_scale: Tensor | None = None,
    ) -> Tensor: ...


class QuantizeRows(Protocol):
    def __call__(
        self, x: Tensor, rotate: bool, divisor: Tensor | None = None, static_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...


class Matmul(Protocol):
    def __call__(
        self,
        codes: Tensor,
        scales: Tensor,
        weight: Tensor,
        weight_scale: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor: ...


class BlockOps(Protocol):
    """The steps of a fused layer."""

    def quantize_rows(
        self, x: Tensor, rotate: bool, divisor: Tensor | None = None, static_scale: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def norm_quantize(
        self,
        x: Tensor,
        norm: Norm,
        rotate: bool,
        keep_floats: bool = False,
        divisor: Tensor | None = None,
        static_scale: Tensor | None = None,
    ) -> Quantized: ...

    def activate_quantize(
        self,
        x: Tensor,
        function: str | ClampedGate,
        gated: bool,
        rotate: bool,
        keep_floats: bool = False,
        divisor: Tensor | None = None,
        static_scale: Tensor | None = None,
    ) -> Quantized: ...

    def gate_quantize(
        self,
        x: Tensor,
        gates: Tensor,
        function: str,
        rotate: bool,
        keep_floats: bool = False,
        divisor: Tensor | None = None,
        static_scale: Tensor | None = None,
    ) -> Quantized: ...

    def project(
        self,
        codes: Tensor,
        scales: Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        addend: Tensor | None = None,
        gate: str | None = None,
        factor: Tensor | float | None = None,
        divisor: Tensor | None = None,
    ) -> Tensor: ...

    def project_to_codes(
        self,
        codes: Tensor,
        scales: Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        out_scales: Sequence[Tensor],
        relu: bool = False,
    ) -> Tensor: ...

    def add_low_rank(
        self,
        base: Tensor,
        x: Tensor,
        branches: Sequence[LowRank],
        span: slice,
        gaps: Tensor | None,
        gate: str | None = None,
    ) -> Tensor: ...

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def norm_add(self, x: Tensor, norm: Norm, residual: Tensor, scalar: Tensor | None = None) -> Tensor: ...

    def queries_and_keys(
        self, qkv: Tensor, layout: HeadLayout, rope: Rope | None, norms: tuple[Norm, Norm] | None
    ) -> Tensor: ...

    def latent_heads(
        self, queries: Tensor, compressed: Tensor, heads: int, norm: Norm, rope: Rope, growth: Growth | None
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def delta_rule(self, inputs: DeltaInputs, rule: DeltaRule, states: States) -> tuple[Tensor, Tensor]: ...

    def norm_in_place(self, qkv: Tensor, norms: tuple[Norm, Norm]) -> None: ...

    def apply_rope_(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None: ...


class ExpertOps(Protocol):
    """The steps of a mixture of experts. Only the backend that made the `groups` can read them."""

    def router_logits(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, gate_weight: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]: ...

    def choose_experts(
        self, logits: Tensor, routing: Routing, correction: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...

    def group_pairs(self, index: Tensor, experts: int) -> Any: ...

    def project_pairs(
        self, codes: Tensor, scales: Tensor, groups: Any, stack: Weights, dtype: torch.dtype
    ) -> Tensor: ...

    def weighted_sum(
        self,
        outputs: Tensor,
        index: Tensor,
        weights: Tensor,
        experts: int,
        addend: Tensor | None = None,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor: ...


class Kernels(Protocol):
    """What only a GPU has: attention, a KV cache that is found by its addresses, sampling, and steps in one launch."""

    def project_row(
        self,
        row: Unrounded,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        addend: Tensor | None = None,
        gate: str | None = None,
        factor: Tensor | float | None = None,
        divisor: Tensor | None = None,
    ) -> Tensor: ...

    def through_experts(
        self, rows: Quantized, index: Tensor, up: Weights, gate: str, down: Weights, dtype: torch.dtype
    ) -> Tensor | None: ...

    def dequantize_weight(
        self, codes: Tensor, scales: Tensor, width: int, rotate: bool, dtype: torch.dtype, divisor: Tensor | None = None
    ) -> Tensor: ...

    def write_key_affine(self, keys: Tensor, cache_ref: CacheRef) -> None: ...

    def write(
        self, keys: Tensor, values: Tensor, cache_ref: CacheRef, int8: bool, packing: Packing | None = None
    ) -> None: ...

    def read(self, cache_ref: CacheRef, keys: Tensor, values: Tensor) -> None: ...

    def reorder(
        self, table: Tensor, sources: Tensor, shared: Tensor, kv_heads: int, size: int, dtype: torch.dtype, int8: bool
    ) -> None: ...

    def most_likely(self, logits: Tensor) -> Tensor: ...

    def sample(self, logits: Tensor, noise: Tensor, sampling: Sampling) -> Tensor: ...

    def queries_and_keys(
        self,
        qkv: Tensor,
        layout: HeadLayout,
        rope: Rope | None,
        norms: tuple[Norm, Norm] | None,
        cache_ref: CacheRef | None = None,
        int8: bool = False,
    ) -> Tensor: ...

    def attend(
        self,
        queries: Tensor,
        kv_heads: int,
        cache_ref: CacheRef,
        int8: bool,
        mask: MaskRef,
        scaling: float,
        softcap: float | None,
        window: int | None,
        sinks: Tensor | None = None,
        rope_dim: int = 0,
        fresh: Fresh | None = None,
    ) -> Tensor: ...

    def short_cache(self, device: torch.device, all_heads: int, size: int, dtype: torch.dtype) -> int: ...

    def latent_heads(
        self,
        queries: Tensor,
        compressed: Tensor,
        heads: int,
        norm: Norm,
        rope: Rope,
        growth: Growth | None,
        cache_ref: CacheRef | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def absorb(self, queries: Tensor, layer: Expansion) -> Tensor:
        """[batch, tokens, heads, size], with the part that does not rotate times the head's weights for keys."""

    def expand(self, means: Tensor, layer: Expansion) -> Tensor:
        """Latents [batch, tokens, heads, rank] to each head's own values, [batch, tokens, heads * size]."""

    def delta_rule(
        self, inputs: DeltaInputs, rule: DeltaRule, states: States, table: int = 0
    ) -> tuple[Tensor, Tensor]: ...

    def copy(self, tensor: Tensor, table: int, column: Column, way: str) -> None: ...

    def append(self, new: Tensor, table: int, column: Column, span: int) -> Tensor: ...

    def attend_codes(
        self,
        queries: Tensor,
        context: tuple[Tensor, Tensor] | int,
        mask: Tensor | None,
        scales: Sequence[Tensor],
        scaling: float,
        out: torch.dtype | Tensor,
    ) -> Tensor: ...

    def attend_packed(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        bounds: tuple[Tensor, Tensor],
        scaling: float,
        softcap: float | None,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def attend_paged(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        pages: tuple[Tensor, Tensor],
        table: Tensor,
        bounds: Tensor,
        scaling: float,
        softcap: float | None,
    ) -> Tensor: ...

    def attend_in_segments(self, qkv: Tensor, heads: int, scale: float, bounds: Tensor | None) -> Tensor: ...

    def attend_densely(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor | None,
        scaling: float,
        is_causal: bool = False,
        softcap: float | None = None,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...

    def steady_weights(self, are_steady: bool = True) -> AbstractContextManager[None]: ...


class CpuAttention(Protocol):
    def __call__(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        bias: torch.Tensor | None,
        scaling: float,
        is_causal: bool,
    ) -> torch.Tensor:
        """float32 [batch, heads, tokens, size] to [batch, tokens, heads * size]. Keys and values may have fewer heads.

        The bool `mask` and the `bias` broadcast to the scores. If it `is_causal`, there is a key for each query.
        """


class CausalAttention(Protocol):
    def __call__(
        self, queries: Tensor, keys: Tensor, values: Tensor, scaling: float, last_only: bool = False
    ) -> Tensor: ...
