"""A kernel in CUDA C++, compiled by the NVRTC that comes with torch and launched through the driver."""

import array
import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from cuda.bindings import driver, nvrtc
from triton.runtime.cache import get_cache_manager

from hf_w8a8_kernels.program import Gpu, Launch

SHARED_BYTES = 227 * 1024
_SWIZZLES = {
    64: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_64B,
    128: driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
}
_ELEMENTS = {
    1: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    2: driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
}


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"CUDA reports {returned[0].name}.")
    return returned[-1]


@functools.cache
def _context_of(gpu: Gpu) -> Any:
    """torch's own. A thread that has only reused cached memory has none yet, so each call brings it along."""
    return _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(gpu.device_index))))


def _call_on(context: Any, function: Any, *arguments: Any) -> Any:
    driver.cuCtxPushCurrent(context)
    try:
        return _checked(function(*arguments))
    finally:
        driver.cuCtxPopCurrent()


@functools.lru_cache(maxsize=8192)
def tensor_map(
    gpu: Gpu, address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, box: tuple[int, int]
) -> Any:
    """What TMA needs to move boxes of the last two axes. `strides` leaves out the last, which is 1.

    In shared memory, a box is swizzled across its width.
    """
    return _call_on(
        _context_of(gpu),
        driver.cuTensorMapEncodeTiled,
        _ELEMENTS[itemsize],
        len(shape),
        address,
        [driver.cuuint64_t(length) for length in reversed(shape)],
        [driver.cuuint64_t(stride * itemsize) for stride in reversed(strides)],
        [driver.cuuint32_t(length) for length in (box[1], box[0], 1, 1)[: len(shape)]],
        [driver.cuuint32_t(1)] * len(shape),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[box[1] * itemsize],
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


@dataclass(eq=False)
class CudaProgram:
    """The kernel's parameters are tensor maps, and then one struct of 64-bit fields."""

    name: str
    source: str
    gpu: Gpu
    threads: int

    def compile(self, *options: str) -> tuple[bytes, str]:
        """The binary and the compiler's log. Needs no GPU."""
        # A fused multiply-add rounds once where the torch definitions round twice.
        options += f"-arch=sm_{self.gpu.capability}a", "-std=c++17", "-default-device", "-fmad=false"
        program = _checked(nvrtc.nvrtcCreateProgram(self.source.encode(), f"{self.name}.cu".encode(), 0, [], []))
        try:
            (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            if failure:
                raise RuntimeError(f"NVRTC cannot compile {self.name}:\n{log.decode()}")
            binary = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
            nvrtc.nvrtcGetCUBIN(program, binary)
            return bytes(binary), log.decode()
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def binary(self) -> bytes:
        """Kept in Triton's cache on disk."""
        key = repr((self.source, self.gpu.capability, nvrtc.nvrtcVersion()[1:]))
        cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), f"{self.name}.cubin"
        return Path(cache.get_file(name) or cache.put(self.compile()[0], name)).read_bytes()

    @functools.cached_property
    def launch(self) -> Launch:
        """`launch(blocks, shared_bytes, maps, fields)` queues the kernel on its GPU's current stream."""
        context, index = _context_of(self.gpu), self.gpu.device_index
        module = _call_on(context, driver.cuModuleLoadData, self.binary())
        function = _call_on(context, driver.cuModuleGetFunction, module, self.name.encode())
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call_on(context, driver.cuFuncSetAttribute, function, limit, SHARED_BYTES)
        carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _call_on(context, driver.cuFuncSetAttribute, function, carveout, 100)  # or no other kernel fits beside it
        current_stream = triton.runtime.driver.active.get_current_stream

        def launch(blocks: int, shared_bytes: int, maps: list[Any], fields: list[int]) -> None:
            struct = array.array("q", fields)
            parameters = array.array("q", [*(item.getPtr() for item in maps), struct.buffer_info()[0]])
            config = _configure(blocks, self.threads, shared_bytes, current_stream(index))
            _call_on(context, driver.cuLaunchKernelEx, config, function, parameters.buffer_info()[0], 0)

        return launch


@functools.lru_cache(maxsize=1024)
def _configure(blocks: int, threads: int, shared_bytes: int, stream: int) -> Any:
    overlap = driver.CUlaunchAttribute()
    overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = shared_bytes, stream, [overlap], 1
    return config
