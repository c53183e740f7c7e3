"""Which code runs a quantized layer on a device. This is the only module that imports the GPU kernels."""

import functools
import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast

import torch

from hf_w8a8.fallback import describe_error, logger
from hf_w8a8.ops import blocks, cpu, reference
from hf_w8a8.ops.experts import ExpertOps, from_matmul


class CacheKernels(NamedTuple):
    """They find a KV cache by its addresses. A route that has them also takes those in its `rotary`."""

    center_of: Callable[[torch.Tensor], torch.Tensor]
    write: Callable[..., None]
    attend: Callable[..., torch.Tensor]
    attend_codes: Callable[..., torch.Tensor]
    attend_packed: Callable[..., torch.Tensor]
    attend_paged: Callable[..., torch.Tensor]
    steady_weights: Callable[[], AbstractContextManager[None]]
    attend_causally: Callable[..., torch.Tensor] | None  # on Hopper alone


class Route(NamedTuple):
    """`linear(x, weight, weight_scale, bias, rotate, divisor, static_scale)` takes dense tensors that were checked."""

    name: str
    linear: Callable[..., torch.Tensor]
    blocks: blocks.BlockOps
    experts: ExpertOps
    why_slower: str | None = None
    cache: CacheKernels | None = None

    def __str__(self) -> str:
        return f"{self.name} ({self.why_slower})" if self.why_slower else self.name


@functools.cache
def route_for(device: torch.device) -> Route:
    """The fastest right route. One that falls short of a fast path is logged, once for each device."""
    if device.type == "cuda":
        route = _cuda_route(device)
    elif device.type == "cpu":
        route = _cpu_route()
    else:
        route = _torch_route(f"there are no kernels for {device.type} devices")
    if route.why_slower:
        logger.warning("hf_w8a8: INT8 layers on %s take a slower path: %s.", device, route)
    return route


def cache_kernels(device: torch.device) -> CacheKernels:
    """For a device that is known to have them."""
    return cast(CacheKernels, route_for(device).cache)


def in_two_steps(quantize_rows: Callable[..., Any], matmul: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """A route's `linear`, from functions with the signatures of their namesakes in `reference`."""

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        weight_scale: torch.Tensor,
        bias: torch.Tensor | None,
        rotate: bool,
        *calibrated: torch.Tensor | None,
    ) -> torch.Tensor:
        return matmul(*quantize_rows(x, rotate, *calibrated), weight, weight_scale, bias, x.dtype)

    return linear


def kernel_route(name: str, why_slower: str | None = None, attend_causally: Callable[..., Any] | None = None) -> Route:
    from hf_w8a8_kernels.attention import decode, kv_cache, rope
    from hf_w8a8_kernels.attention.encoder_qk import norm_in_place, turn_in_place
    from hf_w8a8_kernels.attention.int8 import attend_codes
    from hf_w8a8_kernels.attention.paged import attend_paged
    from hf_w8a8_kernels.attention.varlen_causal import attend_packed
    from hf_w8a8_kernels.attention.varlen_encoder import attend_in_segments
    from hf_w8a8_kernels.gemm import linear, low_rank
    from hf_w8a8_kernels.gemm import plan as gemm
    from hf_w8a8_kernels.launch.program import steady_weights
    from hf_w8a8_kernels.moe.grouped_gemm import project_pairs
    from hf_w8a8_kernels.moe.routing import choose_experts, group_pairs, weighted_sum
    from hf_w8a8_kernels.quantize import activation, norm
    from hf_w8a8_kernels.quantize import rows as quantize

    producers = quantize.quantize_rows, norm.norm_quantize, activation.activate_quantize
    of_decoders = low_rank.add_low_rank, norm.norm_add, rope.rotary
    of_encoders = norm_in_place, turn_in_place, attend_in_segments
    operations = blocks.BlockOps(*producers, gemm.project, gemm.project_to_codes, *of_decoders, *of_encoders)
    attentions = decode.attend, attend_codes, attend_packed, attend_paged
    of_caches = CacheKernels(kv_cache.center_of, kv_cache.write, *attentions, steady_weights, attend_causally)
    of_experts = ExpertOps(group_pairs, project_pairs, weighted_sum, choose_experts)
    return Route(name, linear.linear, operations, of_experts, why_slower, of_caches)


def _stepwise_route(
    name: str, quantize_rows: Callable[..., Any], matmul: Callable[..., torch.Tensor], why_slower: str | None = None
) -> Route:
    operations = blocks.from_steps(quantize_rows, matmul), from_matmul(matmul)
    return Route(name, in_two_steps(quantize_rows, matmul), *operations, why_slower)


def _torch_route(why: str) -> Route:
    return _stepwise_route("plain torch", reference.quantize_rows, reference.matmul, why)


def _cuda_route(device: torch.device) -> Route:
    if torch.version.hip:
        return _torch_route("the kernels are for NVIDIA GPUs")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return _torch_route(f"the kernels need sm_80 or newer, and this GPU is sm_{major}{minor}")
    if importlib.util.find_spec("triton") is None:
        return _torch_route("Triton is not installed")

    try:
        return _checked_kernel_route(device, major, f"Triton kernels for sm_{major}{minor}")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # of Triton, its assembler, its cache on disk or the driver
        return _torch_route(f"the kernels fail here ({describe_error(error)})")


def _checked_kernel_route(device: torch.device, major: int, name: str) -> Route:
    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.launch import self_test

    self_test.check_kernels(device)
    if major != 9:
        return kernel_route(name)
    if not tiles.has_nvrtc():
        return kernel_route(name, "Hopper's own kernels need NVRTC and the package cuda-bindings")

    from hf_w8a8_kernels.attention.causal import attend_causally

    return kernel_route(name, None, attend_causally)


def _cpu_route() -> Route:
    if not cpu.has_avx2():
        return _torch_route("the CPU kernels need an x86-64 processor with AVX2")
    not_built = "the C extension is not built: reinstall where a C compiler with OpenMP is present"
    if cpu.has_exact_vnni_product():
        if cpu.EXTENSION_IS_BUILT:
            return _stepwise_route("AVX2 kernels and oneDNN's VNNI product", cpu.quantize_rows, cpu.matmul_vnni)
        return _stepwise_route("oneDNN's VNNI product", reference.quantize_rows, cpu.matmul_vnni, not_built)
    if cpu.EXTENSION_IS_BUILT:
        return _stepwise_route("AVX2 kernels", cpu.quantize_rows, cpu.matmul_avx2)
    return _torch_route(not_built)
