"""Attention on INT8 queries, keys and values with static scales, defined in plain torch."""

from collections.abc import Sequence

import torch

from hf_w8a8.ops.reference import to_codes

# Softmax weights are rounded to this many steps of a row's largest: two INT8 digits.
WEIGHT_STEPS = 2**14 - 1
# Their sum, and that of a digit times a code, stay below 2**31.
MAX_KEYS = 131072
_SCORES_AT_ONCE = 2**22


def attend_codes(
    queries: torch.Tensor,
    context: tuple[torch.Tensor, torch.Tensor],
    mask: torch.Tensor | None,
    scales: Sequence[torch.Tensor],
    scaling: float,
    out: torch.dtype | torch.Tensor,
) -> torch.Tensor:
    """Codes [batch, heads, tokens, size], and keys and values like them, to [batch, tokens, heads * size].

    `mask` is [batch, 1, tokens, keys]: bool hides keys, float is added, and None is causal. `scales` are those of
    queries, keys and values. `out` is a float dtype, or the static scale of an INT8 result.
    """
    keys, values = (codes.float() for codes in context)
    count, length = queries.shape[2], keys.shape[2]
    # The compiler would unroll the loop, and fuses the scores away itself.
    step = count if torch.compiler.is_compiling() else max(_SCORES_AT_ONCE // keys.shape[:3].numel(), 16)
    means = []
    for first in range(0, count, step):
        last = min(first + step, count)
        seen = length - count + last if mask is None else length
        rows = None if mask is None else mask[:, :, first:last]
        weights = weights_of(queries[:, :, first:last], keys[:, :, :seen], rows, scales[0] * scales[1] * scaling)
        means.append(weights @ values[:, :, :seen] / weights.sum(-1, keepdim=True).clamp_min(1))
    result = (torch.cat(means, 2) * scales[2]).transpose(1, 2).flatten(2)
    return result.to(out) if isinstance(out, torch.dtype) else to_codes(result, out)


def weights_of(
    queries: torch.Tensor, keys: torch.Tensor, mask: torch.Tensor | None, unit: torch.Tensor
) -> torch.Tensor:
    """Whole numbers up to `WEIGHT_STEPS`. A query that sees no key gets zeros."""
    scores = (queries.float() @ keys.float().mT).mul_(unit)
    if mask is None:
        count, length = scores.shape[2:]
        mask = torch.ones((count, length), dtype=torch.bool, device=scores.device).tril_(length - count)
    scores = scores.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else scores.add_(mask)
    return scores.sub_(scores.amax(-1, keepdim=True).clamp_min(-3e38)).exp_().mul_(WEIGHT_STEPS).round_()
