"""The fused layer: each projection is one GEMM, fed by a kernel that also does the work before it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import nn

from hf_w8a8.compat.parallel import divided
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.attention import AttentionOnCodes, FusedAttention, Inputs, bind_attention
from hf_w8a8.fusion.delta import FusedDelta, bind_delta
from hf_w8a8.fusion.description import Attention, Branch, Called, Delta, Description, Latent, Mixture, Mlp, Value
from hf_w8a8.fusion.latent import FusedLatent, bind_latent
from hf_w8a8.fusion.mlp import FusedMlp, bind_mlp
from hf_w8a8.fusion.moe import FusedMixture, bind_mixture
from hf_w8a8.fusion.parts import MISFIT, Parts
from hf_w8a8.fusion.projection import like, normed
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS
from hf_w8a8.ops.blocks import dense
from hf_w8a8_kernels.operands import Norm


class Step(NamedTuple):
    """A branch with its tensors. A called body is its module. A `scalar` multiplies the new stream."""

    branch: Branch
    before: Norm | nn.Module | None
    body: FusedAttention | AttentionOnCodes | FusedLatent | FusedDelta | FusedMlp | FusedMixture | nn.Module
    after: Norm | nn.Module | None
    factor: torch.Tensor | float | None
    stream_factor: torch.Tensor | float | None
    scalar: torch.Tensor | None = None


class FusedSteps:
    """A description, bound to a layer's tensors. Making it checks them all."""

    def __init__(self, description: Description, parts: Parts, width: int, is_packed: bool) -> None:
        self._description, self._ops = description, parts.backend.blocks
        self._steps: list[Step] = []
        is_all_int8 = False
        for branch in description.branches:
            body: Any
            if isinstance(branch.body, Delta) and not parts.uses_kernels:
                body, branch = parts.child(branch.body.called.module), branch._replace(body=branch.body.called)
            elif isinstance(branch.body, Attention):
                body = bind_attention(parts, branch.body, is_packed)
                is_all_int8 = isinstance(body, AttentionOnCodes)
            elif isinstance(branch.body, Latent):
                body = bind_latent(parts, branch.body)
            elif isinstance(branch.body, Delta):
                body = bind_delta(parts, branch.body)
            elif isinstance(branch.body, Mlp):
                body = bind_mlp(parts, branch.body, is_all_int8)
            elif isinstance(branch.body, Mixture):
                body = bind_mixture(parts, branch.body, width)
            else:
                body = parts.call_in_its_dtype(branch.body.module, width)
            if not isinstance(branch.body, Mixture | Called) and not body.first.inputs == body.last.widths[0] == width:
                raise Unfusable(MISFIT)
            before, after = parts.norm(branch.before, width), parts.norm(branch.after, width)
            factors = parts.factor(branch.factor, width), parts.factor(branch.stream_factor, width)
            self._steps.append(Step(branch, before, body, after, *factors))
        self._last_norm = parts.norm(description.last_norm, width)
        self._last_factor = parts.factor(description.last_factor, width)
        # Past its attention, a layer of such bodies treats each token alone.
        are_by_token = all(isinstance(step.body, FusedMlp | FusedMixture) for step in self._steps[1:])
        has_own_inputs = any(isinstance(step.body, FusedMlp) and step.body.per_layer for step in self._steps)
        # A float product rounds by its number of rows, and the CPU keeps the bits of the model's own code.
        has_floats = parts.notes or any(isinstance(step.body, FusedMixture) for step in self._steps)
        needs_all = is_packed or parts.with_images or has_own_inputs or (has_floats and not parts.uses_kernels)
        # A hook in one process would keep that from dropping tokens, and all must send the same.
        self._can_drop_tokens = are_by_token and not (needs_all or any(map(divided, parts.children.values())))
        last = self._steps[-1]
        adds_a_norm = isinstance(last.body, FusedMlp) and isinstance(last.after, Norm) and last.factor is None
        is_scalar = isinstance(self._last_factor, torch.Tensor) and len(self._last_factor) == 1
        if adds_a_norm and is_scalar and self._last_norm is None:
            self._steps[-1], self._last_factor = last._replace(scalar=cast(torch.Tensor, self._last_factor)), None
        self.called_as_they_are = parts.notes

    def for_call(
        self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool = False
    ) -> Callable[[], Any]:
        """Raises `Unfusable` before anything has changed. With `last_only`, only the result's last token is read."""
        call = x, arguments, cache, last_only and self._can_drop_tokens
        inputs = [None if isinstance(step.body, nn.Module) else step.body.for_call(*call) for step in self._steps]
        return functools.partial(self._run, x, arguments, inputs)

    def _run(self, x: torch.Tensor, arguments: dict[str, Any], inputs: list[Any]) -> Any:
        stream = source = dense(x)
        images, returned = arguments.get(IMAGE_TOKENS), cast("Sequence[Any]", ())
        for step, given in zip(self._steps, inputs, strict=True):
            branch, body = step.branch, step.body
            source = source if branch.parallel else stream
            if isinstance(body, FusedMixture):
                is_plain_sum = step.after is step.factor is step.stream_factor is None
                out = given.run(source, step.before, stream if is_plain_sum and not branch.replaces else None)
                stream = out if is_plain_sum else self._add(step, out, stream)
            elif isinstance(body, nn.Module):
                stream, returned = self._call(step, source, stream, arguments)
            else:
                # One name for each result, so that a long prompt holds two of them at a time.
                h: Any = body.first.norm_quantize(source, step.before, branch.post_norm)
                stream = h.floats if branch.post_norm else stream
                h = body.start(h, images)
                h = body.middle(h, given)
                if isinstance(given, Inputs) and given.last_only:
                    stream, source = dense(stream[:, -1:]), dense(source[:, -1:])
                if step.after is None:
                    addend = None if branch.replaces else _times(stream, step.stream_factor)
                    stream = body.last.multiply(h, images, addend, None, step.factor)
                else:
                    h = body.last.multiply(h, images)
                    stream = self._add(step, h, stream)
        stream = _times(normed(self._ops, stream, self._last_norm), self._last_factor)
        if (extras := self._description.extras) is None:
            return stream
        runs = (returned[each.key] if each.source == "extras" else [_value(each, arguments)] for each in extras)
        return stream, *(each for run in runs for each in run)

    def _add(self, step: Step, out: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        stream = _times(stream, step.stream_factor)
        if isinstance(step.after, Norm) and step.factor is None:
            return self._ops.norm_add(out, step.after, stream, step.scalar)
        return stream + _times(normed(self._ops, out, step.after), step.factor)

    def _call(
        self, step: Step, source: torch.Tensor, stream: torch.Tensor, arguments: dict[str, Any]
    ) -> tuple[torch.Tensor, Sequence[Any]]:
        """The new stream, and all that the body has returned."""
        called, module = cast(Called, step.branch.body), cast(nn.Module, step.body)
        x = normed(self._ops, source, step.before)
        stream = x if step.branch.post_norm else stream
        args = [_value(value, arguments, x, stream) for value in called.args]
        kwargs = {name: _value(value, arguments, x, stream) for name, value in called.kwargs.items()}
        result = module(*args, **called.keywords.of(arguments) | kwargs)
        returned = result if isinstance(result, tuple | list) else (result,)
        out = like(returned[0], stream)
        return out if step.branch.replaces else self._add(step, out, stream), returned


def _value(
    value: Value, arguments: dict[str, Any], x: torch.Tensor | None = None, stream: torch.Tensor | None = None
) -> Any:
    if value.source == "argument":
        return arguments.get(*value.key)
    return {"input": x, "stream": stream, "constant": value.key}[value.source]


def _times(x: torch.Tensor, factor: torch.Tensor | float | None) -> torch.Tensor:
    return x if factor is None else x * factor
