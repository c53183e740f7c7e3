"""Runs trials in processes of their own, so that a hang, a crash or a huge tensor costs one case alone."""

import contextlib
import logging
import multiprocessing
import time
import warnings
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from typing import NamedTuple

import psutil
import torch
import transformers

from benchmarks.architectures.catalog import Case
from benchmarks.architectures.result import WRONG, Result
from benchmarks.architectures.trial import try_case


class Limits(NamedTuple):
    """For one case."""

    seconds: float
    gibibytes: float


def results(cases: Iterable[Case], count: int, limits: Limits, device: str, dtype: torch.dtype) -> Iterator[Result]:
    """In the order in which they finish."""
    pending = list(cases)[::-1]
    workers = [_Worker(device, dtype) for _ in range(min(count, len(pending)))]
    try:
        while pending or any(worker.case for worker in workers):
            for worker in workers:
                if pending and not worker.case:
                    worker.begin(pending.pop())
            wait([worker.pipe for worker in workers if worker.case], 0.1)
            yield from filter(None, (worker.finished(limits) for worker in workers if worker.case))
    finally:
        for worker in workers:
            worker.process.kill()


class _Worker:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.case = device, dtype, None
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, self.device, self.dtype), daemon=True)
        self.process.start()
        theirs.close()

    def _restart(self) -> None:
        self.process.kill()
        self.process.join()
        self._start()

    def begin(self, case: Case) -> None:
        self.case, self.began = case, time.monotonic()
        self.pipe.send(case)

    def finished(self, limits: Limits) -> Result | None:
        """A process that dies counts against the package, since nothing says whose fault it was."""
        if self.pipe.poll():
            result, is_spoiled = Result(self.case.name, WRONG, "its process died"), True
            with contextlib.suppress(EOFError, ConnectionError):
                result = self.pipe.recv()
                is_spoiled = "CUDA" in f"{result.detail} {result.generation}"  # such an error stays with the process
        elif time.monotonic() - self.began > limits.seconds:
            result, is_spoiled = Result(self.case.name, WRONG, f"it ran for more than {limits.seconds:g} s"), True
        elif psutil.Process(self.process.pid).memory_info().rss > limits.gibibytes * 2**30:
            result, is_spoiled = Result(self.case.name, WRONG, f"it took more than {limits.gibibytes:g} GiB"), True
        else:
            return None
        self.case = None
        if is_spoiled:
            self._restart()
        return result


def _serve(pipe: Connection, device: str, dtype: torch.dtype) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(try_case(pipe.recv(), device, dtype))
