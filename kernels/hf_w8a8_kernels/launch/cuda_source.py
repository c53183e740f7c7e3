"""Puts the source of a CUDA kernel together from the package's C++ files and what C++ cannot spell briefly."""

from collections.abc import Iterable
from importlib.resources import files

import torch

_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def assemble(constants: dict[str, int], generated: Iterable[str], *names: str) -> str:
    common = "launch/instructions.cuh", "quantize/activation.cuh"
    texts = [(files("hf_w8a8_kernels") / name).read_text("utf-8") for name in (*common, *names)]
    defined = [f"constexpr int {name} = {int(value)};" for name, value in constants.items()]
    return "\n".join([*texts[: len(common)], *defined, *generated, *texts[len(common) :]])


def product_from_shared(width: int, dtype: torch.dtype) -> str:
    """`multiply(sums, left, right, accumulate)`: 64 rows by `width` rows, 32 bytes deep."""
    first, options = width // 2, "" if dtype is torch.int8 else ", 1, 1, 0, 0"
    inputs = '"l"(left), "l"(right), "r"(accumulate)'
    return _product(width, dtype, "u64 left, u64 right, int accumulate", f"%{first}, %{first + 1}", 2, options, inputs)


def product_from_registers(width: int, dtype: torch.dtype) -> str:
    """`multiply(sums, left, right)` adds 64 x 16 floats in registers times 16 rows of `width`."""
    first = width // 2
    operands = f"{{{_places(first, 4)}}}, %{first + 4}"
    inputs = '"r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(1)'
    return _product(width, dtype, "const u32* left, u64 right", operands, 5, ", 1, 1, 1", inputs)


def _places(first: int, count: int) -> str:
    return ", ".join(f"%{first + index}" for index in range(count))


def _product(
    width: int, dtype: torch.dtype, parameters: str, operands: str, flag: int, options: str, inputs: str
) -> str:
    """The instruction names each of a thread's sums. Input number `flag` says whether it adds to them."""
    count = width // 2
    if dtype is torch.int8:
        kind, constraint, form = "int", "+r", "k32.s32.s8.s8"
    else:
        kind, constraint, form = "float", "+f", f"k16.f32.{_PTX_TYPES[dtype]}.{_PTX_TYPES[dtype]}"
    sums = ", ".join(f'"{constraint}"(sums[{index}])' for index in range(count))
    return f"""
    DEVICE void multiply({kind} (&sums)[{count}], {parameters}) {{
      asm volatile("{{.reg .pred add; setp.ne.b32 add, %{count + flag}, 0;"
                   "wgmma.mma_async.sync.aligned.m64n{width}{form} {{{_places(0, count)}}}, {operands}, add{options};}}"
                   : {sums} : {inputs});
    }}"""
