"""Captures a call in a graph, after a dry run that shows whether a replay would do the same."""

import contextlib
import functools
import gc
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from hf_w8a8.compat.parallel import is_dtensor, local
from hf_w8a8.compat.private import (
    TorchDispatchMode,
    disable_current_modes,
    is_cuda_stream_capturing,
    tree_leaves,
    why_missing,
)
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import on_cpu
from hf_w8a8.graphs.crossings import Crossings

Result = TypeVar("Result")
aten = torch.ops.aten
_dropped: set[torch.device] = set()  # where graphs have ended since the last capture

# While a call is recorded: ends the graph, and begins another. A replay runs the given function between the two.
breaker: ContextVar[Callable[[Callable[[], None]], None]] = ContextVar("breaker")


class HostWork(Uncapturable):
    """What only Python can repeat."""


class DryRun(TorchDispatchMode):
    """Stops at an operation whose result reaches Python, or that reads a tensor which may be gone at the next call."""

    def __init__(self, lasting: Iterable[torch.Tensor], *devices: torch.device) -> None:
        super().__init__()
        self._known, self._devices = set(map(_storage, lasting)), devices

    def admit(self, tensors: Iterable[torch.Tensor]) -> None:
        self._known.update(map(_storage, tensors))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.numel()]
        if communicates(func) or any(map(is_dtensor, inputs)):
            raise HostWork(f"the step's processes meet in {func.overloadpacket}")
        if _reads_values(func, inputs):
            raise HostWork(f"the step reads values on the host ({func.overloadpacket})")
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in str(func):
            raise Uncapturable(f"the step draws random numbers ({func.overloadpacket})")
        if func is not aten.lift_fresh.default and not self._known.issuperset(map(_storage, inputs)):
            raise Uncapturable("the step reads a tensor that is no parameter, buffer or input")

        result = func(*args, **(kwargs or {}))
        outputs = [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]
        # Kernels take a scalar from the host by value. Anything larger would be copied from memory that is then freed.
        on_host = [tensor for tensor in inputs + outputs if tensor.device not in self._devices]
        if len(on_host) < len(inputs + outputs) and self._devices[0].type != "cpu":
            is_copy = func.overloadpacket in (aten._to_copy, aten.copy_)
            if func is aten.lift_fresh.default or any(is_copy or tensor.ndim for tensor in on_host):
                raise HostWork("the step copies between the host and the GPU")
        self.admit(outputs)
        return result


@contextlib.contextmanager
def as_if_capturing() -> Iterator[None]:
    """transformers takes other branches in a capture, and a trial or a dry run must take the same. Hold the lock."""
    if why_missing(stock := is_cuda_stream_capturing):
        yield
        return
    names, thread = stock.__globals__, threading.get_ident()
    outer, names[stock.__name__] = names[stock.__name__], lambda: threading.get_ident() == thread or stock()
    try:
        yield
    finally:
        names[stock.__name__] = outer


class ScalarsOnDevice(TorchFunctionMode):
    """`torch.tensor(0.0)` reaches a device by a copy from the host, which a graph cannot make. A fill does the same."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[torch.Tensor, float]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tensor and len(args) == 1 and isinstance(args[0], int | float):
            scalar = torch.full((), args[0], **kwargs)
            self._made[id(scalar)] = scalar, args[0]
            return scalar
        if func is torch.Tensor.to and len(args) == 2 and isinstance(args[1], torch.device) and not kwargs:
            scalar, value = self._made.get(id(args[0]), (args[0], None))
            if value is not None and not (scalar.is_inference() or scalar._version):
                return torch.full((), value, dtype=scalar.dtype, device=args[1])
        return func(*args, **kwargs)


class Constants(TorchFunctionMode):
    """Keeps what a dry run copies from the host, as MPNet does its table of distances, and hands it to the capture.

    The dry run shows that it was made from shapes and settings alone.
    """

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self.kept: list[torch.Tensor] = []
        self._dry_run, self._left = dry_run, iter(self.kept)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_move = func is torch.Tensor.to and len(args) == 2 and isinstance(args[1], torch.device) and not kwargs
        if not (is_move and args[0].is_cpu and args[1].type == "cuda"):
            return func(*args, **(kwargs or {}))
        if torch.cuda.is_current_stream_capturing():
            return next(self._left).clone()
        source = args[0].clone()  # which the dry run sees
        with disable_current_modes():
            self.kept.append(source.to(args[1]))
        self._dry_run.admit(self.kept[-1:])
        return self.kept[-1].clone()


def overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    return _storage(one) == _storage(other)


def _storage(tensor: torch.Tensor) -> int:
    return local(tensor).untyped_storage().data_ptr()


def communicates(func: Any) -> bool:
    is_collective = "c10d" in func.namespace or func.namespace == "_dtensor"
    return is_collective and not func.name().endswith(("wait_tensor", "_wrap_tensor_autograd"))


def _reads_values(func: Any, inputs: list[torch.Tensor]) -> bool:
    if func.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(tensor.dtype == torch.bool for tensor in inputs[1:])
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags


class MemoryPool:
    """What a model's graphs share. Replays must not overlap, so one on another stream waits for the one before."""

    def __init__(self) -> None:
        self.graphs: defaultdict[torch.device, weakref.WeakSet[torch.cuda.CUDAGraph]] = defaultdict(weakref.WeakSet)
        self.blocks: list[torch.Tensor] = []  # of graphs on the CPU
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def wait_for_replays(self, *devices: torch.device) -> None:
        for device in devices:
            if device.type == "cuda":
                previous, self._streams[device] = self._streams.get(device), (own := torch.cuda.current_stream(device))
                if previous is not None and previous != own:
                    own.wait_stream(previous)


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs, since the allocator keeps freed memory for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    stream, outer = _capture_stream(device), torch.cuda.current_stream(device)
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def capture(
    run_dry: Callable[[], object], call: Callable[[], Result], devices: Sequence[torch.device], memory: MemoryPool
) -> tuple[Callable[[], object], Result]:
    """Runs `run_dry`, and records `call`. Gives the replay, and the result that each replay overwrites."""
    if devices[0].type == "cpu":
        return on_cpu.record(run_dry, call, memory.blocks)
    if _dropped:
        # torch never reuses a dropped graph's memory, and would keep it until the GPU is full.
        _dropped.clear()
        torch.cuda.empty_cache()
    with contextlib.ExitStack() as stack:
        stack.callback(torch._C._cuda_clearCublasWorkspaces)
        for device in reversed(devices):  # so that the first is current
            stack.enter_context(_on_capture_stream(device))
        run_dry()
        if gc.isenabled():
            stack.callback(gc.enable)
        gc.disable()  # freeing an old graph would break the capture
        # The graph must get a cuBLAS workspace in its own pool. torch frees the shared ones when it compiles.
        torch._C._cuda_clearCublasWorkspaces()
        steps = stack.enter_context(recording := _Recording(devices, memory))
        if len(devices) > 1:
            stack.enter_context(Crossings(recording.move_to, recording.add_step))
        result = call()
    return steps[0] if len(steps) == 1 else lambda: [step() for step in steps], result


class _Recording:
    """Gives the steps of a replay: graphs, and what runs between them."""

    def __init__(self, devices: Sequence[torch.device], memory: MemoryPool) -> None:
        self._device, self._is_spread, self._memory = devices[0], len(devices) > 1, memory
        self._steps = list[Callable[[], object]]()
        self._open: torch.cuda.CUDAGraph | None = None
        # A pool ends with its last graph.
        self._others = {device: next(iter(memory.graphs[device]), None) for device in devices}
        self._pools = {
            device: torch.cuda.graph_pool_handle() if other is None else other.pool()
            for device, other in self._others.items()
        }

    def __enter__(self) -> list[Callable[[], object]]:
        self._begin()
        self._token = breaker.set(self._break_for)
        return self._steps

    def __exit__(self, *failure: object) -> None:
        breaker.reset(self._token)
        self._end()

    def move_to(self, device: torch.device) -> None:
        if self._open is None or device != self._device:
            self._end()
            self._device = device
            self._begin()

    def add_step(self, step: Callable[[], object]) -> None:
        self._end()
        self._steps.append(step)

    def _break_for(self, step: Callable[[], None]) -> None:
        with disable_current_modes():
            self.add_step(step)
            self._begin()

    def _begin(self) -> None:
        graph, generator = torch.cuda.CUDAGraph(), torch.cuda.default_generators[self._device.index]
        weakref.finalize(graph, _dropped.add, self._device)
        # A capture bars all threads from the random state that it finds, so it gets a spare one.
        state = generator.graphsafe_get_state()
        generator.graphsafe_set_state(generator.clone_state())
        try:
            with torch.cuda.device(self._device):
                graph.capture_begin(self._pools[self._device], capture_error_mode="thread_local")
        finally:
            generator.graphsafe_set_state(state)
        self._open = graph
        if self._is_spread:
            torch.zeros((), device=self._device)  # no piece may be empty

    def _end(self) -> None:
        graph, self._open, pool = self._open, None, self._pools[self._device]
        if graph is None:
            return
        try:
            with torch.cuda.device(self._device):
                graph.capture_end()
        except RuntimeError:
            # torch may leave its allocator believing in the broken capture, and then never frees cached memory again.
            with contextlib.suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, pool)
                torch._C._cuda_releasePool(self._device.index, pool)
            raise
        self._memory.graphs[self._device].add(graph)
        self._steps.append(graph.replay)
