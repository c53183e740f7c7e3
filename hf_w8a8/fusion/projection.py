"""Linear layers that read the same rows, as a step of a fused layer."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hf_w8a8.layers.adapters import mixed_batch
from hf_w8a8.layers.linear import Rounding
from hf_w8a8.layers.partial_lora import ImageTokens, PartialLora
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.protocols import BlockOps, Kernels
from hf_w8a8_kernels.operands import LowRank, Norm, Quantized, Unrounded, Weights

_NO_CODES = torch.empty(0, device="cpu")
Rows = Quantized | Unrounded


class Gemm(NamedTuple):
    """INT8 layers that one launch serves. Their `low_ranks` share launches by their adapter, rank and dtype.

    Those that have no adapter's name act on image tokens.
    """

    parts: list[Weights]
    rounding: Rounding
    low_ranks: dict[tuple[str | None, int, torch.dtype], list[LowRank]]
    widths: list[int]
    collective: Callable[[torch.Tensor], torch.Tensor] | None = None

    def add(self, weights: Weights, width: int, low_ranks: Mapping[str | None, LowRank]) -> None:
        for adapter, each in low_ranks.items():
            placed = each._replace(first=sum(self.widths))
            self.low_ranks.setdefault((adapter, len(each.down), each.down.dtype), []).append(placed)
        self.parts.append(weights)
        self.widths.append(width)


class Projection(NamedTuple):
    """Mostly it is one `Gemm`. A float layer, or one that rounds its input in another way, is a piece of its own.

    Rows are rounded for the `lead`, and the other pieces start from their floats. With `row_kernels`, a lone row
    is left for the GEMM to round.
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
    row_kernels: Kernels | None = None

    def leaves_unrounded(self, x: torch.Tensor) -> bool:
        return self.row_kernels is not None and x.numel() == x.shape[-1]

    def quantize(self, floats: torch.Tensor, keep_floats: bool = False) -> Rows:
        if self.leaves_unrounded(floats):
            return Unrounded(dense(floats), None, self.rounding.divisor)
        if self.lead is None:
            return Quantized(_NO_CODES, _NO_CODES, floats)
        codes, scales = self.ops.quantize_rows(floats, *self.rounding)
        return Quantized(codes, scales, dense(floats) if keep_floats or self.keeps_floats else None)

    def norm_quantize(self, x: torch.Tensor, norm: Norm | nn.Module | None, keep_floats: bool = False) -> Rows:
        if isinstance(norm, Norm):
            rotate, divisor, static_scale = self.rounding
            if self.leaves_unrounded(x) and not keep_floats:
                return Unrounded(x, norm, divisor)
            return self.ops.norm_quantize(x, norm, rotate, keep_floats or self.keeps_floats, divisor, static_scale)
        return self.quantize(x if norm is None else like(norm(x), x), keep_floats)

    def gate_quantize(self, x: torch.Tensor, gates: torch.Tensor, function: str) -> Quantized:
        rotate, divisor, static_scale = self.rounding
        return self.ops.gate_quantize(x, gates, function, rotate, self.keeps_floats, divisor, static_scale)

    def project(self, rows: Rows, gemm: Gemm, *epilogue: Any) -> torch.Tensor:
        if isinstance(rows, Unrounded):
            return cast(Kernels, self.row_kernels).project_row(rows, gemm.parts, self.dtype, *epilogue)
        return self.ops.project(rows.codes, rows.scales, gemm.parts, self.dtype, *epilogue)

    def multiply_apart(self, rows: Rows) -> list[torch.Tensor]:
        """Each layer's outputs, as views."""
        outputs: list[torch.Tensor] = []
        for piece in self.pieces:
            out = self._piece(piece, rows, None)
            outputs += out.split(piece.widths, -1) if isinstance(piece, Gemm) else [dense(out)]
        return outputs

    def multiply(
        self,
        rows: Rows,
        images: ImageTokens | None,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        factor: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        """As `BlockOps.project`."""
        if self.lead and self.is_merged and not self.lead.collective:
            if isinstance(factor, torch.Tensor) and len(factor) == 1:
                factor = factor.expand(self.widths[0]).contiguous()
            if not self.lead.low_ranks:
                return self.project(rows, self.lead, addend, gate, factor)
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
        rounded = (
            rows
            if piece.rounding is self.rounding
            else Quantized(*self.ops.quantize_rows(rows.floats, *piece.rounding))
        )
        # Before the GEMM, since the first branch starts beside it.
        placings = [_rows_of(adapter, rows.floats, images) for adapter, _, _ in piece.low_ranks]
        out = self.project(rounded, piece, addend)
        for branches, placing in zip(piece.low_ranks.values(), placings, strict=True):
            has_both_halves = len(branches) == len(piece.parts) == 2 and placing is placings[-1]
            out = self.ops.add_low_rank(out, rows.floats, branches, *placing, gate if has_both_halves else None)
        return piece.collective(out) if piece.collective else out


def _rows_of(adapter: str | None, x: torch.Tensor, images: Any) -> tuple[slice, torch.Tensor | None]:
    """The span of rows that a branch acts on, and the gaps in it."""
    if adapter is None:
        return images.span, images.gaps_on(x.device)
    mixed = mixed_batch.get()
    return slice(0, x.numel() // x.shape[-1]), mixed.gaps(adapter, x) if mixed else None


def like(result: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """What a module has made of `x`, as the kernels need it. They would misread another dtype or shape."""
    return dense(result.to(x.dtype)).view(x.shape)


def normed(ops: BlockOps, x: torch.Tensor, norm: Norm | nn.Module | None) -> torch.Tensor:
    """Where no GEMM follows."""
    if isinstance(norm, Norm):
        return ops.normalize(x, norm)
    return x if norm is None else like(norm(x), x)
