import contextlib
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")

from hf_w8a8_kernels.program import Gpu, Program  # noqa: E402


def test_a_launch_goes_to_the_programs_gpu_and_that_gpus_stream(monkeypatch):
    """With a mock driver, since few machines have the two GPUs that tests/gpu needs for this."""
    current, launches = [0], []

    @contextlib.contextmanager
    def switch_to(index):
        current.append(index)
        yield
        current.pop()

    def run(blocks, y, z, stream, *rest):
        launches.append((current[-1], stream, blocks, rest[5:]))

    driver = SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda index: f"stream of {index}"))
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(torch.cuda, "device", switch_to)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(Program, "compile", lambda self: SimpleNamespace(run=run, function=0, packed_metadata=()))

    Program(None, Gpu(1, 90, 132), {"M": "i32"}, {"K": 64}, warps=4).launch(3, 17)
    assert launches == [(1, "stream of 1", 3, (17, None))]
    assert current == [0]
