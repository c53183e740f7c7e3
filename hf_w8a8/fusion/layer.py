"""The fused layer: each projection is one GEMM, fed by a kernel that also does the work before it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.attention import AttentionOnCodes, FusedAttention, bind_attention
from hf_w8a8.fusion.description import Attention, Branch, Called, Description, Mixture, Mlp, Value
from hf_w8a8.fusion.mlp import FusedMlp, bind_mlp
from hf_w8a8.fusion.moe import FusedMixture, bind_mixture
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import like
from hf_w8a8.ops.blocks import dense
from hf_w8a8_kernels.operands import Norm


class Step(NamedTuple):
    """A branch with its tensors. A called body is its module."""

    branch: Branch
    before: Norm | nn.Module | None
    body: FusedAttention | AttentionOnCodes | FusedMlp | FusedMixture | nn.Module
    after: Norm | nn.Module | None
    factor: torch.Tensor | float | None
    stream_factor: torch.Tensor | float | None


class FusedCall:
    """One call of a layer. Making it checks everything, so `Unfusable` is raised before anything has changed.

    `last_only` says that only the last token of the result is read.
    """

    def __init__(
        self,
        description: Description,
        parts: Parts,
        x: torch.Tensor,
        arguments: dict[str, Any],
        cache: Any,
        last_only: bool = False,
    ) -> None:
        self._description, self._arguments, self._x, self._ops = description, arguments, x, parts.backend.blocks
        self._steps: list[Step] = []
        self._extras: Any = ()
        first, *others = (branch.body for branch in description.branches)
        # Past its attention, a layer of such bodies treats each token alone.
        last_only = last_only and parts.images is None and isinstance(first, Attention) and x.ndim == 3
        last_only = last_only and all(isinstance(body, Mlp | Mixture) for body in others)
        width, is_all_int8 = x.shape[-1], False
        for branch in description.branches:
            body: Any
            if isinstance(branch.body, Attention):
                body = bind_attention(parts, branch.body, x, arguments, cache, last_only)
                is_all_int8 = isinstance(body, AttentionOnCodes)
            elif isinstance(branch.body, Mlp):
                body = bind_mlp(parts, branch.body, is_all_int8)
            elif isinstance(branch.body, Mixture):
                body = bind_mixture(parts, branch.body, width)
            else:
                body = parts.call_as_it_is(branch.body.module)
            if isinstance(branch.body, Attention | Mlp) and not body.first.inputs == body.last.widths[0] == width:
                raise Unfusable(MISFIT)
            before, after = parts.norm(branch.before, width), parts.norm(branch.after, width)
            factors = parts.factor(branch.factor, width), parts.factor(branch.stream_factor, width)
            self._steps.append(Step(branch, before, body, after, *factors))
        self._last_norm = parts.norm(description.last_norm, width)
        self._last_factor = parts.factor(description.last_factor, width)
        self._modules = parts.children

    def __call__(self) -> Any:
        stream = source = dense(self._x)
        for step in self._steps:
            branch, body = step.branch, step.body
            source = source if branch.parallel else stream
            if isinstance(body, FusedMixture):
                stream = body.add_to(stream, step.before)
            elif isinstance(body, nn.Module):
                stream = self._call(step, source, stream)
            else:
                # One name for each result, so that a long prompt holds two of them at a time.
                h: Any = body.first.norm_quantize(source, step.before, branch.post_norm)
                stream = h.floats if branch.post_norm else stream
                h = body.start(h)
                h = body.middle(h)
                if isinstance(body, FusedAttention) and body.last_only:
                    stream, source = dense(stream[:, -1:]), dense(source[:, -1:])
                if step.after is None:
                    stream = body.last(h, _times(stream, step.stream_factor), factor=step.factor)
                else:
                    h = body.last(h)
                    stream = self._add(step, h, stream)
        stream = _times(self._normed(stream, self._last_norm, self._description.last_norm), self._last_factor)
        if (extras := self._description.extras) is None:
            return stream
        return stream, *(each for value in extras for each in self._values(value, stream, stream))

    def _normed(self, x: torch.Tensor, norm: Norm | nn.Module | None, step: Any) -> torch.Tensor:
        """Where no GEMM follows. torch's LayerNorm is one launch too."""
        if isinstance(norm, Norm) and norm.kind != "layer":
            return cast(torch.Tensor, self._ops.norm_quantize(x, norm, False, True).floats)
        return x if norm is None else like(self._modules[step.path](x), x)

    def _add(self, step: Step, out: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        stream = _times(stream, step.stream_factor)
        if isinstance(step.after, Norm) and step.factor is None:
            return self._ops.norm_add(out, step.after, stream)
        out = self._normed(out, step.after, step.branch.after)
        return stream + _times(out, step.factor)

    def _call(self, step: Step, source: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        called, module = cast(Called, step.branch.body), cast(nn.Module, step.body)
        x = self._normed(source, step.before, step.branch.before)
        stream = x if step.branch.post_norm else stream
        args = [self._values(value, x, stream)[0] for value in called.args]
        kwargs = {name: self._values(value, x, stream)[0] for name, value in called.kwargs.items()}
        result = module(*args, **called.keywords.of(self._arguments) | kwargs)
        self._extras = result if isinstance(result, tuple | list) else (result,)
        out = like(self._extras[0], stream)
        return out if step.branch.replaces else self._add(step, out, stream)

    def _values(self, value: Value, x: torch.Tensor, stream: torch.Tensor) -> Sequence[Any]:
        if value.source == "extras":
            return self._extras[value.key]
        if value.source == "argument":
            name, default = value.key
            return [self._arguments.get(name, default)]
        return [{"input": x, "stream": stream, "constant": value.key}[value.source]]


def _times(x: torch.Tensor, factor: torch.Tensor | float | None) -> torch.Tensor:
    return x if factor is None else x * factor
