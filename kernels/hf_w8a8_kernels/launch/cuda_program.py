"""A kernel in CUDA C++, compiled by the NVRTC that comes with torch."""

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc
from triton.runtime.cache import get_cache_manager

from hf_w8a8_kernels.launch import driver
from hf_w8a8_kernels.launch.program import Gpu, Launch


def _checked(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise RuntimeError(f"NVRTC reports {returned[0].name}.")
    return returned[-1]


@dataclass(eq=False)
class CudaProgram:
    """The kernel's parameters are tensor maps, and then structs. `fields` has a format of `struct` for each."""

    name: str
    source: str
    gpu: Gpu
    threads: int
    maps: int
    fields: str
    cluster: int = 1  # the blocks in one, as the source declares

    @property
    def _target(self) -> str:
        capability = self.gpu.capability
        return f"compute_{capability}" if self.gpu.is_imitated else f"sm_{capability}" + "a" * (capability == 90)

    def compile(self, *options: str) -> tuple[bytes, str]:
        """The binary and the compiler's log. Needs no GPU."""
        # A fused multiply-add rounds once where the torch definitions round twice.
        options += f"-arch={self._target}", "-std=c++17", "-default-device", "-fmad=false"
        size_of, read = nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN
        if self.gpu.is_imitated:
            size_of, read = nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX
        program = _checked(nvrtc.nvrtcCreateProgram(self.source.encode(), f"{self.name}.cu".encode(), 0, [], []))
        try:
            (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
            log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            if failure:
                raise RuntimeError(f"NVRTC cannot compile {self.name}:\n{log.decode()}")
            binary = bytearray(_checked(size_of(program)))
            read(program, binary)
            return bytes(binary), log.decode()
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def binary(self) -> bytes:
        """Kept in Triton's cache on disk."""
        key = repr((self.source, self._target, nvrtc.nvrtcVersion()[1:]))
        cache, name = get_cache_manager(hashlib.sha256(key.encode()).hexdigest()), f"{self.name}.cubin"
        return Path(cache.get_file(name) or cache.put(self.compile()[0], name)).read_bytes()

    @functools.cached_property
    def launch(self) -> Launch:
        """`launch(blocks, shared_bytes, *maps, *fields)` queues the kernel on its GPU's current stream."""
        formats, gpu = [*[driver.TENSOR_MAP] * self.maps, *self.fields.split()], self.gpu
        placing = gpu.device_index, self.threads, gpu.shared_bytes, gpu.overlaps_launches
        return driver.load(self.binary(), self.name, *placing, formats, self.cluster)
