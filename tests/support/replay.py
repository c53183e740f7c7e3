"""The CPU's graphs stand in for CUDA's, with breaks."""

import torch

from hf_w8a8.graphs import capture
from hf_w8a8.graphs.on_cpu import Recorder
from hf_w8a8.ops.reference import hadamard_matrix


def install(monkeypatch):
    def record(run_dry, call, devices, memory):
        run_dry()
        with Recorder(memory.blocks) as recorder:
            token = capture.breaker.set(recorder.steps.append)
            result = call()
            capture.breaker.reset(token)
        return lambda: [step() for step in recorder.steps], result

    # The torch definitions, which stand in for some kernels here, keep their matrix between calls.
    dry_run, kept = capture.DryRun, hadamard_matrix(torch.device("cpu"))
    monkeypatch.setattr(capture, "DryRun", lambda lasting, *devices: dry_run([*lasting, kept], *devices))
    monkeypatch.setattr(capture, "capture", record)
