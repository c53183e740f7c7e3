"""Which code runs a quantized layer on a device. This is the only module that imports the GPU kernels."""

import functools
import importlib.util
from typing import NamedTuple, cast

import torch

from hf_w8a8.fallback import describe_error, logger
from hf_w8a8.ops import cpu, reference
from hf_w8a8.ops.blocks import TorchBlocks
from hf_w8a8.ops.experts import TorchExperts
from hf_w8a8.ops.protocols import (
    BlockOps,
    CausalAttention,
    CpuAttention,
    ExpertOps,
    Kernels,
    Linear,
    Matmul,
    QuantizeRows,
)


class Backend(NamedTuple):
    name: str
    linear: Linear
    blocks: BlockOps
    experts: ExpertOps
    why_slower: str | None = None
    kernels: Kernels | None = None
    attend_causally: CausalAttention | None = None  # on Hopper alone
    attend_on_cpu: CpuAttention | None = None  # a backend that has it also has kernels for norms and activations

    def __str__(self) -> str:
        return f"{self.name} ({self.why_slower})" if self.why_slower else self.name


@functools.cache
def backend_for(device: torch.device) -> Backend:
    """The fastest right backend. One that falls short of a fast path is logged, once for each device."""
    if device.type == "cuda":
        backend = _cuda_backend(device)
    elif device.type == "cpu":
        backend = _cpu_backend()
    else:
        backend = _torch_backend(f"there are no kernels for {device.type} devices")
    if backend.why_slower:
        logger.warning("hf_w8a8: INT8 layers on %s take a slower path: %s.", device, backend)
    return backend


def kernels_for(device: torch.device) -> Kernels:
    """For a device that is known to have them."""
    return cast(Kernels, backend_for(device).kernels)


def in_two_steps(quantize_rows: QuantizeRows, matmul: Matmul) -> Linear:
    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
        rotate: bool,
        divisor: torch.Tensor | None = None,
        static_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return matmul(*quantize_rows(x, rotate, divisor, static_scale), weight, weight_scale, bias, x.dtype)

    return linear


def kernel_backend(name: str, why_slower: str | None = None, attend_causally: CausalAttention | None = None) -> Backend:
    from hf_w8a8_kernels import backend as kernels

    return Backend(name, kernels.linear, kernels, kernels, why_slower, kernels, attend_causally)


def _stepwise_backend(name: str, quantize_rows: QuantizeRows, matmul: Matmul, why_slower: str | None = None) -> Backend:
    linear = in_two_steps(quantize_rows, matmul)
    return Backend(name, linear, TorchBlocks(quantize_rows, matmul), TorchExperts(matmul), why_slower)


def _torch_backend(why: str) -> Backend:
    return _stepwise_backend("plain torch", reference.quantize_rows, reference.matmul, why)


def _cuda_backend(device: torch.device) -> Backend:
    if torch.version.hip:
        return _torch_backend("the kernels are for NVIDIA GPUs")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return _torch_backend(f"the kernels need sm_80 or newer, and this GPU is sm_{major}{minor}")
    if importlib.util.find_spec("triton") is None:
        return _torch_backend("Triton is not installed")

    from hf_w8a8_kernels.launch.program import capability_of

    capability, own = capability_of(device), 10 * major + minor
    name = f"kernels for sm_{capability}" + f", imitated by sm_{own}" * (capability != own)
    try:
        return _checked_kernel_backend(device, capability, name)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # of Triton, its assembler, its cache on disk or the driver
        return _torch_backend(f"the kernels fail here ({describe_error(error)})")


def _checked_kernel_backend(device: torch.device, capability: int, name: str) -> Backend:
    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.launch import self_test

    self_test.check_kernels(device)
    if not tiles.has_nvrtc(capability):
        return kernel_backend(name, "the fastest kernels need the package cuda-bindings, and an NVRTC for this GPU")
    if capability != 90:
        return kernel_backend(name)

    from hf_w8a8_kernels.attention.causal import attend_causally

    return kernel_backend(name, None, attend_causally)


def _x86_backend(instructions: str) -> Backend:
    blocks, name = cpu.X86Blocks(instructions), f"{instructions} kernels"
    linear = in_two_steps(blocks.quantize_rows, blocks.matmul)
    return Backend(name, linear, blocks, TorchExperts(blocks.matmul), attend_on_cpu=blocks.attend)


def _cpu_backend() -> Backend:
    if not cpu.has("avx2", "fma3"):
        return _torch_backend("the CPU kernels need an x86-64 processor with AVX2")
    if usable := cpu.instruction_sets():
        return _x86_backend(usable[-1])
    not_built = "the C extension is not built: reinstall where a C compiler with OpenMP is present"
    if cpu.has_exact_onednn_product():
        return _stepwise_backend("oneDNN's product", reference.quantize_rows, cpu.matmul_onednn, not_built)
    return _torch_backend(not_built)
