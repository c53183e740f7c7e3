"""The operations of a fused block, defined in plain torch.

Each rounds where the modules that it replaces do, so on this path a fused model gives the same bits as an unfused one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from hf_w8a8.ops.reference import to_codes

# Codes and scales; with `keep_floats`, also the float rows as they were, which a low-rank branch reads.
Rows = tuple[torch.Tensor, ...]
# weight, weight_scale, bias
Part = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
# down [rank, inputs], up [outputs, rank], scaling
Branch = tuple[torch.Tensor, torch.Tensor, float]

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_quick": lambda x: x * (x * 1.702).sigmoid_(),
}
ACTIVATION_OF_CLASS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "QuickGELUActivation": "gelu_quick",
    "NewGELUActivation": "gelu_tanh",
}


class Norm(NamedTuple):
    """`kind` is "layer", "rms", or "rms_plus_one", whose weight is the gain less one."""

    kind: str
    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float


class BlockOps(NamedTuple):
    """The signatures are those in `from_steps`. Tensors are contiguous, aligned to 16 bytes, and were checked."""

    quantize_rows: Callable[..., Rows]
    norm_quantize: Callable[..., Rows]
    activate_quantize: Callable[..., Rows]
    project: Callable[..., torch.Tensor]
    project_to_codes: Callable[..., torch.Tensor]
    add_low_rank: Callable[..., torch.Tensor]
    norm_add: Callable[..., torch.Tensor]
    rotary: Callable[..., torch.Tensor]
    norm_in_place: Callable[..., None]
    turn_in_place: Callable[..., None]
    # Only as a kernel. Elsewhere the model's own attention function runs on each segment.
    attend_in_segments: Callable[..., torch.Tensor] | None = None


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """As the operations need it."""
    is_dense = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_dense else tensor.clone(memory_format=torch.contiguous_format)


def normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    if norm.kind == "layer":
        return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
    unit = x.float() * x.float().square().mean(-1, keepdim=True).add(norm.eps).rsqrt()
    return unit.to(x.dtype) * norm.weight if norm.kind == "rms" else (unit * (norm.weight.float() + 1)).to(x.dtype)


def norm_add(x: torch.Tensor, norm: Norm, residual: torch.Tensor) -> torch.Tensor:
    return residual + normalize(x, norm)


def _gated(x: torch.Tensor, function: str) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return ACTIVATIONS[function](gate.contiguous()) * up


def add_low_rank(
    base: torch.Tensor,
    x: torch.Tensor,
    branches: Sequence[Branch],
    span: slice,
    gaps: torch.Tensor | None,
    gate: str | None = None,
) -> torch.Tensor:
    """Adds a branch to `base`, in the flattened rows of `span` less those that `gaps` [rows, 1] marks.

    With a `gate` there are two of one rank, for the halves of `base`, and that gated activation is applied.
    """
    rows, targets = x.flatten(0, -2)[span], base.flatten(0, -2)[span].chunk(len(branches), 1)
    for (down, up, scaling), target in zip(branches, targets, strict=True):
        middle = F.linear(rows, down)
        target.add_(F.linear(middle if gaps is None else middle.masked_fill_(gaps, 0), up), alpha=scaling)
    return base if gate is None else _gated(base, gate)


def values_of(qkv: torch.Tensor, query_heads: int, kv_heads: int, interleaved: bool) -> torch.Tensor:
    """A view [batch, kv_heads, tokens, size]. If `interleaved`, each group has its queries, a key and a value."""
    batch, tokens, width = qkv.shape
    size = width // (query_heads + 2 * kv_heads)
    step = width // kv_heads if interleaved else size
    first = qkv.storage_offset() + width - size - (kv_heads - 1) * step
    return qkv.as_strided((batch, kv_heads, tokens, size), (tokens * width, step, width, 1), first)


def rotary(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    query_heads: int,
    kv_heads: int,
    norms: tuple[Norm, Norm] | None,
    *,
    interleaved: bool = False,
) -> torch.Tensor:
    """[batch, tokens, width] to queries and keys [batch, tokens, query_heads + kv_heads, size].

    The first `cos.shape[-1]` channels of a head turn, those of the first half together with those of the second.
    """
    heads = qkv.unflatten(-1, (query_heads + 2 * kv_heads, -1))
    if interleaved:
        groups = heads.unflatten(2, (kv_heads, -1))
        heads = torch.cat([groups[:, :, :, :-2].flatten(2, 3), groups[:, :, :, -2]], 2)
    else:
        heads = heads[:, :, :-kv_heads]
    if norms:
        heads = torch.cat(list(map(normalize, heads.split([query_heads, kv_heads], 2), norms)), 2)
    turning, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
    return torch.cat([_turned(turning, cos, sin).to(qkv.dtype), rest], -1)


def _turned(heads: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = cos.shape[-1] // 2
    signed = torch.cat([-sin[..., :half], sin[..., half:]], -1)
    return heads * cos[..., None, :] + heads.roll(half, -1) * signed[..., None, :]


def norm_in_place(qkv: torch.Tensor, norms: tuple[Norm, Norm]) -> None:
    """Of an encoder's queries and of its keys, each across all heads."""
    for third, norm in zip(qkv.chunk(3, -1), norms, strict=False):
        third.copy_(normalize(third, norm))


def turn_in_place(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> None:
    """An encoder's queries and keys, in float32. `cos` and `sin` are [tokens, head size]."""
    heads = qkv[..., : qkv.shape[-1] // 3 * 2].unflatten(-1, (-1, cos.shape[-1]))
    heads.copy_(_turned(heads.float(), cos.float(), sin.float()))


def from_steps(quantize_rows: Callable[..., Any], matmul: Callable[..., torch.Tensor]) -> BlockOps:
    """From functions with the signatures of their namesakes in `reference`."""

    def rows_of(floats: torch.Tensor, rotate: bool, keep_floats: bool, calibrated: Sequence[Any]) -> Rows:
        """`calibrated` is the divisor and the static scale, or empty."""
        rows = quantize_rows(floats, rotate, *calibrated)
        return (*rows, floats) if keep_floats else rows

    def norm_quantize(x: torch.Tensor, norm: Norm, rotate: bool, keep_floats: bool = False, *calibrated: Any) -> Rows:
        return rows_of(normalize(x, norm), rotate, keep_floats, calibrated)

    def activate_quantize(
        x: torch.Tensor, function: str, gated: bool, rotate: bool, keep_floats: bool = False, *calibrated: Any
    ) -> Rows:
        """If `gated`, the first half of `x` is activated and multiplies the second."""
        return rows_of(_gated(x, function) if gated else ACTIVATIONS[function](x), rotate, keep_floats, calibrated)

    def project(
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Part],
        dtype: torch.dtype,
        addend: torch.Tensor | None = None,
        gate: str | None = None,
        gain: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Up to three layers' outputs side by side, times a layer scale, plus a residual.

        `gate`, in place of those two, offers a kernel to apply that gated activation. The result is then half as wide,
        and padded with zeros to a multiple of 64. `scales` of shape [1] serves all rows.
        """
        if scales.ndim == 1:
            scales = scales.expand(*codes.shape[:-1], 1).contiguous()
        outputs = [matmul(codes, scales, *part, dtype) for part in parts]
        out = outputs[0] if len(parts) == 1 else torch.cat(outputs, -1)
        if gain is not None:
            out.mul_(gain)
        return out if addend is None else out.add_(addend)

    def project_to_codes(
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Part],
        dtype: torch.dtype,
        out_scales: Sequence[torch.Tensor],
        relu: bool = False,
    ) -> torch.Tensor:
        """The layers' outputs side by side, each as codes at its own static scale."""
        floats = (project(codes, scales, [part], dtype) for part in parts)
        out = torch.cat(list(map(to_codes, floats, out_scales)), -1)
        return out.relu_() if relu else out

    producers = quantize_rows, norm_quantize, activate_quantize
    return BlockOps(*producers, project, project_to_codes, add_low_rank, norm_add, rotary, norm_in_place, turn_in_place)
