"""The step between an MLP's two projections."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.arguments import PER_LAYER, OddCall
from hf_w8a8.fusion.description import Mlp
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import Projection, Rows
from hf_w8a8.layers.partial_lora import ImageTokens
from hf_w8a8.ops.blocks import ACTIVATIONS, activate, dense
from hf_w8a8_kernels.operands import Norm, Quantized, Unrounded


class FusedMlp(NamedTuple):
    """`activation` is the name of a kernel's function, or a module. With `writes_codes`, the first GEMM does it all."""

    first: Projection
    last: Projection
    activation: str | Callable[[torch.Tensor], torch.Tensor]
    gated: bool
    writes_codes: bool = False
    inner: Norm | nn.Module | None = None
    per_layer: bool = False

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> torch.Tensor | None:
        if not self.per_layer:
            return None
        given = arguments[PER_LAYER]
        if (type(given), given.dtype, given.device, given.stride(-1)) != (torch.Tensor, x.dtype, x.device, 1):
            raise OddCall(f"its {PER_LAYER} is not like its input")
        return given

    def start(self, rows: Rows, images: ImageTokens | None) -> torch.Tensor:
        first, gemm = self.first, self.first.lead
        if gemm and self.writes_codes:
            rows = cast(Quantized, rows)
            return first.ops.project_to_codes(
                rows.codes, rows.scales, gemm.parts, first.dtype, [code_scale(self.last)], True
            )
        gate = self.activation if self.gated and isinstance(self.activation, str) else None
        if gemm and gate and self._gemm_divides:
            return first.project(rows, gemm, None, gate, None, self.last.rounding.divisor)
        return first.multiply(rows, images, gate=gate)

    @property
    def _gemm_divides(self) -> bool:
        """Where it applies the gate. It scales each column anyway, so the division is free there."""
        return self.first.is_merged and not (self.first.keeps_floats or self.last.keeps_floats)

    def middle(self, h: torch.Tensor, per_layer: torch.Tensor | None = None) -> Rows:
        down = self.last
        if per_layer is not None and isinstance(self.activation, str):
            return down.gate_quantize(per_layer, h[..., None, :], self.activation)
        if per_layer is not None:
            return down.quantize(activate(h, cast(nn.Module, self.activation), False) * per_layer)
        if self.writes_codes:
            return Quantized(h, code_scale(down))
        if not isinstance(self.activation, str):
            return down.norm_quantize(dense(activate(h, self.activation, self.gated).to(h.dtype)), self.inner)
        (rotate, divisor, static_scale), keeps_floats = down.rounding, down.keeps_floats
        if h.shape[-1] == sum(self.first.widths):
            return down.ops.activate_quantize(
                h, self.activation, self.gated, rotate, keeps_floats, divisor, static_scale
            )
        # The GEMM has applied the gate, and has padded its result as the rotation would.
        if self._gemm_divides and down.leaves_unrounded(h):
            return Unrounded(h, None, None)
        if self._gemm_divides:
            return Quantized(
                *down.ops.quantize_rows(h if rotate else h[..., : down.inputs], rotate, None, static_scale)
            )
        return down.quantize(h[..., : down.inputs])


def code_scale(reader: Projection) -> torch.Tensor:
    """That of the codes which the step before it may write."""
    rotate, divisor, static_scale = reader.rounding
    if rotate or divisor is not None or static_scale is None:
        raise Unfusable("a layer that should read codes rotates, divides or scales its input itself")
    return static_scale


def bind_mlp(parts: Parts, mlp: Mlp, is_all_int8: bool = False) -> FusedMlp:
    up, down = parts.projection(*mlp.up), parts.projection(mlp.down)
    if up.widths not in (([down.inputs] * 2, [down.inputs * 2]) if mlp.gated else ([down.inputs],)):
        raise Unfusable(MISFIT)
    writes_codes = is_all_int8 and mlp.activation == "relu" and not mlp.gated and bool(up.lead and down.lead)
    if writes_codes:
        code_scale(down)
        up = up._replace(row_kernels=None)
    if mlp.activation is None or mlp.inner:
        inner = parts.norm(mlp.inner, down.inputs)
        return FusedMlp(
            up, down, parts.call_as_it_is(mlp.module or ""), mlp.gated, inner=inner, per_layer=mlp.per_layer
        )
    activation: Any = mlp.activation
    if not parts.uses_kernels:
        activation = ACTIVATIONS[activation] if mlp.module is None else parts.child(mlp.module)
    return FusedMlp(up, down, activation, mlp.gated, writes_codes, per_layer=mlp.per_layer)
