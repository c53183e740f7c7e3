"""Attention of several tokens. On Hopper, torch's SDPA prefers cuDNN, which takes 60 ms to plan each new shape."""

from typing import Any

import torch

from hf_w8a8.compat.private import efficient_attention, flash_attention, why_missing
from hf_w8a8.ops.dispatch import route_for

# Scores in one layer from which cuDNN's speed repays its plan within the one prompt.
_PLAN_PAYS = 2**30


def _kernel(device: torch.device) -> Any:
    kernels = route_for(device).cache
    return kernels and kernels.attend_causally


def can_attend_causally(module: Any, queries: torch.Tensor, keys: Any, values: Any, options: dict[str, Any]) -> bool:
    """Whether our kernel computes what transformers' SDPA would without a mask."""
    if not _kernel(queries.device) or options.get("softcap") is not None or options.get("position_bias") is not None:
        return False
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    batch, heads, tokens, size = queries.shape
    form = (batch, heads // module.num_key_value_groups, tokens, size), queries.dtype, queries.device
    are_alike = all(
        type(item) is torch.Tensor and (item.shape, item.dtype, item.device) == form for item in (keys, values)
    )
    return is_causal and are_alike and size in (64, 128) and queries.dtype.itemsize == 2 and module.scaling > 0


def attend_causally(queries: torch.Tensor, *rest: Any) -> torch.Tensor:
    return _kernel(queries.device)(queries, *rest)


def attend_without_planning(
    module: Any, queries: torch.Tensor, keys: Any, values: Any, mask: Any, options: dict[str, Any]
) -> torch.Tensor | None:
    """What transformers' SDPA computes, on another back end than cuDNN. None where that is not simple, or not worth it.

    Prompts seldom have the same length twice. torch's switch would turn cuDNN off for all threads.
    """
    batch, heads, count, size = queries.shape
    if not queries.is_cuda or any(options.get(name) is not None for name in ("softcap", "position_bias", "is_causal")):
        return None
    form = torch.Tensor, queries.dtype, queries.device, size
    if any((type(item), item.dtype, item.device, item.shape[-1]) != form for item in (keys, values)):
        return None
    length, backends = keys.shape[2], torch.backends.cuda
    if batch * heads * count * length >= _PLAN_PAYS or why_missing(flash_attention, efficient_attention):
        return None

    if mask is None:
        is_causal = count > 1 and getattr(module, "is_causal", True)
        problem = backends.SDPAParams(queries, keys, values, None, 0.0, is_causal, True)
        if size % 8 or (is_causal and count != length) or not backends.can_use_flash_attention(problem):
            return None
        out = flash_attention(queries, keys, values, 0.0, is_causal, scale=module.scaling)[0]
    else:
        if type(mask) is not torch.Tensor or mask.ndim != 4 or mask.shape[3] != length or mask.device != queries.device:
            return None
        # The kernel needs each row of the mask aligned.
        bias = queries.new_zeros((*mask.shape[:3], length + -length % 16))[..., :length]
        bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype is torch.bool else bias.copy_(mask)
        if heads != keys.shape[1]:
            keys, values = (item.repeat_interleave(heads // item.shape[1], 1) for item in (keys, values))
        if not backends.can_use_efficient_attention(
            backends.SDPAParams(queries, keys, values, bias, 0.0, False, False)
        ):
            return None
        bias = bias.expand(batch, heads, count, length)
        out = efficient_attention(queries, keys, values, bias, False, scale=module.scaling)[0]
    return out.transpose(1, 2).reshape(batch, count, -1)
