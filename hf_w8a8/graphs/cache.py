"""The one cache of graphs: when a call gets a graph, which graph makes room for it, and when all of them end."""

import contextlib
import threading
import time
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.compat.hooks import has_global_hooks
from hf_w8a8.compat.known_code import why_patched, why_unknown_attention
from hf_w8a8.compat.private import GLOBAL_FORWARD_HOOKS, GLOBAL_FORWARD_PRE_HOOKS, tree_map_only, why_missing
from hf_w8a8.compat.snapshot import holders
from hf_w8a8.fallback import Fallback, Uncapturable, describe_error, log_once
from hf_w8a8.graphs.capture import MemoryPool
from hf_w8a8.graphs.model_state import SPLIT, Unchanged, division_of, homes_of, state_of, unsupported_modules
from hf_w8a8.layers import adapters

MAX_GRAPHS = 64
MAX_BYTES = 3 * 2**29
# A capture takes as long as five plain calls, so a key must come this often before it may push out another.
CALLS_TO_EVICT = 32
MAX_WAIT = 32  # calls between two attempts at a capture that keeps failing
BUCKET = 128  # the GEMM's tile, so that padding to a multiple costs next to nothing
SECONDS_BETWEEN_LOOKS = 0.5  # a look takes a millisecond or two
_FREE_MEMORY = 8  # times a graph's bytes must be free
_STATES_HELD = 18  # the memory that a graph of InternViT reserves, in hidden states

# Held while a graph is queued or captured, never in between. One for all models: only one capture can run at a time.
graph_lock = threading.RLock()

Capture = Callable[[MemoryPool], Callable[..., Any]]


class Key(NamedTuple):
    """`form` is all that a graph of this `kind` fixes of a call. `bytes` estimates the memory that it holds.

    A call that `repeats`, as a decoding step does, is worth a graph at once. Others first make `plain_calls`.
    """

    kind: str
    form: Hashable
    device: torch.device
    bytes: int = 0
    repeats: bool = False
    plain_calls: int = 1


def bucket(tokens: int) -> int:
    """The length to pad to, so that one graph serves many."""
    if tokens <= 8:  # each row costs time there
        return tokens
    return min(1 << (tokens - 1).bit_length(), BUCKET) if tokens <= BUCKET else tokens + -tokens % BUCKET


# In a call that runs no code of the user's, when each of its models must next be looked over.
_next_looks: ContextVar[dict["GraphCache", float] | None] = ContextVar("next_looks", default=None)


@contextlib.contextmanager
def undisturbed(is_undisturbed: bool) -> Iterator[None]:
    """Around a call of `generate`. If it runs no code of the user's, only another thread can change a model."""
    outer = _next_looks.get()
    token = _next_looks.set(({} if outer is None else outer) if is_undisturbed else None)
    try:
        yield
    finally:
        _next_looks.reset(token)


def bytes_of_pass(state_bytes: int, states_kept: float = 0) -> int:
    """Of a graph through all layers, from the size of one hidden state."""
    return int((_STATES_HELD + states_kept) * state_bytes)


class GraphCache:
    """A model's graphs, which share one memory pool. A replay may therefore overwrite the results of any other."""

    def __init__(self) -> None:
        self.captured: OrderedDict[Key, Callable[..., Any]] = OrderedDict()  # the stalest first
        self.refusals: dict[Key, str] = {}
        self.last_obstacle: str | None = None  # why the latest call had no graph
        self.prompt_obstacle: str | None = None  # the same for a decoder's latest pass over several tokens
        self.facts: dict[Hashable, Any] = {}  # what holds until the model changes
        # The memory that the graphs read, while the model is likely unchanged. A replay may then start ahead of a look.
        self.held: list[torch.Tensor] | None = None
        self._wrappers: list[weakref.ref[nn.Module]] = []
        self.batching: str | None = None  # what the latest manager of continuous batching runs on
        self.cache_obstacle: str | None = None  # why the latest `generate` did not get the INT8 cache
        self.trials: dict[str, str | None] = {}  # by the fast path, why it failed its trial on an untested release
        self.division: str | None = None  # one of `DIVISIONS`, as of the latest look
        self._pool = MemoryPool()
        self._turn = threading.Lock()  # on the CPU, held until a replay's results are copied
        self._calls: Counter[Key] = Counter()  # of keys that have no graph
        self._failures: dict[Key, tuple[int, int]] = {}  # the calls until the next attempt, and after that one
        self._state: list[Any] = []
        self._unchanged: Unchanged | None = None
        self._verdict: str | None = None
        self._kinds: tuple[type, ...] = ()
        self._homes: tuple[str, ...] = ()

    def look_over(
        self, model: PreTrainedModel, tensors: list[torch.Tensor] | None = None, serves: Collection[str] = ()
    ) -> str | None:
        """What rules out graphs until the model is changed. `tensors` gets all that they may read, to keep it alive.

        A graph holds addresses and Python's decisions, so all end when a tensor moves or a setting changes. A model's
        `division` rules them out unless the caller `serves` it.
        """
        looks, unchanged, held = _next_looks.get(), self._unchanged, self.held
        is_recent = unchanged and looks is not None and time.monotonic() < looks.get(self, 0)
        if unchanged and (is_recent or unchanged.holds(model)):
            if tensors is not None:
                tensors += held or (tensor.data for tensor in unchanged.inside.tensors)
            reason = None if is_recent else self.unsupported_code()
        else:
            reason = self._walk(model, tensors)
        if looks is not None and not (is_recent or reason):
            looks[self] = time.monotonic() + SECONDS_BETWEEN_LOOKS
        return reason or (None if self.division in serves else self.division)

    def _walk(self, model: PreTrainedModel, tensors: list[torch.Tensor] | None) -> str | None:
        unchanged = None if self._verdict else Unchanged(model)  # first, so that it misses no change in between
        state = state_of(model, tensors)
        with graph_lock:
            if state != self._state:
                self.captured, self.refusals, self._failures, self._state = OrderedDict(), {}, {}, state
                self._kinds, self._homes = tuple(dict.fromkeys(map(type, model.modules()))), homes_of(model)
                self._verdict, self._pool = unsupported_modules(model, self._homes), MemoryPool()
                self._wrappers = list(map(weakref.ref, filter(adapters.is_peft, model.modules())))
                self.facts, self._calls, self.division = {}, Counter(), division_of(model)
            # Hooks and wrappers may refer to the model, which would then never be freed.
            self._unchanged, self.held = None if self._verdict else unchanged, None
            self._hold()
            holders.add(self)
            return self.unsupported_code()

    def _hold(self) -> None:
        # A step that one process took back would leave the others a step behind.
        if self.captured and self.held is None and self.division != SPLIT and (unchanged := self._unchanged):
            self.held = [tensor.data for tensor in unchanged.inside.tensors]

    def clear(self) -> None:
        """Lets go of the modules, whose weights may be about to move."""
        self._unchanged = self.held = None

    def adapters(self) -> Hashable:
        """The setting of the model's adapters. It is part of each key, so that switching back needs no capture."""
        return adapters.setting_of(filter(None, (each() for each in self._wrappers))) if self._wrappers else ()

    def count(self, kind: str) -> int:
        return sum(key.kind == kind for key in list(self.captured))

    def unsupported_code(self) -> str | None:
        """`look_over`, for a model whose modules are as they last were."""
        if reason := why_missing(GLOBAL_FORWARD_HOOKS, GLOBAL_FORWARD_PRE_HOOKS, tree_map_only):
            return reason
        if has_global_hooks():
            return "there is a hook on all modules"
        patches = (why_patched(kind, self._homes) for kind in self._kinds)
        return self._verdict or next(filter(None, patches), None) or why_unknown_attention(self._state[0])

    def is_due(self, key: Key) -> bool:
        """Counts a call, and says whether to `replay` it. Raises `Uncapturable` if there is no room for its graph."""
        if key.repeats or key in self.captured or key in self.refusals:
            return True
        if key.bytes > MAX_BYTES:
            raise Uncapturable(f"it would hold more than {MAX_BYTES >> 20} MiB")
        self._calls[key] += 1
        if self._calls[key] <= key.plain_calls:
            return False
        if self._calls[key] < CALLS_TO_EVICT * key.plain_calls and not self._has_room(key):
            raise Uncapturable("other sizes hold all its graphs")
        if key.device.type == "cuda" and torch.cuda.mem_get_info(key.device)[0] < _FREE_MEMORY * key.bytes:
            raise Uncapturable("too little GPU memory is free")
        return True

    def replay(self, key: Key, capture: Capture, *arguments: Any) -> Any:
        """Runs the graph for `key`, which `capture` makes if need be. Raises `Uncapturable` where there is none."""
        with graph_lock:
            return self._graph_for(key, capture)(*arguments)

    def _graph_for(self, key: Key, capture: Capture) -> Callable[..., Any]:
        if key not in self.captured and (key not in self.refusals or self._is_time_to_retry(key)):
            self._add(key, capture)
        if key in self.refusals:
            raise Uncapturable(self.refusals[key])
        self.captured.move_to_end(key)
        return self.captured[key]

    @contextlib.contextmanager
    def replay_at_once(self, model: PreTrainedModel, key: Key, capture: Capture, *arguments: Any) -> Iterator[Any]:
        """`look_over` and `replay`, for a graph without side effects. Its results last as long as the block.

        The model is looked over while the GPU already works, and the results are dropped if it has changed.
        """
        with graph_lock:
            graph = self.captured.get(key)
            results = graph and graph(*arguments)
            self._check_encoder(model)
            if graph and graph is self.captured.get(key):
                self.captured.move_to_end(key)
                yield results
            else:
                yield self.replay(key, capture, *arguments)

    @contextlib.contextmanager
    def replay_on_cpu(self, model: PreTrainedModel, key: Key, capture: Capture, *arguments: Any) -> Iterator[Any]:
        """The same where a replay returns only when its work is done. No other call waits for that."""
        if not self._turn.acquire(blocking=False):
            raise Uncapturable("another thread is running its graphs")
        try:
            self._check_encoder(model)
            with graph_lock:
                graph = self._graph_for(key, capture)
            yield graph(*arguments)
        finally:
            self._turn.release()

    def _check_encoder(self, model: PreTrainedModel) -> None:
        if reason := self.look_over(model):
            raise Uncapturable(reason)
        if self._wrappers:
            raise Uncapturable("it has PEFT adapters")

    def _has_room(self, key: Key) -> bool:
        return len(self.captured) < MAX_GRAPHS and key.bytes + sum(other.bytes for other in self.captured) <= MAX_BYTES

    def _is_time_to_retry(self, key: Key) -> bool:
        if key not in self._failures:
            return False
        wait, next_wait = self._failures[key]
        self._failures[key] = wait - 1, next_wait
        return wait <= 1

    def _add(self, key: Key, capture: Capture) -> None:
        wait = self._failures.pop(key, (0, 1))[1]
        self.refusals.pop(key, None)
        try:
            graph = capture(self._pool)
            while self.captured and not self._has_room(key):
                del self._calls[self.captured.popitem(last=False)[0]]
            self.captured[key] = graph
            self._hold()
        except torch.OutOfMemoryError:
            raise
        except Fallback as obstacle:
            self.refusals[key] = str(obstacle)
        except Exception as error:  # the plain call runs next, and raises whatever is not the graph's fault
            self.refusals[key] = f"the step cannot be captured ({describe_error(error)})"
            # Another thread may have spoiled it, by waiting for the whole GPU.
            self._failures[key] = wait, min(2 * wait, MAX_WAIT)


# Kept beside the models, so that copying or saving one takes no graph along, and deleting one frees them.
caches: weakref.WeakKeyDictionary[PreTrainedModel, GraphCache] = weakref.WeakKeyDictionary()


def graphs_of(model: PreTrainedModel) -> GraphCache:
    return caches.get(model) or caches.setdefault(model, GraphCache())


def report(model: PreTrainedModel, title: str, obstacle: str | None) -> None:
    """Why the model's latest call has no graph, or None: for `summary`, and once for the log."""
    graphs_of(model).last_obstacle = obstacle
    if obstacle:
        log_once(f"{title} runs without a graph: {obstacle}")


class OwnsGraphs:
    """A base for mixins."""

    def _apply(self: Any, fn: Callable[[torch.Tensor], torch.Tensor], *args: Any, **kwargs: Any) -> Any:
        def applied(tensor: torch.Tensor) -> torch.Tensor:
            if (result := fn(tensor)) is not tensor:
                caches.pop(self, None)  # `.cpu()` should leave nothing on the GPU
            return result

        return super()._apply(applied, *args, **kwargs)  # type: ignore[misc]
