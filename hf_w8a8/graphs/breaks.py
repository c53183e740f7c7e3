"""A step's graph breaks around the modules that work on the host, such as a loop over the chosen experts.

It also breaks where the code around the cache asks whether a tensor is true, to check that the answer is as recorded.
Under tensor parallelism it breaks around the modules that communicate, and at a fused layer's collectives.
"""

import contextlib
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import Cache, CacheLayerMixin

from hf_w8a8.compat.parallel import around_divided, divided
from hf_w8a8.compat.private import disable_current_modes, tree_leaves, tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import capture, dynamic_rope
from hf_w8a8.graphs.collectives import AllReduces, Unsent


class Breaks:
    """Those of one capture. A dry run finds them, and shows what they return."""

    def __init__(self, model: nn.Module) -> None:
        self.kinds: list[type] = []
        self._model, self._results, self._answers = model, list[Any](), list[bool]()
        self._questions = self._asked = 0
        self._is_split = any(map(divided, model.modules()))

    def run_dry(self, dry_run: capture.DryRun, step: Callable[[], object]) -> None:
        def call(forward: Callable[[], Any]) -> Any:
            token = dynamic_rope.lifter.set(None)
            try:
                with disable_current_modes(), Unsent() if self._is_split else contextlib.nullcontext():
                    self._results.append(result := forward())
            finally:
                dynamic_rope.lifter.reset(token)
            dry_run.admit(filter(torch.is_tensor, tree_leaves(result)))
            return result

        def answer(question: torch.Tensor) -> bool:
            with disable_current_modes():
                self._answers.append(bool(question))
            return self._answers[-1]

        while True:
            self._results, self._answers = [], []
            try:
                with self._calling(call, answer), dry_run:
                    step()
                return
            except capture.HostWork as work:
                if (kind := self._kind_around(work)) is not None and kind not in self.kinds:
                    self.kinds.append(kind)
                elif self._questions < self._asked:
                    self._questions = self._asked
                else:
                    raise

    def recording(self) -> contextlib.AbstractContextManager[None]:
        def call(forward: Callable[[], Any]) -> Any:
            fixed = tree_map_only(torch.Tensor, torch.zeros_like, self._results.pop(0))
            capture.breaker.get()(functools.partial(_refill, fixed, forward))
            return fixed

        def answer(question: torch.Tensor) -> bool:
            recorded, kept = self._answers.pop(0), question.clone()  # no piece of a graph may be empty
            capture.breaker.get()(functools.partial(_check, kept, recorded))
            return recorded

        return self._calling(call, answer)

    @contextlib.contextmanager
    def _calling(
        self, call: Callable[[Callable[[], Any]], Any], answer: Callable[[torch.Tensor], bool]
    ) -> Iterator[None]:
        thread, is_inside, self._asked = threading.get_ident(), False, 0

        def ask(question: torch.Tensor) -> bool:
            self._asked += not is_inside
            return bool(question) if is_inside or self._asked > self._questions else answer(question)

        def forward(own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            nonlocal is_inside
            if is_inside or threading.get_ident() != thread:
                return own(*args, **kwargs)
            if _has_cache(args, kwargs):
                raise Uncapturable(f"{own.__qualname__} works on the host, and takes the cache")
            is_inside = True
            try:
                return call(functools.partial(own, *args, **kwargs))
            finally:
                is_inside = False

        modules = [module for module in self._model.modules() if type(module) in self.kinds] if self.kinds else []
        token = around_divided.set(forward)
        try:
            for module in modules:
                vars(module)["forward"] = functools.partial(forward, module.forward)
            with _Questions(ask), AllReduces() if self._is_split else contextlib.nullcontext():
                yield
        finally:
            around_divided.reset(token)
            for module in modules:
                vars(module).pop("forward", None)

    def _kind_around(self, work: capture.HostWork) -> type | None:
        """The outermost module without the cache. What it returns is least likely to change its shape."""
        modules = set(self._model.modules())
        for frame, _ in traceback.walk_tb(work.__traceback__):
            _, args, kwargs, values = inspect.getargvalues(frame)
            module = values.get("self")
            is_call = frame.f_code is nn.Module._call_impl.__code__ and module in modules
            if is_call and not _has_cache(values[args], values[kwargs]):  # type: ignore[index]
                return None if "forward" in vars(module) else type(module)
        return None


class _Questions(TorchFunctionMode):
    def __init__(self, ask: Callable[[torch.Tensor], bool]) -> None:
        super().__init__()
        self._ask = ask

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._ask(*args) if func is torch.Tensor.__bool__ else func(*args, **(kwargs or {}))


def _check(question: torch.Tensor, recorded: bool) -> None:
    if bool(question) != recorded:
        raise Uncapturable("the step takes another branch than its graph")


def _has_cache(args: Any, kwargs: Any) -> bool:
    return any(isinstance(leaf, Cache | CacheLayerMixin) for leaf in tree_leaves((args, kwargs)))


def _refill(fixed: Any, forward: Callable[[], Any]) -> None:
    places, results = tree_leaves(fixed), tree_leaves(forward())
    if list(map(_form, places)) != list(map(_form, results)):
        raise Uncapturable("a part that runs from Python gives results of changing shapes")
    for place, result in zip(places, results, strict=True):
        if torch.is_tensor(place):
            place.copy_(result)


def _form(value: Any) -> Any:
    return (value.shape, value.dtype) if torch.is_tensor(value) else value
