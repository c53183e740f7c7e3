"""Runs the kernels that are written for `mma.sync` on CPU tensors, built by g++ against `emulator.h`."""

import ctypes
import functools
import shutil
import struct
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import pytest

from hf_w8a8.ops import dispatch

_STRUCTS = {
    "mma_gemm": ["Arguments"],
    "streaming_gemm": ["Arguments", "Rounding", "Pairs"],
    "quantize_rows": ["Rows", "Rounding"],
    "step_attention": ["Cache", "Token", "Options"],
}


@functools.cache
def _built(name, source, overlaps, cluster):
    for emulated in ("instructions", "hopper"):
        source = source.replace((files("hf_w8a8_kernels") / f"launch/{emulated}.cuh").read_text("utf-8"), "")
    arguments = ", ".join(f"*({kind}*)given[{place}]" for place, kind in enumerate(_STRUCTS[name]))
    text = f"""#include "emulator.h"
        constexpr bool OVERLAP = {int(overlaps)};
        {source}
        static void** given;
        extern "C" int launch(u32 blocks, u32 count, u32 shared_bytes, void** structs) {{
          cluster = {cluster};
          return given = structs, run_grid([] {{ {name}({arguments}); }}, blocks, count, shared_bytes);
        }}"""
    options = ["-std=c++17", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-Bsymbolic", f"-I{Path(__file__).parent}"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["g++", *options, "-xc++", "-", "-o", f"{folder}/kernel.so"], input=text.encode(), check=True)
        return ctypes.CDLL(f"{folder}/kernel.so").launch


def _launch(program, blocks, shared_bytes, *values):
    forms = program.fields.split()
    packed = ctypes.create_string_buffer(struct.pack("=" + "".join(forms), *values))
    starts = [ctypes.addressof(packed) + struct.calcsize("=" + "".join(forms[:place])) for place in range(len(forms))]
    run = _built(program.name, program.source, program.gpu.overlaps_launches, program.cluster)
    assert shared_bytes <= program.gpu.shared_bytes
    assert run(blocks, program.threads, shared_bytes, (ctypes.c_void_p * len(forms))(*starts))


def install(monkeypatch, capability, multiprocessors=4):
    """Gives the kernels, as for a GPU of that capability."""
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    pytest.importorskip("triton")
    pytest.importorskip("cuda.bindings")
    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.launch.cuda_program import CudaProgram
    from hf_w8a8_kernels.launch.program import Gpu

    kernels, gpu = dispatch.kernel_backend("emulated").kernels, Gpu(-2, capability, multiprocessors)
    for name, module in list(sys.modules.items()):
        if name.startswith("hf_w8a8_kernels.") and hasattr(module, "describe_gpu"):
            monkeypatch.setattr(module, "describe_gpu", lambda index: gpu)
    monkeypatch.setattr(tiles, "has_nvrtc", lambda capability: True)
    monkeypatch.setattr(CudaProgram, "launch", _launch)
    return kernels
