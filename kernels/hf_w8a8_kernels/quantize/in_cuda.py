"""Builds and launches `rows.cu`, for 16-bit rows that rotate and get their own scales. Triton serves the rest."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hf_w8a8_kernels.launch.cuda_source import assemble, type_name
from hf_w8a8_kernels.launch.program import Gpu, address_of, describe_gpu, weights_are_steady
from hf_w8a8_kernels.operands import Norm, Quantized
from hf_w8a8_kernels.tiles import choose_row_shape, holds_row

ROUNDING_FIELDS = "3Q2qd"  # `Rounding` in row.cuh
_ROOMS = 2 * 320


class RowForm(NamedTuple):
    """What a `RowRounder` is compiled for. Each thread holds `runs` runs of the row."""

    runs: int
    dtype: torch.dtype
    norm: str | None = None
    has_offsets: bool = False
    has_divisor: bool = False

    def resident_blocks(self, warps: int) -> int:
        """On one multiprocessor. A norm's weights beside a divisor take more registers."""
        return max((12 if self.norm and self.has_divisor and self.runs == 4 else 16) // warps, 1)

    def definitions(self) -> tuple[dict[str, int], list[str]]:
        constants = {"RUNS": self.runs, "HAS_OFFSETS": self.has_offsets, "HAS_DIVISOR": self.has_divisor}
        return constants, [f"typedef {type_name(self.dtype)} Input;", f"#define NORM Norm::{self.norm or 'none'}"]


def rounding_fields(norm: Norm | None, divisor: int, width: int) -> tuple[float, ...]:
    gains, offsets, eps = (norm.weight.data_ptr(), address_of(norm.bias), norm.eps) if norm else (0, 0, 0.0)
    return gains, offsets, divisor, width, weights_are_steady.get(), eps


@functools.cache
def rows_program(gpu: Gpu, warps: int, form: RowForm, activation: str | None, keeps_floats: bool, rounds: bool) -> Any:
    from hf_w8a8_kernels.launch.cuda_program import CudaProgram

    constants, generated = form.definitions()
    constants |= {
        "WARPS": warps,
        "RESIDENT": form.resident_blocks(warps),
        "KEEPS_FLOATS": keeps_floats,
        "ROUNDS": rounds,
    }
    generated.append(f"constexpr Gate ACTIVATION = Gate::{activation or 'none'};")
    source = assemble(constants, generated, "quantize/row.cuh", "quantize/rows.cu")
    return CudaProgram("quantize_rows", source, gpu, 32 * warps, maps=0, fields=f"4Qq {ROUNDING_FIELDS}")


@functools.lru_cache(maxsize=4096)
def plan_rows(
    gpu: Gpu,
    M: int,
    K: int,
    dtype: torch.dtype,
    norm: str | None = None,
    has_offsets: bool = False,
    has_divisor: bool = False,
    activation: str | None = None,
    keeps_floats: bool = False,
    rounds: bool = True,
) -> Callable[..., None] | None:
    """A launch that takes the fields of the kernel's `Rows` and `Rounding`, or None for rows that it cannot hold."""
    if not (M and holds_row(gpu, K, dtype.itemsize, norm is not None or has_divisor)):
        return None
    warps, runs = choose_row_shape(gpu, M, K)
    form = RowForm(runs, dtype, norm, has_offsets, has_divisor)
    launch = rows_program(gpu, warps, form, activation, keeps_floats, rounds).launch
    return functools.partial(launch, min(M, form.resident_blocks(warps) * gpu.multiprocessors), _ROOMS)


def quantized_in_cuda(
    x: torch.Tensor,
    norm: Norm | None,
    activation: str | None,
    keep_floats: bool,
    divisor: torch.Tensor | None,
    rounds: bool = True,
) -> Quantized | None:
    """`x` is contiguous. Unless it `rounds`, the result has only its floats."""
    (*leading, K), of_divisor = x.shape, address_of(divisor)
    kinds = (norm.kind, norm.bias is not None) if norm else (None, False)
    M, gpu = x.numel() // max(K, 1), describe_gpu(x.get_device())
    launch = plan_rows(gpu, M, K, x.dtype, *kinds, of_divisor != 0, activation, keep_floats, rounds)
    if launch is None or (x.data_ptr() | of_divisor) % 16:
        return None
    floats = x.new_empty(x.shape) if keep_floats else None
    codes = x.new_empty((*leading, K + -K % 64), dtype=torch.int8) if rounds else x
    scales = x.new_empty((*leading, 1), dtype=torch.float32) if rounds else x
    of_rows = x.data_ptr(), codes.data_ptr(), scales.data_ptr(), address_of(floats), M
    launch(*of_rows, *rounding_fields(norm, of_divisor, K))
    return Quantized(codes, scales, floats)
