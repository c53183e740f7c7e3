"""The experts of a token or two, in two launches of the streaming GEMM: one gates, and the other rounds its input."""

import functools
from collections.abc import Callable

import torch

from hf_w8a8_kernels.gemm.plan import row_form
from hf_w8a8_kernels.gemm.portable import Operands
from hf_w8a8_kernels.launch.program import Gpu, address_of, describe_gpu
from hf_w8a8_kernels.operands import Quantized, Weights
from hf_w8a8_kernels.quantize.in_cuda import rounding_fields
from hf_w8a8_kernels.tiles import choose_experts_tile


@functools.lru_cache(maxsize=256)
def _plan(
    gpu: Gpu,
    pairs: int,
    of_up: torch.Size,
    of_down: torch.Size,
    gate: str,
    dtype: torch.dtype,
    bias_dtypes: tuple[torch.dtype | None, ...],
) -> list[Callable[..., None]] | None:
    (_, doubled, K), (_, N, middle) = of_up, of_down
    tile, row = choose_experts_tile(gpu, pairs, max(K, middle)), row_form(gpu, middle, dtype)
    if tile is None or row is None:
        return None

    from hf_w8a8_kernels.gemm.cuda import plan_in_cuda

    up = Operands(K, dtype, bias_dtypes[0], 1, False, True, True, gate, doubled // 2)
    down = Operands(middle, dtype, bias_dtypes[1], 1, False, True, True, row=row)
    return [plan_in_cuda(gpu, tile, 1, (width,), each, pairs)[1] for width, each in ((doubled, up), (N, down))]


def through_experts(
    rows: Quantized, index: torch.Tensor, up: Weights, gate: str, down: Weights, dtype: torch.dtype
) -> torch.Tensor | None:
    """`project_pairs`, a gated `activate_quantize` that rotates, and `project_pairs`. None where those are faster."""
    of_up, of_down = list(map(address_of, up)), list(map(address_of, down))
    biases = tuple(None if each.bias is None else each.bias.dtype for each in (up, down))
    plans = _plan(
        describe_gpu(index.get_device()), index.numel(), up.codes.shape, down.codes.shape, gate, dtype, biases
    )
    if plans is None or (of_up[0] | of_down[0]) % 16:
        return None
    count, N, width = down.codes.shape
    middle, out = (index.new_empty((*index.shape, each), dtype=dtype) for each in (width, N))
    experts, rounding = (index.data_ptr(), count), rounding_fields(None, 0, width)
    of_rows = rows.codes.data_ptr(), rows.scales.data_ptr()
    plans[0](*of_rows, 0, 0, middle.data_ptr(), *of_up, experts=(*experts, index.shape[1]))
    plans[1](middle.data_ptr(), 0, 0, 0, out.data_ptr(), *of_down, rounding=rounding, experts=(*experts, 1))
    return out
