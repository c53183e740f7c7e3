"""Loads and launches binaries through the CUDA driver.

Triton's own launcher is built by a C compiler at run time, which slim images lack. This one needs only the driver.
"""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from itertools import accumulate
from typing import Any

import torch

TENSOR_MAP = "128s"  # its format for `struct`

# The values of cuda.h.
_MAX_DYNAMIC_SHARED_BYTES, _SHARED_CARVEOUT, _LARGE_CLUSTERS = 8, 9, 14
_SHARED_BYTES_BY_DEFAULT, _PORTABLE_CLUSTER = 48 * 1024, 8
_DATA_TYPES = {1: 0, 2: 1}  # by their size
_SWIZZLES = {64: 2, 128: 3}  # by their width in bytes
_NO_INTERLEAVE, _L2_PROMOTION_128, _ZERO_FILL = 0, 2, 0
# A CUlaunchConfig: blocks, threads, shared bytes, stream, attributes and their number.
_CONFIG = "3I3II4xQQI4x"
# A CUlaunchAttribute that allows programmatic dependent launch.
_OVERLAP = (c_uint64 * 9)(6, 1)


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        raise RuntimeError(f"CUDA reports {name.value.decode() if name.value else f'error {status}'}.")


@functools.cache
def _context_of(index: int) -> c_void_p:
    """The one that torch uses."""
    device, context = c_int(), c_void_p()
    _check(_library().cuInit(0))
    _check(_library().cuDeviceGet(byref(device), index))
    _check(_library().cuDevicePrimaryCtxRetain(byref(context), device))
    return context


@contextlib.contextmanager
def _on_device(index: int) -> Iterator[Any]:
    """The thread may be on another GPU, or on none if it has only reused cached memory."""
    _check(_library().cuCtxPushCurrent_v2(_context_of(index)))
    try:
        yield _library()
    finally:
        _library().cuCtxPopCurrent_v2(byref(c_void_p()))


@functools.lru_cache(maxsize=8192)
def tensor_map(
    index: int, address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, box: tuple[int, int]
) -> bytes:
    """What TMA needs to move boxes of the last two axes. `strides` leaves out the last, which is 1.

    In shared memory, a box is swizzled across its width.
    """
    room, rank = ctypes.create_string_buffer(192), len(shape)
    start = ctypes.addressof(room) + -ctypes.addressof(room) % 64
    layout = (
        (c_uint64 * rank)(*reversed(shape)),
        (c_uint64 * rank)(*(stride * itemsize for stride in reversed(strides))),
        (c_uint32 * rank)(*(box[1], box[0], 1, 1)[:rank]),
        (c_uint32 * rank)(*[1] * rank),
    )
    options = _NO_INTERLEAVE, _SWIZZLES[box[1] * itemsize], _L2_PROMOTION_128, _ZERO_FILL
    with _on_device(index) as cuda:
        tensor = _DATA_TYPES[itemsize], rank, c_void_p(address)
        _check(cuda.cuTensorMapEncodeTiled(c_void_p(start), *tensor, *layout, *options))
    return ctypes.string_at(start, 128)


class _Frame(threading.local):
    """Where each thread lays out its launches of one kernel: the configuration, then the parameters."""

    def __init__(self, formats: Sequence[str]) -> None:
        *starts, size = accumulate(struct.calcsize(f"={form}") for form in (_CONFIG, *formats))
        memory, context = (c_uint64 * (size // 8))(), c_void_p()
        parameters = (c_void_p * len(starts))(*(ctypes.addressof(memory) + start for start in starts))
        self.parts = memory, parameters, context, byref(context)


def load(
    binary: bytes,
    name: str,
    index: int,
    threads: int,
    shared_bytes: int,
    overlaps: bool,
    formats: Sequence[str],
    cluster: int = 1,
) -> Callable[..., None]:
    """`launch(blocks, shared_bytes, *values)`, which queues the kernel on the current stream of GPU `index`.

    `formats` describes each parameter as `struct` does, in a multiple of 8 bytes. `shared_bytes` is the most that a
    launch asks for. A kernel that `overlaps` may start while the one before it ends.
    """
    module, function = c_void_p(), c_void_p()
    with _on_device(index) as cuda:
        _check(cuda.cuModuleLoadData(byref(module), binary))
        _check(cuda.cuModuleGetFunction(byref(function), module, name.encode()))
        if shared_bytes > _SHARED_BYTES_BY_DEFAULT:
            _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
            _check(cuda.cuFuncSetAttribute(function, _SHARED_CARVEOUT, 100))  # or no other kernel fits beside it
        if cluster > _PORTABLE_CLUSTER:
            _check(cuda.cuFuncSetAttribute(function, _LARGE_CLUSTERS, 1))
    frame, fill = _Frame(formats), struct.Struct("".join(("=", _CONFIG, *formats))).pack_into
    own_context, attributes = _context_of(index).value, ctypes.addressof(_OVERLAP)
    find_context, queue = cuda.cuCtxGetCurrent, cuda.cuLaunchKernelEx
    current_stream = torch._C._cuda_getCurrentRawStream  # the public way takes longer than the launch

    def launch(blocks: int, shared: int, *values: object) -> None:
        if not blocks:
            return
        memory, parameters, context, to_context = frame.parts
        fill(memory, 0, blocks, 1, 1, threads, 1, 1, shared, current_stream(index), attributes, overlaps, *values)
        find_context(to_context)
        if context.value == own_context:
            status = queue(memory, function, parameters, None)
        else:
            with _on_device(index):
                status = queue(memory, function, parameters, None)
        if status:
            _check(status)

    return launch
