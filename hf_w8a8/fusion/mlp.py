"""The MLP of a fused decoder or encoder layer: its guard, and the step between its two GEMMs."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.family import Family
from hf_w8a8.fusion.parts import MISFIT, Parts, Projection
from hf_w8a8.ops.blocks import ACTIVATION_OF_CLASS, BlockOps, Rows


class Mlp(NamedTuple):
    up: Projection
    activation: str
    down: Projection

    @property
    def gate(self) -> str | None:
        """The activation that the first GEMM is offered."""
        return self.activation if sum(self.up.widths) > self.down.inputs else None

    def rows_for_down(self, ops: BlockOps, h: torch.Tensor, keep_floats: bool = False) -> Rows:
        """From the first GEMM's output, whether or not that has applied the gate."""
        if h.shape[-1] >= sum(self.up.widths):
            return ops.activate_quantize(h, self.activation, self.gate is not None, *self.down.rounding(keep_floats))
        floats = self.down.input_of(h)
        rows = self.down.quantize(ops, floats)
        return (*rows, floats) if keep_floats else rows


def gather_mlp(parts: Parts, family: Family, width: int, activations: Mapping[str, str] = ACTIVATION_OF_CLASS) -> Mlp:
    """`activations` are those that the layer can run, by the name of their class."""
    up, down = parts.projection(*family.up), parts.projection(family.down)
    expected = ([down.inputs] * 2, [down.inputs * 2]) if family.gated else ([down.inputs],)
    if up.widths not in expected or not up.inputs == down.widths[0] == width:
        raise Unfusable(MISFIT)
    kind = type(parts.child(family.activation)).__name__ if family.activation else "SiLU"
    if kind not in activations:
        raise Unfusable(f"there is no kernel for {kind}")
    return Mlp(up, activations[kind], down)
