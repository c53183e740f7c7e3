"""The operations of a mixture of experts, defined in plain torch.

A pair is one token with one of its experts, `index[token, j]`. One whose index names no expert adds nothing.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from hf_w8a8.ops.blocks import Part


class ExpertOps(NamedTuple):
    """The signatures are those in `from_matmul`. Tensors are contiguous, aligned to 16 bytes, and were checked."""

    group_pairs: Callable[[torch.Tensor, int], Any]
    project_pairs: Callable[..., torch.Tensor]
    weighted_sum: Callable[..., torch.Tensor]
    # Only as a kernel. Elsewhere the model's own router runs.
    choose_experts: Callable[..., tuple[torch.Tensor, torch.Tensor]] | None = None


def pairs_by_expert(index: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert that has pairs, with their places in the flattened index. This reads the index on the host."""
    ordered, pairs = index.flatten().sort(stable=True)
    present, counts = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(present.tolist(), pairs.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, own


def weighted_sum(
    outputs: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, experts: int, addend: torch.Tensor | None = None
) -> torch.Tensor:
    """[tokens, top_k, N] to [tokens, N], summed in float32 in the order of the index."""
    has_expert = ((index >= 0) & (index < experts))[..., None]
    total = outputs.new_zeros((len(outputs), outputs.shape[2]), dtype=torch.float32)
    for place in range(index.shape[1]):
        total = total + outputs[:, place].where(has_expert[:, place], 0) * weights[:, place, None].float()
    total = total.to(outputs.dtype)
    return total if addend is None else total + addend


def from_matmul(matmul: Callable[..., torch.Tensor]) -> ExpertOps:
    """From a function with the signature of its namesake in `reference`."""

    def group_pairs(index: torch.Tensor, experts: int) -> Any:
        return index.shape, list(pairs_by_expert(index, experts))

    def project_pairs(
        codes: torch.Tensor, scales: torch.Tensor, groups: Any, stack: Part, dtype: torch.dtype
    ) -> torch.Tensor:
        """Codes [tokens, K] or [tokens, top_k, K] to [tokens, top_k, N], each pair through its own expert."""
        ((tokens, top_k), by_expert), (weight, weight_scale, bias) = groups, stack
        out = codes.new_zeros((tokens, top_k, weight.shape[1]), dtype=dtype)
        for expert, pairs in by_expert:
            rows = pairs // top_k if codes.ndim == 2 else pairs
            own = weight[expert], weight_scale[expert], None if bias is None else bias[expert]
            out.flatten(0, 1)[pairs] = matmul(codes.flatten(0, -2)[rows], scales.flatten(0, -2)[rows], *own, dtype)
        return out

    return ExpertOps(group_pairs, project_pairs, weighted_sum)
