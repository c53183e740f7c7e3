"""The INT8 GEMM's entry point: picks a kernel for the shape and launches it."""

import functools
import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from hf_w8a8_kernels.architectures import Kind, Tile
from hf_w8a8_kernels.gemm.portable import MAX_PARTS, NO_SCALES, Operands, portable_program
from hf_w8a8_kernels.launch.program import Gpu, address_of, describe_gpu
from hf_w8a8_kernels.operands import Unrounded, Weights
from hf_w8a8_kernels.quantize.in_cuda import RowForm, rounding_fields
from hf_w8a8_kernels.quantize.norm import norm_quantize
from hf_w8a8_kernels.quantize.rows import padded_width, quantize_rows
from hf_w8a8_kernels.tiles import choose_streaming_tile, choose_tile, count_tiles, holds_row, rows_in_whole_rounds

# Rows and columns are 32-bit in the kernels (addresses are 64-bit), with room for a last, partial tile.
MAX_ROWS = 2**30


class Plan(NamedTuple):
    """`run` takes the addresses of codes, scales, factor, addend and output, then each part's three. 0 is none.

    An INT8 output also needs the addresses of three `out_scales`.
    """

    program: Any
    run: Callable[..., None]
    width: int  # of the output


def plan_with_tile(gpu: Gpu, tile: Tile, M: int, widths: tuple[int, ...], operands: Operands) -> Plan:
    if tile.kind is not Kind.PORTABLE:
        from hf_w8a8_kernels.gemm.cuda import plan_in_cuda

        return Plan(*plan_in_cuda(gpu, tile, M, widths, operands))

    *starts, N = accumulate(widths)
    absent, tiles = MAX_PARTS - len(widths), count_tiles(tile, M, N)
    rest = (*[0] * 3 * absent, *starts, *[0] * absent, M, N)
    program = portable_program(gpu, tile, operands)

    def run(*addresses: int, out_scales: Sequence[int] = NO_SCALES) -> None:
        program.launch(tiles, *addresses, *rest, *out_scales)

    return Plan(program, run, N)


@functools.lru_cache(maxsize=4096)
def plan_gemm(
    gpu: Gpu,
    M: int,
    widths: tuple[int, ...],
    K: int,
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    aligned: bool,
    has_addend: bool = False,
    gate: str | None = None,
    factor_dtype: torch.dtype | None = None,
    one_scale: bool = False,
    relu: bool = False,
    divides: bool = False,
    row: RowForm | None = None,
) -> Plan:
    """The plan applies a `gate` only if its kernel can. If it then `divides`, it takes a divisor for a factor."""
    N = sum(widths)
    if max(M, N) > MAX_ROWS:
        raise ValueError(f"The INT8 GEMM takes at most {MAX_ROWS} rows and columns, not {M} x {N}.")
    operands = Operands(K, dtype, bias_dtype, len(widths), has_addend, aligned, N % 16 == 0)
    operands = operands._replace(factor_dtype=factor_dtype, one_scale=one_scale, relu=relu, row=row)
    for_a_row = row and choose_streaming_tile(gpu, M, N, K, rounds=True)
    if gate and N >= 128:
        tile = for_a_row or choose_tile(gpu, M, N + -N % 128, K, aligned, gated=True)
        if tile.can_gate:
            gated = operands._replace(
                even_n=True, gate=gate, half=N // 2, factor_dtype=torch.float32 if divides else None
            )
            return plan_with_tile(gpu, tile, M, widths, gated)
    whole_boxes = all(width % 64 == 0 for width in widths[:-1])
    tile = for_a_row or choose_tile(gpu, M, N, K, aligned, whole_boxes)
    rows = rows_in_whole_rounds(gpu, tile, M, N, K)
    plan = plan_with_tile(gpu, tile, rows, widths, operands)
    if rows == M:
        return plan
    rest = plan_with_tile(gpu, choose_tile(gpu, M - rows, N, K, aligned), M - rows, widths, operands)
    return _one_after_another(plan, rest, rows, operands)


def _one_after_another(first: Plan, rest: Plan, rows: int, operands: Operands) -> Plan:
    """`first` covers that many rows."""
    of_codes, of_scales = rows * operands.K, 0 if operands.one_scale else 4 * rows
    of_out = rows * first.width * operands.dtype.itemsize

    def run(codes: int, scales: int, factor: int, addend: int, out: int, *parts: int, **options: Sequence[int]) -> None:
        first.run(codes, scales, factor, addend, out, *parts, **options)
        rest.run(
            codes + of_codes, scales + of_scales, factor, addend and addend + of_out, out + of_out, *parts, **options
        )

    return first._replace(run=run)


def project(
    codes: torch.Tensor,
    scales: torch.Tensor,
    parts: Sequence[Weights],
    dtype: torch.dtype,
    addend: torch.Tensor | None = None,
    gate: str | None = None,
    factor: torch.Tensor | float | None = None,
    divisor: torch.Tensor | None = None,
) -> torch.Tensor:
    """The `matmul`s with up to three parts side by side, times a `factor` or [N] of them, plus `addend`, in one kernel.

    The parts' biases are all None or all of one dtype. `addend` is like the result, and starts on a 16-byte boundary.
    `gate` names an activation. If the kernel for this shape can, it gives activation(first half) * second half, over
    the float32 `divisor`, padded with zeros to a multiple of 64. The result's width shows that.
    `scales` of shape [1] serves all rows.
    """
    return _launch(codes, scales, parts, dtype, addend, gate, factor, divisor)


def row_form(
    gpu: Gpu, K: int, dtype: torch.dtype, norm: str | None = None, has_offsets: bool = False, has_divisor: bool = False
) -> RowForm | None:
    """None for a row that needs a quantizing kernel."""
    fits = holds_row(gpu, K, dtype.itemsize, norm is not None or has_divisor)
    return RowForm(-(-K // 2048), dtype, norm, has_offsets, has_divisor) if fits else None


def project_row(
    row: Unrounded,
    parts: Sequence[Weights],
    dtype: torch.dtype,
    addend: torch.Tensor | None = None,
    gate: str | None = None,
    factor: torch.Tensor | float | None = None,
    divisor: torch.Tensor | None = None,
) -> torch.Tensor:
    """`project` of what `norm_quantize` or `quantize_rows` would give. Mostly it is one kernel too."""
    x, norm, of_row = row
    kind, has_offsets = (norm.kind, norm.bias is not None) if norm else (None, False)
    form = row_form(describe_gpu(x.get_device()), x.shape[-1], x.dtype, kind, has_offsets, of_row is not None)
    if form is None or any(weight.data_ptr() % 16 for weight, _, _ in parts):
        rounded = norm_quantize(x, norm, True, False, of_row) if norm else quantize_rows(x, True, of_row)
        return _launch(rounded[0], rounded[1], parts, dtype, addend, gate, factor, divisor)
    rounding = rounding_fields(norm, address_of(of_row), x.shape[-1])
    return _launch(x, x, parts, dtype, addend, gate, factor, divisor, row=form, rounding=rounding)


_factors: dict[tuple[float, int, torch.device], torch.Tensor] = {}  # never dropped, since graphs hold their addresses


def _repeated(factor: float, width: int, device: torch.device) -> torch.Tensor:
    if (vector := _factors.get(key := (factor, width, device))) is None:
        vector = torch.full((width,), factor, dtype=torch.float32, device=device)
        # In a capture it is filled only by a replay. Outside, another stream may be the next to read it.
        if vector.is_cuda and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
            _factors[key] = vector
    return vector


def project_to_codes(
    codes: torch.Tensor,
    scales: torch.Tensor,
    parts: Sequence[Weights],
    dtype: torch.dtype,
    out_scales: Sequence[torch.Tensor],
    relu: bool = False,
) -> torch.Tensor:
    """`project` to saturating codes, at a float32 scale [1] for each part. It is not rounded to `dtype` on the way."""
    addresses = [scale.data_ptr() for scale in out_scales] + [0] * (MAX_PARTS - len(parts))
    return _launch(codes, scales, parts, torch.int8, None, None, None, None, relu, out_scales=addresses)


def _launch(
    codes: torch.Tensor,
    scales: torch.Tensor,
    parts: Sequence[Weights],
    dtype: torch.dtype,
    addend: torch.Tensor | None,
    gate: str | None,
    factor: torch.Tensor | float | None,
    divisor: torch.Tensor | None,
    relu: bool = False,
    row: RowForm | None = None,
    **options: Sequence[float],
) -> torch.Tensor:
    """With a `row`, the `codes` are its floats. The `options` are those of the plan's `run`."""
    address = low_bits = codes.data_ptr()
    widths, addresses = [], []
    for weight, weight_scale, bias in parts:
        widths.append(weight.shape[0])
        addresses += [weight.data_ptr(), weight_scale.data_ptr(), address_of(bias)]
        low_bits |= addresses[-3]
    *leading, K = codes.shape
    M, N = math.prod(leading), sum(widths)
    if not (M and N):
        return codes.new_empty((*leading, N), dtype=dtype)
    if factor is not None and not isinstance(factor, torch.Tensor):
        factor = _repeated(factor, N, codes.device)
    K = padded_width(K, row is not None)
    gpu, bias_dtype = describe_gpu(codes.get_device()), None if bias is None else bias.dtype
    epilogue = addend is not None, gate, None if factor is None else factor.dtype, scales.ndim == 1, relu
    plan = plan_gemm(
        gpu, M, tuple(widths), K, dtype, bias_dtype, low_bits % 16 == 0, *epilogue, divisor is not None, row
    )
    out = codes.new_empty((*leading, plan.width), dtype=dtype)
    of_rows = (
        address,
        scales.data_ptr(),
        address_of(factor if divisor is None else divisor),
        address_of(addend),
        out.data_ptr(),
    )
    plan.run(*of_rows, *addresses, **options)
    return out


def matmul(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`(codes @ weight.T) * weight_scale.T * scales + bias`, as `dtype` [..., N].

    int8 codes [..., K] and weight [N, K]; float32 scales [..., 1] and weight_scale [N, 1]; float bias [N].
    The caller sees to it that all of them are contiguous and on one GPU.
    """
    return project(codes, scales, [Weights(weight, weight_scale, bias)], dtype)
