"""The operations of a mixture of experts, defined in plain torch.

A pair is one token with one of its experts, `index[token, j]`. One whose index names no expert adds nothing.
"""

from collections.abc import Iterator
from typing import Any

import torch

from hf_w8a8.ops.protocols import Matmul
from hf_w8a8_kernels.operands import Weights


def pairs_by_expert(index: torch.Tensor, experts: int) -> Iterator[tuple[int, torch.Tensor]]:
    """Each expert that has pairs, with their places in the flattened index. This reads the index on the host."""
    ordered, pairs = index.flatten().sort(stable=True)
    present, counts = ordered.unique_consecutive(return_counts=True)
    for expert, own in zip(present.tolist(), pairs.split(counts.tolist()), strict=True):
        if 0 <= expert < experts:
            yield expert, own


def weighted_sum(
    outputs: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    experts: int,
    addend: torch.Tensor | None = None,
) -> torch.Tensor:
    """[tokens, top_k, N] to [tokens, N], summed in float32 in the order of the index."""
    has_expert = ((index >= 0) & (index < experts))[..., None]
    total = outputs.new_zeros((len(outputs), outputs.shape[2]), dtype=torch.float32)
    for place in range(index.shape[1]):
        total = total + outputs[:, place].where(has_expert[:, place], 0) * weights[:, place, None].float()
    total = total.to(outputs.dtype)
    return total if addend is None else total + addend


class TorchExperts:
    """`ExpertOps` around a way to multiply codes."""

    def __init__(self, matmul: Matmul) -> None:
        self._matmul = matmul

    def choose_experts(self, logits: torch.Tensor, top_k: int, normalize: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The index and the weights [tokens, top_k] of the largest shares of a softmax."""
        weights, index = logits.float().softmax(-1).topk(top_k)
        return index, weights / weights.sum(-1, keepdim=True) if normalize else weights

    def group_pairs(self, index: torch.Tensor, experts: int) -> Any:
        return index.shape, list(pairs_by_expert(index, experts))

    def project_pairs(
        self, codes: torch.Tensor, scales: torch.Tensor, groups: Any, stack: Weights, dtype: torch.dtype
    ) -> torch.Tensor:
        """Codes [tokens, K] or [tokens, top_k, K] to [tokens, top_k, N], each pair through its own expert."""
        ((tokens, top_k), by_expert), (weight, weight_scale, bias) = groups, stack
        out = codes.new_zeros((tokens, top_k, weight.shape[1]), dtype=dtype)
        for expert, pairs in by_expert:
            rows = pairs // top_k if codes.ndim == 2 else pairs
            own = weight[expert], weight_scale[expert], None if bias is None else bias[expert]
            out.flatten(0, 1)[pairs] = self._matmul(
                codes.flatten(0, -2)[rows], scales.flatten(0, -2)[rows], *own, dtype
            )
        return out

    weighted_sum = staticmethod(weighted_sum)
