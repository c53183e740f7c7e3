"""The operations of a mixture of experts, defined in plain torch.

A pair is one token with one of its experts, `index[token, j]`. One whose index names no expert adds nothing.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F

from hf_w8a8.ops.protocols import Matmul
from hf_w8a8_kernels.operands import Routing, Weights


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
    shared: torch.Tensor | None = None,
    shared_gate: torch.Tensor | None = None,
) -> torch.Tensor:
    """[tokens, top_k, N] to [tokens, N], summed in float32 in the order of the index.

    A `shared` expert's output is added, times the sigmoid of its gate [tokens, 1].
    """
    has_expert = ((index >= 0) & (index < experts))[..., None]
    total = outputs.new_zeros((len(outputs), outputs.shape[2]), dtype=torch.float32)
    for place in range(index.shape[1]):
        total = total + outputs[:, place].where(has_expert[:, place], 0) * weights[:, place, None].float()
    total = total.to(outputs.dtype)
    if shared is not None:
        total = total + (shared if shared_gate is None else shared_gate.sigmoid() * shared)
    return total if addend is None else total + addend


class TorchExperts:
    """`ExpertOps` around a way to multiply codes."""

    def __init__(self, matmul: Matmul) -> None:
        self._matmul = matmul

    def router_logits(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        gate_weight: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """[tokens, experts] in `dtype`, and [tokens, 1] for a shared expert's gate."""
        logits = F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
        return logits, None if gate_weight is None else F.linear(x, gate_weight)

    def choose_experts(
        self, logits: torch.Tensor, routing: Routing, correction: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The index and the weights [tokens, top_k]. A `correction` of the scores counts for the choice alone."""
        scores = logits.float().sigmoid() if routing.scores == "sigmoid" else logits.float().softmax(-1)
        merits = scores if correction is None else scores + correction
        if routing.top_groups < routing.groups:
            groups = merits.unflatten(-1, (routing.groups, -1))
            best = groups.topk(routing.group_best).values.sum(-1).topk(routing.top_groups).indices
            is_open = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter_(1, best, True)
            merits = groups.where(is_open[..., None], routing.floor).flatten(1)
        weights = scores.gather(1, index := merits.topk(routing.top_k).indices)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20) if routing.normalize else weights
        return index, weights * routing.factor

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
