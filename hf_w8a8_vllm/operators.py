"""A whole mixture of experts as one operator, so that vLLM's compiler stays outside."""

from typing import Any

import torch

from hf_w8a8.ops import mixture
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8_kernels.operands import ClampedGate, Quantized, Weights


@torch.library.custom_op("hf_w8a8::vllm_experts", mutates_args=())
def mix(
    x: torch.Tensor,
    index: torch.Tensor,
    weights: torch.Tensor,
    stacks: list[torch.Tensor | None],
    divisor: torch.Tensor | None,
    activation: str,
    clamp: list[float] | None,
    rotate: bool,
) -> torch.Tensor:
    """`stacks` are the codes, scales and biases up, and then down. A `clamp` is the fields of a `ClampedGate`."""
    if not len(x):
        return torch.empty_like(x)
    given: list[Any] = stacks
    backend, function = backend_for(x.device), ClampedGate(*clamp) if clamp else activation
    rows = Quantized(*backend.blocks.quantize_rows(dense(x), rotate, divisor))
    experts = mixture.Experts(Weights(*given[:3]), function, Weights(*given[3:]), rotate, divisor)
    return mixture.mix(backend, rows, dense(index.long()), dense(weights), experts, x.dtype)


@mix.register_fake
def _shape_only(x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)
