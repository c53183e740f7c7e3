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
    images: ImageTokens | None
    pieces: list[Gemm | nn.Module]
    lead: Gemm | None
    inputs: int
    widths: list[int]

    @property
    def is_merged(self) -> bool:
        return self.pieces[0] is self.lead is self.pieces[-1]

    def rounding(self, keep_floats: bool = False) -> tuple[bool, bool, torch.Tensor | None, torch.Tensor | None]:
        """The last arguments of the operations that compute this projection's rows and round them."""
        rotate, divisor, static_scale = self.lead.rounding if self.lead else Rounding()
        return rotate, keep_floats or self.images is not None or not self.is_merged, divisor, static_scale

    def quantize(self, floats: torch.Tensor, keep_floats: bool = False) -> Quantized:
        if self.lead is None:
            return Quantized(_NO_CODES, _NO_CODES, floats)
        keep_floats = keep_floats or self.images is not None or not self.is_merged
        return Quantized(*self.ops.quantize_rows(floats, *self.lead.rounding), dense(floats) if keep_floats else None)

    def norm_quantize(self, x: torch.Tensor, norm: Norm | nn.Module | None, keep_floats: bool = False) -> Quantized:
        if isinstance(norm, Norm):
            return self.ops.norm_quantize(x, norm, *self.rounding(keep_floats))
        return self.quantize(x if norm is None else like(norm(x), x), keep_floats)

    def __call__(
        self,
        rows: Quantized,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        factor: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """As `BlockOps.project`."""
        if self.lead and self.is_merged and (factor is None or not self.lead.low_ranks):
            return self._multiply(self.lead, rows, addend, gate, factor)
        outputs = [self._piece(piece, rows) for piece in self.pieces]
        out = dense(outputs[0]) if len(outputs) == 1 else torch.cat(outputs, -1)
        out = out if factor is None else out * factor
        return out if addend is None else addend + out

    def _piece(self, piece: Any, rows: Any) -> torch.Tensor:
        if isinstance(piece, Gemm):
            own = (
                rows
                if piece is self.lead
                else Quantized(*self.ops.quantize_rows(rows.floats, *piece.rounding), rows.floats)
            )
            return self._multiply(piece, own)
        images = [self.images] if isinstance(piece, PartialLora) else []
        return piece(rows.floats, *images).to(self.dtype)

    def _multiply(
        self,
        gemm: Gemm,
        rows: Quantized,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        factor: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        if not gemm.low_ranks:
            return self.ops.project(rows.codes, rows.scales, gemm.parts, self.dtype, addend, gate, factor)
        assert self.images is not None and rows.floats is not None
        base = self.ops.project(rows.codes, rows.scales, gemm.parts, self.dtype, addend)
        gaps = self.images.gaps_on(base.device)
        return self.ops.add_low_rank(base, rows.floats, gemm.low_ranks, self.images.span, gaps, gate)


def like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """What a module has made of `x`, as the kernels need it. They would misread another dtype or shape."""
    return dense(result.to(x.dtype)).view(x.shape)
