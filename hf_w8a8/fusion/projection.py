"""Linear layers that read the same rows, as a step of a fused layer."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.layers.linear import Rounding
from hf_w8a8.layers.partial_lora import ImageTokens, PartialLora
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.protocols import BlockOps
from hf_w8a8_kernels.operands import LowRank, Norm, Quantized, Weights

_NO_CODES = torch.empty(0, device="cpu")


class Gemm(NamedTuple):
    """INT8 layers that one launch serves. `low_ranks` has an entry for each, or none."""

    parts: list[Weights]
    rounding: Rounding
    low_ranks: list[LowRank]


class Projection(NamedTuple):
    """Mostly it is one `Gemm`. A float layer, or one that rounds its input in another way, is a piece of its own.

    Rows are rounded for the `lead`, and the other pieces start from their floats.
    """

    ops: BlockOps
    dtype: torch.dtype
    pieces: list[Gemm | nn.Module]
    lead: Gemm | None
    is_merged: bool
    rounding: Rounding
    keeps_floats: bool
    inputs: int
    widths: list[int]

    def quantize(self, floats: torch.Tensor, keep_floats: bool = False) -> Quantized:
        if self.lead is None:
            return Quantized(_NO_CODES, _NO_CODES, floats)
        codes, scales = self.ops.quantize_rows(floats, *self.rounding)
        return Quantized(codes, scales, dense(floats) if keep_floats or self.keeps_floats else None)

    def norm_quantize(self, x: torch.Tensor, norm: Norm | nn.Module | None, keep_floats: bool = False) -> Quantized:
        if isinstance(norm, Norm):
            rotate, divisor, static_scale = self.rounding
            return self.ops.norm_quantize(x, norm, rotate, keep_floats or self.keeps_floats, divisor, static_scale)
        return self.quantize(x if norm is None else like(norm(x), x), keep_floats)

    def multiply(
        self,
        rows: Quantized,
        images: ImageTokens | None,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        factor: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """As `BlockOps.project`."""
        if self.lead and self.is_merged:
            if isinstance(factor, torch.Tensor) and len(factor) == 1:
                factor = factor.expand(self.widths[0]).contiguous()
            if not self.lead.low_ranks:
                return self.ops.project(rows.codes, rows.scales, self.lead.parts, self.dtype, addend, gate, factor)
            if factor is None:
                return self._piece(self.lead, rows, images, addend, gate)
        outputs = [self._piece(piece, rows, images) for piece in self.pieces]
        out = dense(outputs[0]) if len(outputs) == 1 else torch.cat(outputs, -1)
        out = out if factor is None else out * factor
        return out if addend is None else addend + out

    def _piece(
        self, piece: Any, rows: Any, images: Any, addend: torch.Tensor | None = None, gate: str | None = None
    ) -> torch.Tensor:
        if not isinstance(piece, Gemm):
            given = [images] if isinstance(piece, PartialLora) else []
            return piece(rows.floats, *given).to(self.dtype)
        codes, scales = rows[:2] if piece is self.lead else self.ops.quantize_rows(rows.floats, *piece.rounding)
        base = self.ops.project(codes, scales, piece.parts, self.dtype, addend)
        if not piece.low_ranks:
            return base
        return self.ops.add_low_rank(base, rows.floats, piece.low_ranks, images.span, images.gaps_on(base.device), gate)


def like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """What a module has made of `x`, as the kernels need it. They would misread another dtype or shape."""
    return dense(result.to(x.dtype)).view(x.shape)
