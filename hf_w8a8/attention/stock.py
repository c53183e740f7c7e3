"""The backends that run on torch: SDPA, the model's own attention function, and the definition on codes."""

import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.attention.problem import (
    BIAS,
    Causal,
    Codes,
    Dense,
    Problem,
    flash_is_faster,
    is_plainly_causal,
    is_standard,
)
from hf_w8a8.compat.private import (
    create_position_bias_mask,
    disable_current_modes,
    efficient_attention,
    flash_attention,
    why_missing,
)
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.ops.int8_attention import attend_codes

# Scores in one layer from which cuDNN's speed repays its plan within the one prompt.
_PLAN_PAYS = 2**30


def sdpa_without_cudnn(problem: Problem[Dense]) -> torch.Tensor | None:
    """What transformers' SDPA computes. On Hopper that prefers cuDNN, which takes 60 ms to plan each new shape.

    Prompts seldom have the same length twice. torch's switch would turn cuDNN off for all threads.
    """
    queries, (keys, values), mask = problem.queries, problem.context, problem.mask
    if not queries.is_cuda or problem.implementation != "sdpa" or not is_standard("sdpa"):
        return None
    (batch, heads, count, size), added = queries.shape, problem.options.get(BIAS)
    if problem.options.get("softcap") is not None or (added is not None and mask is None and problem.is_causal):
        return None
    expected = queries.dtype, queries.device, size
    if any(
        type(item) is not torch.Tensor or (item.dtype, item.device, item.shape[-1]) != expected
        for item in (keys, values)
    ):
        return None
    length, backends = keys.shape[2], torch.backends.cuda
    if (batch * heads * count * length >= _PLAN_PAYS and added is None) or why_missing(
        flash_attention, efficient_attention, create_position_bias_mask
    ):
        return None

    if mask is None and added is None:
        is_causal = count > 1 and problem.is_causal
        params = backends.SDPAParams(queries, keys, values, None, 0.0, is_causal, True)
        if size % 8 or (is_causal and count != length) or not backends.can_use_flash_attention(params):
            return None
        out = flash_attention(queries, keys, values, 0.0, is_causal, scale=problem.scaling)[0]
    else:
        if (bias := _as_bias(queries, length, mask, added)) is None:
            return None
        if heads != keys.shape[1]:
            keys, values = (item.repeat_interleave(heads // item.shape[1], 1) for item in (keys, values))
        if not backends.can_use_efficient_attention(
            backends.SDPAParams(queries, keys, values, bias, 0.0, False, False)
        ):
            return None
        bias = bias.expand(batch, heads, count, length)
        out = efficient_attention(queries, keys, values, bias, False, scale=problem.scaling)[0]
    return out.transpose(1, 2).reshape(batch, count, -1)


def _as_bias(queries: torch.Tensor, length: int, mask: Any, added: Any) -> torch.Tensor | None:
    """The mask and a position bias as one, in aligned rows. T5's has its heads last, which SDPA's kernels refuse."""
    given = [each for each in (mask, added) if each is not None]
    if any(
        type(each) is not torch.Tensor or (each.shape[3:], each.device) != ((length,), queries.device) for each in given
    ):
        return None
    leading = map(max, given[0].shape[:3], given[-1].shape[:3])
    hidden = -torch.inf if added is None else max(torch.finfo(queries.dtype).min, _least_under_a_bias())
    bias = queries.new_full((*leading, length + -length % 16), hidden)[..., :length]
    if mask is None or mask.dtype is not torch.bool:
        return bias.copy_(given[0] if len(given) == 1 else mask + added)
    return bias.masked_fill_(mask, 0) if added is None else torch.where(mask, added.to(bias.dtype), bias, out=bias)


@functools.cache
def _least_under_a_bias() -> float:
    """So that a query that sees no key gets what it does in the float model.

    Where transformers makes T5's bias contiguous, it reaches the same kernel, in which the least float overflows.
    Else torch's plain code gives the mean, as the kernel does for a value that it can still scale.
    """
    states = torch.zeros(1, 2, 2, 2, device="cpu")
    with disable_current_modes():
        is_contiguous = create_position_bias_mask(
            states.permute(0, 3, 1, 2), None, False, states, states
        ).is_contiguous()
    return -torch.inf if is_contiguous else -1e38


def causal_by_sdpa(problem: Problem[Causal]) -> torch.Tensor | None:
    """Below SDPA's public function, the flash kernel takes fewer queries than keys for the last ones."""
    queries, (keys, values, _), backends = problem.queries, problem.context, torch.backends.cuda
    if not (queries.is_cuda and is_plainly_causal(problem)) or flash_is_faster(problem) or why_missing(flash_attention):
        return None
    if not backends.can_use_flash_attention(backends.SDPAParams(queries, keys, values, None, 0.0, False, True)):
        return None
    return flash_attention(queries, keys, values, 0.0, True, scale=problem.scaling)[0].transpose(1, 2).flatten(2)


def eager_function(module: torch.nn.Module) -> Any:
    """Each model's file has its own."""
    return getattr(sys.modules[module.__class__.__module__], "eager_attention_forward", None)


def own_function(problem: Problem[Dense]) -> torch.Tensor:
    function = ALL_ATTENTION_FUNCTIONS.get_interface(problem.implementation, eager_function(problem.module))
    out = function(problem.module, problem.queries, *problem.context, problem.mask, **problem.options)[0]
    return out.reshape(len(problem.queries), problem.queries.shape[2], -1)


def by_segment(attend_densely: Callable[[Problem[Any]], torch.Tensor], problem: Problem[Any]) -> torch.Tensor:
    (qkv, bounds, _), heads = problem.context, problem.queries.shape[1]

    def attend(batch: torch.Tensor) -> torch.Tensor:
        queries, keys, values = batch.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return attend_densely(replace(problem, queries=queries, context=Dense(keys, values)))

    if bounds is None:
        return attend(qkv)
    return torch.cat([attend(segment[None])[0] for segment in qkv.split(bounds.diff().tolist())])


def definition_on_codes(problem: Problem[Codes]) -> torch.Tensor:
    context, scales, out = problem.context
    if isinstance(context, int):
        raise Uncapturable("its heads are too large for the INT8 attention kernel")
    return attend_codes(problem.queries, context, problem.mask, scales, problem.scaling, out)
