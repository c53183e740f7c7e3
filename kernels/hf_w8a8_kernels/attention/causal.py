"""Builds and launches `causal_attention.cu`.

One program serves every length, where cuDNN makes a plan for each.
"""

import functools

import torch
from triton import cdiv

from hf_w8a8_kernels.common import with_aligned_rows
from hf_w8a8_kernels.launch.cuda_program import CudaProgram
from hf_w8a8_kernels.launch.cuda_source import assemble, product_from_registers, product_from_shared, type_name
from hf_w8a8_kernels.launch.driver import tensor_map
from hf_w8a8_kernels.launch.program import Gpu, describe_gpu

_TOKENS = 128


@functools.cache
def causal_program(gpu: Gpu, size: int, dtype: torch.dtype) -> CudaProgram:
    generated = (
        product_from_shared(_TOKENS, dtype),
        product_from_registers(size, dtype),
        f"typedef {type_name(dtype)} T;",
    )
    source = assemble({"SIZE": size}, generated, "launch/hopper.cuh", "attention/causal_attention.cu")
    return CudaProgram("causal_attention", source, gpu, threads=384, maps=4, fields="6qd")


def attend_causally(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scaling: float, last_only: bool = False
) -> torch.Tensor:
    """[batch, heads, tokens, size] to [batch, tokens, heads * size]. Keys and values may have fewer heads,
    and a multiple of 128 earlier tokens.

    `scaling` is positive. With `last_only`, the rows before the last may be left unwritten.
    """
    batch, heads, tokens, size = queries.shape
    gpu, out = describe_gpu(queries.get_device()), queries.new_empty((batch, tokens, heads, size))
    located = [with_aligned_rows(tensor) for tensor in (queries, keys, values, out.transpose(1, 2))]
    maps = [
        tensor_map(gpu.device_index, address, tensor.shape, tuple(strides), 2, (rows, 64))
        for (tensor, (address, *strides)), rows in zip(located, (_TOKENS, _TOKENS, _TOKENS, 16), strict=True)
    ]
    tiles = 1 if last_only else cdiv(tokens, _TOKENS)
    fields = tokens, heads, heads // keys.shape[1], batch * heads, tiles, (keys.shape[2] - tokens) // _TOKENS, scaling
    program = causal_program(gpu, size, queries.dtype)
    program.launch(min(batch * heads * tiles, gpu.multiprocessors), gpu.shared_bytes, *maps, *fields)
    return out.flatten(2)
