"""Runs the kernels' own launchers on CPU tensors, under TRITON_INTERPRET=1. Only the driver is replaced."""

import ctypes

import torch

from hf_w8a8_kernels import gemm, linear, program, quantize

DTYPES = {"i8": torch.int8, "fp16": torch.float16, "fp32": torch.float32}


def install(monkeypatch):
    gpu = program.Gpu(device_index=-1, capability=80, multiprocessors=2)
    for module in (gemm, linear, quantize):
        monkeypatch.setattr(module, "describe_gpu", lambda index: gpu)
    monkeypatch.setattr(program.Program, "launch", launch)


def launch(self, blocks, *arguments):
    assert list(self.types) + list(self.constants) == self.kernel.arg_names
    typed = [as_argument(kind, value) for kind, value in zip(self.types.values(), arguments, strict=True)]
    self.kernel[(blocks,)](*typed, **self.constants)


def as_argument(kind, value):
    assert not kind.endswith(":16") or value % 16 == 0, "a false promise of alignment"
    if not kind.startswith("*"):
        return value
    dtype = DTYPES[kind.removeprefix("*").removesuffix(":16")]
    if value == 0:
        return torch.empty(0, dtype=dtype)
    return torch.frombuffer((ctypes.c_char * 4).from_address(value), dtype=dtype)
