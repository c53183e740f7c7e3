"""The operations of a fused layer, defined in plain torch. Each rounds where the modules of Llama's layer do."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from hf_w8a8.ops import delta
from hf_w8a8.ops.protocols import Matmul, QuantizeRows
from hf_w8a8.ops.reference import to_codes
from hf_w8a8_kernels.operands import ClampedGate, Growth, HeadLayout, LowRank, Norm, Quantized, Rope, Weights

NORM_KINDS = ("rms", "layer", "rms_plus_one")
ROPE_PAIRS = ("halves", "neighbours", "neighbours_compact", "halves_compact", "quarters")
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * (x * 1.702).sigmoid_(),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
ACTIVATION_OF_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELUActivation": "gelu_quick",
    "NewGELUActivation": "gelu_tanh",
    "ReLUSquaredActivation": "relu2",
}


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """As the operations need it."""
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)


def to_unit(x: torch.Tensor, eps: float) -> torch.Tensor:
    """In float32, with a mean square of one."""
    return x.float() * x.float().square().mean(-1, keepdim=True).add(eps).rsqrt()


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    unit = to_unit(x, norm.eps)
    out = unit.to(x.dtype) * norm.weight if norm.kind == "rms" else (unit * (norm.weight.float() + 1)).to(x.dtype)
    return out if norm.bias is None else out + norm.bias


def activate(x: torch.Tensor, function: Callable[[torch.Tensor], torch.Tensor], gated: bool) -> torch.Tensor:
    """If `gated`, the first half of `x` is activated and multiplies the second."""
    if not gated:
        return function(x)
    gate, up = x.chunk(2, -1)
    return function(gate.contiguous()) * up


def clamped_gate(x: torch.Tensor, function: ClampedGate) -> torch.Tensor:
    gate, up = x[..., ::2].clamp(max=function.limit), x[..., 1::2].clamp(-function.limit, function.limit)
    return (up + 1) * (gate * torch.sigmoid(gate * function.slope))


def values_of(qkv: torch.Tensor, layout: HeadLayout) -> torch.Tensor:
    """A view [batch, kv_heads, tokens, size]."""
    (batch, tokens, width), kv_heads = qkv.shape, layout.kv_heads
    size = width // layout.stored
    step = width // kv_heads if layout.interleaved else size
    first = qkv.storage_offset() + width - size - (kv_heads - 1) * step
    return qkv.as_strided((batch, kv_heads, tokens, size), (tokens * width, step, width, 1), first)


def rotated(heads: torch.Tensor, rope: Rope) -> torch.Tensor:
    """`heads` is [..., tokens, heads, channels], of which all rotate."""
    if rope.pairs == "quarters":
        halves = zip(heads.chunk(2, -1), rope.cos.chunk(2, -1), rope.sin.chunk(2, -1), strict=True)
        return torch.cat([rotated(half, Rope(cos, sin)) for half, cos, sin in halves], -1)
    if rope.pairs == "halves_compact":
        return rotated(heads, Rope(torch.cat([rope.cos] * 2, -1), torch.cat([rope.sin] * 2, -1)))
    cos, sin, half = rope.cos[..., None, :], rope.sin[..., None, :], heads.shape[-1] // 2
    if rope.pairs == "halves":
        return heads * cos + heads.roll(half, -1) * torch.cat([-sin[..., :half], sin[..., half:]], -1)
    if rope.pairs == "neighbours_compact":
        cos, sin = (angles[..., :half].repeat_interleave(2, -1) for angles in (cos, sin))
    return heads * cos + torch.stack([-heads[..., 1::2], heads[..., ::2]], -1).flatten(-2) * sin


class TorchBlocks:
    """`BlockOps` around a way to round rows and a way to multiply codes."""

    def __init__(self, quantize_rows: QuantizeRows, matmul: Matmul) -> None:
        self._quantize_rows, self._matmul = quantize_rows, matmul

    def quantize_rows(
        self,
        x: torch.Tensor,
        rotate: bool,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self._quantize_rows(x, rotate, divisor, static_scale)

    def norm_quantize(
        self,
        x: torch.Tensor,
        norm: Norm,
        rotate: bool,
        keep_floats: bool = False,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> Quantized:
        floats = normalize(x, norm)
        return Quantized(*self._quantize_rows(floats, rotate, divisor, static_scale), floats if keep_floats else None)

    def activate_quantize(
        self,
        x: torch.Tensor,
        function: str | ClampedGate,
        gated: bool,
        rotate: bool,
        keep_floats: bool = False,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> Quantized:
        floats = activate(x, ACTIVATIONS[function], gated) if isinstance(function, str) else clamped_gate(x, function)
        return Quantized(*self._quantize_rows(floats, rotate, divisor, static_scale), floats if keep_floats else None)

    def gate_quantize(
        self,
        x: torch.Tensor,
        gates: torch.Tensor,
        function: str,
        rotate: bool,
        keep_floats: bool = False,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> Quantized:
        """`x` [..., K] times the activated `gates` [..., groups, K / groups]."""
        floats = x * (torch.sigmoid if function == "sigmoid" else ACTIVATIONS[function])(gates.reshape(x.shape))
        return Quantized(*self._quantize_rows(floats, rotate, divisor, static_scale), floats if keep_floats else None)

    def project(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        factor: torch.Tensor | float | None = None,
        divisor: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Up to three layers' outputs side by side, times a factor or a layer scale, plus a residual.

        `gate`, in place of those two, offers a kernel to apply that gated activation and the next layer's `divisor`.
        The result is then half as wide, and padded with zeros to a multiple of 64.
        """
        if scales.ndim == 1:
            scales = scales.expand(*codes.shape[:-1], 1).contiguous()
        if factor is None:
            return self._products(codes, scales, parts, dtype, addend)
        out = self._products(codes, scales, parts, dtype, None).mul_(factor)
        return out if addend is None else out.add_(addend)

    def _products(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        addend: torch.Tensor | None,
    ) -> torch.Tensor:
        outputs = [self._matmul(codes, scales, *part, dtype) for part in parts]
        out = outputs[0] if len(parts) == 1 else torch.cat(outputs, -1)
        return out if addend is None else out.add_(addend)

    def project_to_codes(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        out_scales: Sequence[torch.Tensor],
        relu: bool = False,
    ) -> torch.Tensor:
        """The layers' outputs side by side, each as codes at its own static scale."""
        floats = (self.project(codes, scales, [part], dtype) for part in parts)
        out = torch.cat(list(map(to_codes, floats, out_scales)), -1)
        return out.relu_() if relu else out

    def add_low_rank(
        self,
        base: torch.Tensor,
        x: torch.Tensor,
        branches: Sequence[LowRank],
        span: slice,
        gaps: torch.Tensor | None,
        gate: str | None = None,
    ) -> torch.Tensor:
        """Adds up to three branches to `base`, in the flattened rows of `span` less those that `gaps` [rows, 1] marks.

        With a `gate` there are two, for the halves of `base`, and that gated activation is applied.
        """
        rows, target = x.flatten(0, -2)[span], base.flatten(0, -2)[span]
        for down, up, scaling, first in branches:
            middle = F.linear(rows.to(down.dtype), down)
            added = F.linear(middle if gaps is None else middle.masked_fill_(gaps, 0), up)
            target[:, first : first + len(up)].add_(added, alpha=scaling)
        return base if gate is None else activate(base, ACTIVATIONS[gate], gated=True)

    def normalize(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return normalize(x, norm)

    def norm_add(
        self, x: torch.Tensor, norm: Norm, residual: torch.Tensor, scalar: torch.Tensor | None = None
    ) -> torch.Tensor:
        total = residual + normalize(x, norm)
        return total if scalar is None else total * scalar

    def queries_and_keys(
        self, qkv: torch.Tensor, layout: HeadLayout, rope: Rope | None, norms: tuple[Norm, Norm] | None
    ) -> torch.Tensor:
        """[batch, tokens, width] to the layout's computed heads, with a norm of each head and then RoPE."""
        heads, of_queries = qkv.unflatten(-1, (layout.stored, -1)), layout.heads * (1 + layout.gated)
        if layout.interleaved:
            groups = heads.unflatten(2, (layout.kv_heads, -1))
            parts = [groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2]]
        else:
            parts = [heads[:, :, : of_queries : 1 + layout.gated], heads[:, :, of_queries:][:, :, : layout.kv_heads]]
        heads = torch.cat(list(map(normalize, parts, norms)) if norms else parts, 2)
        if rope is not None:
            heads = torch.cat(
                [rotated(heads[..., : rope.channels], rope).to(qkv.dtype), heads[..., rope.channels :]], -1
            )
        if layout.value_eps is None or not layout.kv_parts:
            return heads
        return torch.cat([heads, to_unit(values_of(qkv, layout).transpose(1, 2), layout.value_eps).to(qkv.dtype)], 2)

    def latent_heads(
        self, queries: torch.Tensor, compressed: torch.Tensor, heads: int, norm: Norm, rope: Rope, growth: Growth | None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Queries [batch, tokens, heads, size], and latents and rotated keys [batch, 1, tokens, width].

        Both inputs end in the channels that rotate. The first of each pair come out ahead of the second.
        """

        def turned(x: torch.Tensor) -> torch.Tensor:
            out = rotated(x[..., -rope.channels :], rope).to(x.dtype)
            return out if rope.pairs == "halves" else torch.cat([out[..., ::2], out[..., 1::2]], -1)

        queries = queries.unflatten(-1, (heads, -1))
        queries = torch.cat([queries[..., : -rope.channels], turned(queries)], -1)
        if growth:
            factors = 1 + growth.rate * torch.log(1 + (growth.positions // growth.period).float())
            queries = queries * factors[..., None, None].to(queries.dtype)
        return (
            queries,
            normalize(compressed[..., : -rope.channels], norm)[:, None],
            turned(compressed[:, :, None]).transpose(1, 2),
        )

    delta_rule = staticmethod(delta.delta_rule)

    def norm_in_place(self, qkv: torch.Tensor, norms: tuple[Norm, Norm]) -> None:
        """Of the queries and of the keys, each across all heads."""
        queries, keys = (len(norm.weight) for norm in norms)
        for part, norm in zip(qkv.split([queries, keys, keys], -1), norms, strict=False):
            part.copy_(normalize(part, norm))

    def apply_rope_(self, qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
        """On a packed encoder's queries and keys, in float32. `cos` and `sin` are [tokens, head size]."""
        heads = qkv[..., : qkv.shape[-1] // 3 * 2].unflatten(-1, (-1, cos.shape[-1]))
        heads.copy_(rotated(heads.float(), Rope(cos.float(), sin.float())))
