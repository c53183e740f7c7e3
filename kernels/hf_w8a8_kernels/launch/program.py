"""A kernel with everything fixed that the compiler needs, and a launch that costs the host little.

`kernel[grid](...)` inspects and hashes every argument on every call, which takes longer than a small
layer runs. A `Program` states its argument types once and is then launched with plain integers.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from hf_w8a8_kernels.architectures import architecture_of
from hf_w8a8_kernels.launch import driver

_TYPE_NAMES = {
    torch.bool: "u8",
    torch.int8: "i8",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float32: "fp32",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
}
# How scalars are passed. All else is an address.
_FORMATS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}
# Triton appends these parameters to every kernel. Ours use none, so they stay null.
_SCRATCH_POINTERS = ("8x", "8x")

# launch(blocks, *arguments); pointers are passed as addresses.
Launch = Callable[..., None]


class Gpu(NamedTuple):
    """What tile choice and compilation need to know of a device."""

    device_index: int
    capability: int  # 80 for sm_80
    multiprocessors: int
    is_imitated: bool = False  # by a newer GPU, whose driver assembles this one's PTX

    @property
    def shared_bytes(self) -> int:
        return architecture_of(self.capability).shared_bytes

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it ends (programmatic dependent launch)."""
        return self.capability >= 90


weights_are_steady = ContextVar("weights_are_steady", default=0)


@contextlib.contextmanager
def steady_weights(are_steady: bool = True) -> Iterator[None]:
    """For a graph that writes no weights.

    The streaming GEMM reads its weights as soon as it starts. A quantizing kernel therefore lets it start only once
    all before has ended. In here it need not wait, and memory stays busy from one GEMM to the next.
    """
    token = weights_are_steady.set(int(are_steady))
    try:
        yield
    finally:
        weights_are_steady.reset(token)


def capability_of(device: torch.device | int) -> int:
    """Its own, unless the environment names an older one for it to imitate."""
    major, minor = torch.cuda.get_device_capability(device)
    own, asked = 10 * major + minor, os.environ.get("HF_W8A8_CAPABILITY", "").strip()
    if not asked:
        return own
    possible = sorted({str(each) for each in (80, 86, 89, own) if each <= own}, key=int)
    if (number := asked.lower().removeprefix("sm").strip("_").replace(".", "")) not in possible:
        raise ValueError(f"HF_W8A8_CAPABILITY is {asked!r}, but this GPU can only run as {', '.join(possible)}.")
    return int(number)


@functools.cache
def describe_gpu(index: int) -> Gpu:
    about, capability = torch.cuda.get_device_properties(index), capability_of(index)
    return Gpu(index, capability, about.multi_processor_count, capability != 10 * about.major + about.minor)


def pointer_to(dtype: torch.dtype) -> str:
    return "*" + _TYPE_NAMES[dtype]


def element_type(dtype: torch.dtype) -> tl.dtype:
    return tl.dtype(_TYPE_NAMES[dtype].replace("i", "int").replace("u", "uint"))


def address_of(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def multiple_of_16(type_name: str, holds: bool = True) -> str:
    """Promise the compiler that an address or integer is divisible by 16, which allows wide loads."""
    return f"{type_name}:16" if holds else type_name


@dataclass(eq=False)
class Program:
    """`types` covers the kernel's run-time parameters and `constants` the `constexpr` ones after them.

    A parameter whose type is None is None in the kernel, whatever a launch passes in its place.
    """

    kernel: Any
    gpu: Gpu
    types: dict[str, str | None]
    constants: dict[str, Any]
    warps: int
    stages: int = 1
    max_registers: int | None = None

    def compile(self) -> CompiledKernel:
        """Build the binary. Needs no GPU."""
        names = self.kernel.arg_names
        types = {name: kind for name, kind in self.types.items() if kind}
        constants = dict.fromkeys(name for name in self.types if name not in types) | self.constants
        signature = {name: types.get(name, "constexpr").removesuffix(":16") for name in names}
        hints = {(names.index(name),): [["tt.divisibility", 16]] for name in types if types[name].endswith(":16")}
        options = {
            "num_warps": self.warps,
            "num_stages": self.stages,
            "maxnreg": self.max_registers,
            "launch_pdl": self.gpu.overlaps_launches,
            # A fused multiply-add rounds once where the torch definitions round twice.
            "enable_fp_fusion": False,
        }
        source = ASTSource(self.kernel, signature, constants, hints)
        return triton.compile(source, target=GPUTarget("cuda", self.gpu.capability, 32), options=options)

    @functools.cached_property
    def launch(self) -> Launch:
        """Queues the kernel on its GPU's current stream. The first use compiles and loads it."""
        binary, gpu = self.compile(), self.gpu
        about = binary.metadata
        if about.global_scratch_size or about.profile_scratch_size:
            raise RuntimeError(f"Triton wants scratch memory for {about.name}. Turn its instrumentation off.")
        formats = [_FORMATS.get(kind.removesuffix(":16"), "Q") for kind in self.types.values() if kind]
        shared, is_present = about.shared, tuple(self.types.values())
        placing = gpu.device_index, 32 * about.num_warps, shared, gpu.overlaps_launches
        code = binary.asm["ptx"].encode() if gpu.is_imitated else binary.kernel
        run = driver.load(code, about.name, *placing, [*formats, *_SCRATCH_POINTERS])

        def launch(blocks: int, *arguments: object) -> None:
            run(blocks, shared, *compress(arguments, is_present))

        return launch
