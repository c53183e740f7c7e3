"""Runs the kernels' own launchers on CPU tensors, under TRITON_INTERPRET=1. Only the driver is replaced."""

import ctypes
import os
import sys

import torch
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode

from hf_w8a8.graphs.on_cpu import Recorder
from hf_w8a8.ops import dispatch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = {"i8": torch.int8, "i32": torch.int32, "i64": torch.int64, "fp16": torch.float16, "fp32": torch.float32}


def install(monkeypatch, everything=False):
    """From now on the CPU's backend has the kernels that attend or touch a cache or, much slower, all of them."""
    from triton.runtime import interpreter

    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.launch import program

    backend, gpu = (
        dispatch.kernel_backend("interpreted"),
        program.Gpu(device_index=-1, capability=80, multiprocessors=4),
    )
    if not everything:
        by_torch = dispatch._torch_backend("")
        backend = backend._replace(linear=by_torch.linear, blocks=by_torch.blocks)
    for name, module in list(sys.modules.items()):
        if name.startswith("hf_w8a8_kernels.") and hasattr(module, "describe_gpu"):
            monkeypatch.setattr(module, "describe_gpu", lambda index: gpu)
        if name.startswith("hf_w8a8.") and hasattr(module, "backend_for"):
            monkeypatch.setattr(module, "backend_for", lambda device: backend)
    monkeypatch.setattr(tiles, "has_nvrtc", lambda capability: False)
    monkeypatch.setattr(program.Program, "launch", launch)

    # Triton 3.6 turns a loop's bounds into integers in a way that NumPy 2.4 refuses.
    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_item(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_with_item)


def launch(self, blocks, *arguments):
    if isinstance(recorder := _get_current_dispatch_mode(), Recorder):
        recorder.steps.append(lambda: launch(self, blocks, *arguments))
        return
    assert list(self.types) + list(self.constants) == self.kernel.arg_names
    with _disable_current_modes():  # a real launch is invisible to torch
        typed = [as_argument(kind, value) for kind, value in zip(self.types.values(), arguments, strict=True)]
        self.kernel[(blocks,)](*typed, **self.constants)


def as_argument(kind, value):
    if kind is None:
        return None
    assert not kind.endswith(":16") or value % 16 == 0, "a false promise of alignment"
    if kind.startswith("*"):
        dtype = DTYPES[kind.removeprefix("*").removesuffix(":16")]
        if value == 0:  # an empty tensor's address
            return torch.empty(0, dtype=dtype)
        return torch.frombuffer((ctypes.c_char * 8).from_address(value), dtype=dtype)

    import numpy as np
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    name = {"i32": "int32", "i64": "int64", "fp32": "float32"}[kind.removesuffix(":16")]
    return tl.tensor(TensorHandle(np.array([value], dtype=name), getattr(tl, name)), getattr(tl, name))
