"""CUDA graphs for a part of a model that runs ahead of the first token: tensors in, tensors out."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import nn

from hf_w8a8.fallback import Fallback, Uncapturable
from hf_w8a8.graphs import capture
from hf_w8a8.graphs.cache import report
from hf_w8a8.ops.dispatch import backend_for


class CapturedCall:
    """`function(*inputs)`. Each call overwrites the results of the one before, so calls must take turns."""

    def __init__(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        inputs: Sequence[torch.Tensor],
        memory: capture.MemoryPool,
    ) -> None:
        self._memory, device = memory, inputs[0].device
        # A replay may start before the module is found to have changed, so its addresses must stay valid.
        self._held = [tensor.data for tensor in chain(module.parameters(), module.buffers())]
        memory.wait_for_replays(device)
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = fixed = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
            dry_run = capture.DryRun(chain(fixed, self._held), device)

            def run_dry() -> None:
                with dry_run:
                    function(*fixed)

            with capture.Constants(dry_run) as constants:
                self._replay, self._outputs = capture.capture(run_dry, lambda: function(*fixed), [device], memory)
            self._held += constants.kept

    def __call__(self, *inputs: torch.Tensor) -> Any:
        self._memory.wait_for_replays(inputs[0].device)
        for fixed, tensor in zip(self._inputs, inputs, strict=True):
            fixed.copy_(tensor)
        self._replay()
        return self._outputs


def is_on_the_kernels(tensor: Any) -> bool:
    """False also while someone else traces or captures the call."""
    return _is_real(tensor) and backend_for(tensor.device).kernels is not None


def is_on_cpu_kernels(tensor: Any) -> bool:
    return _is_real(tensor) and backend_for(tensor.device).attend_on_cpu is not None


def _is_real(tensor: Any) -> bool:
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(tensor) is not torch.Tensor or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_mode(device: torch.device) -> None:
    if torch.is_grad_enabled():
        raise Uncapturable("gradients are on (use torch.no_grad)")
    if torch.is_autocast_enabled(device.type):
        raise Uncapturable("autocast is on")


@contextlib.contextmanager
def attempt(module: nn.Module, title: str) -> Iterator[None]:
    """Turns a `Fallback` into a line in the log and in `summary`. The plain call follows the block."""
    report(module, title, None)
    try:
        yield
    except Fallback as obstacle:
        report(module, title, str(obstacle))
