"""A stand-in for CUDA graphs on the CPU: it repeats operations and launches on the same addresses, and no Python."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_w8a8.graphs import capture
from hf_w8a8.ops.reference import hadamard_matrix


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        call = functools.partial(func, *args, **(kwargs or {}))
        result = call()

        def repeat():
            for fixed, fresh in zip(tree_leaves(result), tree_leaves(call()), strict=True):
                if torch.is_tensor(fixed) and fixed.data_ptr() != fresh.data_ptr() and "empty" not in str(func):
                    fixed.copy_(fresh)

        self.steps.append(repeat)
        return result


def install(monkeypatch):
    def record(run_dry, call, devices, memory):
        run_dry()
        with Recorder() as recorder:
            token = capture.breaker.set(recorder.steps.append)
            result = call()
            capture.breaker.reset(token)
        return lambda: [step() for step in recorder.steps], result

    # The torch definitions, which stand in for some kernels here, keep their matrix between calls.
    dry_run, kept = capture.DryRun, hadamard_matrix(torch.device("cpu"))
    monkeypatch.setattr(capture, "DryRun", lambda lasting, *devices: dry_run([*lasting, kept], *devices))
    monkeypatch.setattr(capture, "capture", record)
