"""Builds and launches `step_attention.cu`."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from hf_w8a8_kernels.attention.kv_cache import Heads
from hf_w8a8_kernels.attention.rope import RopeForm
from hf_w8a8_kernels.launch.cuda_source import assemble, type_name
from hf_w8a8_kernels.launch.program import Gpu, describe_gpu
from hf_w8a8_kernels.operands import HeadLayout
from hf_w8a8_kernels.tiles import Cluster, choose_cluster


def _shared_bytes(cluster: Cluster, group: int, size: int) -> int:
    return (cluster.warps * (4 * size + 24) + 6 * size) * group + 2 * size * (group + 2) + 32


@functools.cache
def step_program(
    gpu: Gpu,
    cluster: Cluster,
    heads: Heads,
    layout: HeadLayout,
    rope: RopeForm,
    is_capped: bool = False,
    sinks: torch.dtype | None = None,
) -> Any:
    from hf_w8a8_kernels.launch.cuda_program import CudaProgram

    group, pairs = layout.heads // layout.kv_heads, rope.pairs or "neighbours"
    constants = {
        "CLUSTER": cluster.blocks,
        "WARPS": cluster.warps,
        "SHARED_BYTES": _shared_bytes(cluster, group, heads.size),
        "KV_HEADS": layout.kv_heads,
        "GROUP": group,
        "SIZE": heads.size,
        "INTERLEAVED": layout.interleaved,
        "GATED": layout.gated,
        "ANGLES": rope.channels,
        "APART": 1 if pairs.startswith("neighbours") else rope.channels // (4 if pairs == "quarters" else 2),
        "COMPACT": pairs.endswith("compact"),
        "ANGLE_STRIDE": rope.channels // (2 if pairs == "halves_compact" else 1),
        "HAS_NORM": rope.norm is not None,
        "PLUS_ONE": rope.norm == "rms_plus_one",
        "IS_CAPPED": is_capped,
        "HAS_SINKS": sinks is not None,
    }
    types = {"T": heads.dtype, "Angle": rope.dtype or heads.dtype, "Sink": sinks or heads.dtype}
    generated = [f"typedef {type_name(dtype)} {name};" for name, dtype in types.items()]
    source = assemble(constants, generated, "launch/hopper.cuh", "attention/step_attention.cu")
    return CudaProgram(
        "step_attention", source, gpu, 32 * cluster.warps, maps=0, fields="9q 7qf4x 4q2f", cluster=cluster.blocks
    )


@functools.lru_cache(maxsize=1024)
def plan_step(gpu: Gpu, batch: int, heads: Heads, layout: HeadLayout, *kinds: Any) -> Callable[..., None] | None:
    """A launch that takes the fields of the kernel's `Cache`, `Token` and `Options`. None where Triton's serves."""
    group, all_heads = layout.heads // layout.kv_heads, batch * layout.kv_heads
    cluster = choose_cluster(gpu, all_heads, heads.size, heads.dtype.itemsize)
    if cluster is None or heads.int8 or group > 8:
        return None
    launch = step_program(gpu, cluster, heads, layout, *kinds).launch
    return functools.partial(launch, all_heads * cluster.blocks, _shared_bytes(cluster, group, heads.size))


def short_cache(device: torch.device, all_heads: int, size: int, dtype: torch.dtype) -> int:
    """Up to how many tokens a float cache counts as short, for `Fresh`. 0 where that would change nothing."""
    cluster = choose_cluster(describe_gpu(device.index), all_heads, size, dtype.itemsize)
    return cluster.tokens if cluster else 0
