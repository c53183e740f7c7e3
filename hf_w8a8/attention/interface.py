"""The one place that chooses the code for an attention."""

from collections.abc import Callable
from typing import Any

import torch

from hf_w8a8.attention import kernels, stock
from hf_w8a8.attention.problem import Absorbed, Cached, Causal, Codes, Dense, Merged, Packed, Problem

# For each kind of context, from the fastest to the most general. One that cannot serve gives None.
BACKENDS: dict[type, tuple[Callable[[Problem[Any]], torch.Tensor | None], ...]] = {
    Cached: (kernels.decode,),
    Absorbed: (kernels.decode_latents,),
    Dense: (kernels.on_the_cpu, kernels.causal_prefill, kernels.masked, stock.sdpa_without_cudnn, stock.own_function),
    Causal: (
        lambda problem: kernels.causal_at_one_size(attend, problem),
        kernels.causal_on_hopper,
        stock.causal_by_sdpa,
        kernels.causal_flash,
    ),
    Merged: (kernels.segments, lambda problem: stock.by_segment(_attend_to_segment, problem)),
    Packed: (kernels.paged_decode, kernels.packed_prefill),
    Codes: (kernels.on_codes, stock.definition_on_codes),
}


def _attend_to_segment(problem: Problem[Dense]) -> torch.Tensor:
    """Images, which have no mask, repeat their shapes, so cuDNN's plans pay."""
    return attend(problem) if problem.cpu_kernel or problem.mask is not None else stock.own_function(problem)


def attend(problem: Problem[Any]) -> torch.Tensor:
    """[batch, tokens, heads * size]."""
    for backend in BACKENDS[type(problem.context)]:
        if (out := backend(problem)) is not None:
            return out
    raise NotImplementedError(f"No backend serves this attention over {type(problem.context).__name__} keys.")
