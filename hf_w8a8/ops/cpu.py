"""The CPU's fast backends: our extension for x86-64, and oneDNN's INT8 product where that is not built."""

import contextlib
import functools
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch

from hf_w8a8.ops import reference
from hf_w8a8.ops.blocks import ACTIVATIONS, NORM_KINDS, TorchBlocks
from hf_w8a8_kernels.operands import ClampedGate, Norm, Quantized, Weights

EXTENSION_IS_BUILT = importlib.util.find_spec("hf_w8a8.ops._x86") is not None
if EXTENSION_IS_BUILT:
    from hf_w8a8.ops import _x86

GRAPHED_ROWS = 128  # up to here, Python takes long enough beside the kernels for a graph to pay

_AVX2, _AVX512 = ("avx2", "fma3"), ("avx512_f", "avx512_bw", "avx512_dq", "avx512_vl")
# What each needs of the processor, in the extension's order. Of those that a processor has, the last is the fastest.
_NEEDS = {
    "AVX2": _AVX2,
    "AVX-VNNI": (*_AVX2, "avx_vnni"),
    "AVX-512": _AVX512,
    "AVX-512 VNNI": (*_AVX512, "avx512_vnni"),
    "AMX": (*_AVX512, "avx512_vnni", "amx_int8"),
}
_STEPS = {name: number for number, name in enumerate((*NORM_KINDS, *ACTIVATIONS), 1)}
_recorded: ContextVar[list[Callable[[], object]] | None] = ContextVar("recorded", default=None)


@contextlib.contextmanager
def recording(steps: list[Callable[[], object]]) -> Iterator[None]:
    """Each call of a kernel is also added to `steps`, since torch does not see it."""
    token = _recorded.set(steps)
    try:
        yield
    finally:
        _recorded.reset(token)


def has(*features: str) -> bool:
    return all(map(torch.cpu.get_capabilities().get, features))


def instruction_sets() -> list[str]:
    """Those that the extension can run here, the fastest last."""
    usable = (name for name, needs in _NEEDS.items() if EXTENSION_IS_BUILT and has(*needs))
    return [name for name in usable if _x86.enable(list(_NEEDS).index(name))]


def has_exact_onednn_product() -> bool:
    """Without VNNI, `torch._int_mm` is 30 times slower than float32, or saturates if oneDNN is held to AVX2."""
    if not (has("avx512_vnni") and torch.backends.mkldnn.is_available()):
        return False
    codes = torch.tensor([127, -127] * 16, dtype=torch.int8, device="cpu")[:, None].repeat(1, 256)
    weight = codes.clamp_max(0) // 127 + codes  # 127 and -128
    return torch.equal(torch._int_mm(codes, weight.T).long(), codes.long() @ weight.long().T)


def matmul_onednn(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    if min(weight.shape) < 2:  # such a side has ambiguous strides
        return reference.matmul(codes, scales, weight, weight_scale, bias, dtype)
    total = torch._int_mm(codes.view(scales.numel(), weight.shape[1]), weight.T)
    return reference.scale_product(total, scales, weight_scale, bias, dtype)


class X86Blocks(TorchBlocks):
    """The extension's kernels for one set of `instructions`.

    The kernels work in float32. A step that rounds to 16 bits is left to torch.
    """

    def __init__(self, instructions: str) -> None:
        super().__init__(self.quantize_rows, self.matmul)
        self._set = list(_NEEDS).index(instructions)

    def _run(self, kernel: Callable[..., None], *operands: Any) -> None:
        if (steps := _recorded.get()) is not None:
            steps.append(functools.partial(self._run, kernel, *operands))
        kernel(self._set, torch.get_num_threads(), *operands)

    def quantize_rows(
        self,
        x: torch.Tensor,
        rotate: bool,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if x.dtype is not torch.float32:
            x, divisor = reference.smooth(x, divisor).float(), None
        return self._round(x, rotate, divisor, static_scale)[:2]

    def norm_quantize(
        self,
        x: torch.Tensor,
        norm: Norm,
        rotate: bool,
        keep_floats: bool = False,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> Quantized:
        if not x.dtype is norm.weight.dtype is torch.float32:
            return super().norm_quantize(x, norm, rotate, keep_floats, divisor, static_scale)
        rest = norm.weight.data_ptr(), _address(norm.bias), norm.eps
        return self._round(x, rotate, divisor, static_scale, _STEPS[norm.kind], keep_floats, False, *rest)

    def normalize(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        if not x.dtype is norm.weight.dtype is torch.float32:
            return super().normalize(x, norm)
        x, out, K = x.contiguous(), x.new_empty(x.shape), x.shape[-1]
        of_norm = _STEPS[norm.kind], out.data_ptr(), False, norm.weight.data_ptr(), _address(norm.bias), norm.eps
        self._run(_x86.quantize_rows, x.data_ptr(), 0, 0, 0, 0, x.shape[:-1].numel(), K, K, False, *of_norm)
        return out

    def activate_quantize(
        self,
        x: torch.Tensor,
        function: str | ClampedGate,
        gated: bool,
        rotate: bool,
        keep_floats: bool = False,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> Quantized:
        if x.dtype is not torch.float32 or not isinstance(function, str):
            return super().activate_quantize(x, function, gated, rotate, keep_floats, divisor, static_scale)
        return self._round(x, rotate, divisor, static_scale, _STEPS[function], keep_floats, gated)

    def _round(
        self,
        x: torch.Tensor,
        rotate: bool,
        divisor: torch.Tensor | None,
        static_scale: torch.Tensor | None,
        step: int = 0,
        keep_floats: bool = False,
        gated: bool = False,
        *of_norm: Any,
    ) -> Quantized:
        x, (*leading, K) = x.contiguous(), x.shape
        width = reference.stored_width(K := K // (1 + gated), rotate)
        codes, scales = x.new_empty(*leading, width, dtype=torch.int8), x.new_empty(*leading, 1)
        floats = x.new_empty(*leading, K) if keep_floats else None
        addresses = x.data_ptr(), _address(divisor), _address(static_scale), codes.data_ptr(), scales.data_ptr()
        first = step, _address(floats), gated, *of_norm
        self._run(_x86.quantize_rows, *addresses, scales.numel(), K, width, rotate, *first)
        return Quantized(codes, scales, floats)

    def attend(
        self,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        bias: torch.Tensor | None,
        scaling: float,
        is_causal: bool,
    ) -> torch.Tensor:
        """As `CpuAttention`."""
        (batch, heads, tokens, size), (_, kv_heads, length, _) = queries.shape, keys.shape
        added = (None if each is None else each.expand(batch, heads, tokens, length) for each in (mask, bias))
        held = [
            each if each is None or each.stride(3) == 1 else each.contiguous()
            for each in (queries, keys, values, *added)
        ]
        located = [(0, 0, 0, 0) if each is None else (each.data_ptr(), *each.stride()[:3]) for each in held]
        out = queries.new_empty(batch, tokens, heads * size)
        operands = *located, out.data_ptr(), scaling, batch, heads, kv_heads, tokens, length, size, is_causal
        self._run(_x86.attend, *operands)
        return out

    def matmul(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
    ) -> torch.Tensor:
        return self.project(codes, scales, [Weights(weight, weight_scale, bias)], dtype)

    def _products(
        self,
        codes: torch.Tensor,
        scales: torch.Tensor,
        parts: Sequence[Weights],
        dtype: torch.dtype,
        addend: torch.Tensor | None,
    ) -> torch.Tensor:
        (*leading, K), M, codes = codes.shape, scales.numel(), codes.contiguous()
        layers, held, width = [], [], 0
        for weight, weight_scale, bias in parts:
            held.append(bias := bias if bias is None or bias.dtype is torch.float32 else bias.float())
            layers.append((weight.data_ptr(), weight_scale.data_ptr(), _address(bias), weight.shape[0]))
            width += weight.shape[0]
        out = scales.new_empty(*leading, width)
        is_whole = dtype is torch.float32 and (addend is None or _is_like(addend, out))
        addresses = codes.data_ptr(), scales.data_ptr(), _address(addend if is_whole else None), out.data_ptr()
        self._run(_x86.matmul, *addresses, M, K, *layers)
        if is_whole:
            return out
        return out.to(dtype) if addend is None else out.to(dtype).add_(addend)


def _is_like(addend: torch.Tensor, out: torch.Tensor) -> bool:
    return addend.shape == out.shape and addend.dtype is out.dtype and addend.is_contiguous()


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
