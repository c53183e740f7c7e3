"""The CUDA graphs that belong to a model, and whether the model is still the one that they were captured from."""

import contextlib
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.hooks import has_global_hooks, intercepted
from hf_w8a8.compat.known_code import why_overridden, why_patched, why_unknown_attention
from hf_w8a8.compat.private import GLOBAL_FORWARD_HOOKS, GLOBAL_FORWARD_PRE_HOOKS, tree_map_only, why_missing
from hf_w8a8.fallback import Fallback, Uncapturable, describe_error, log_once
from hf_w8a8.graphs.dynamic_rope import LiftedRotary

MAX_GRAPHS = 8
MAX_WAIT = 32  # calls between two attempts at a capture that keeps failing
PLAIN = (bool, int, float, str, type(None))
_PLAIN_TYPES = frozenset(PLAIN)
OFFLOADED, SPREAD = "layers are offloaded", "the model is on several devices"

# Held while a graph is queued or captured, never in between. One for all models: only one capture can run at a time.
turn = threading.RLock()


class GraphPool:
    """Up to `MAX_GRAPHS` graphs, one for each form of the inputs. The stalest goes first."""

    def __init__(self) -> None:
        self.steps: OrderedDict[Hashable, Callable[..., Any]] = OrderedDict()
        self.refusals: dict[Hashable, str] = {}
        self.met: Counter[Hashable] = Counter()  # calls that had no graph yet
        self.last_obstacle: str | None = None  # why the latest call had no graph
        self.batching: str | None = None  # what the latest manager of continuous batching runs on
        self.cache_obstacle: str | None = None  # why the latest `generate` did not get the INT8 cache
        self.trials: dict[str, str | None] = {}  # by the fast path, why it failed its trial on an untested release
        self._state: list[Any] = []
        self._verdict: str | None = None
        self._kinds: tuple[type, ...] = ()
        self._homes: tuple[str, ...] = ()
        self._failures: dict[Hashable, tuple[int, int]] = {}  # the calls until the next attempt, and after that one

    def look_over(self, model: PreTrainedModel, tensors: list[torch.Tensor] | None = None) -> str | None:
        """What rules out graphs until the model is changed. `tensors` gets all that they may read, to keep it alive.

        A graph holds addresses and Python's decisions, so all end when a tensor moves or a setting changes.
        """
        state = state_of(model, tensors)
        with turn:
            if state != self._state:
                self.steps, self.refusals, self._failures, self._state = OrderedDict(), {}, {}, state
                self._kinds, self._homes = tuple(dict.fromkeys(map(type, model.modules()))), _homes_of(model)
                self._verdict = _why_not(model, self._homes)
            return self.why_not()

    def why_not(self) -> str | None:
        """`look_over`, for a model whose modules are as they last were."""
        if reason := why_missing(GLOBAL_FORWARD_HOOKS, GLOBAL_FORWARD_PRE_HOOKS, tree_map_only):
            return reason
        if has_global_hooks():
            return "there is a hook on all modules"
        patches = (why_patched(kind, self._homes) for kind in self._kinds)
        return self._verdict or next(filter(None, patches), None) or why_unknown_attention(self._state[0])

    def replay(self, key: Hashable, capture: Callable[[], Callable[..., Any]], *arguments: Any) -> Any:
        """Runs the graph for `key`, which `capture` makes if need be. Raises `Uncapturable` where there is none."""
        with turn:
            if key not in self.steps and (key not in self.refusals or self._is_time_to_retry(key)):
                self._add(key, capture)
            if key in self.refusals:
                raise Uncapturable(self.refusals[key])
            self.steps.move_to_end(key)
            return self.steps[key](*arguments)

    @contextlib.contextmanager
    def replay_at_once(
        self, model: PreTrainedModel, key: Hashable, capture: Callable[[], Callable[..., Any]], *arguments: Any
    ) -> Iterator[Any]:
        """`look_over` and `replay`, for a graph without side effects. Its results last as long as the block.

        The model is looked over while the GPU already works, and the results are dropped if it has changed.
        """
        with turn:
            graph = self.steps.get(key)
            results = graph and graph(*arguments)
            if reason := self.look_over(model):
                raise Uncapturable(reason)
            yield results if graph and graph is self.steps.get(key) else self.replay(key, capture, *arguments)

    def _is_time_to_retry(self, key: Hashable) -> bool:
        if key not in self._failures:
            return False
        wait, next_wait = self._failures[key]
        self._failures[key] = wait - 1, next_wait
        return wait <= 1

    def _add(self, key: Hashable, capture: Callable[[], Callable[..., Any]]) -> None:
        wait = self._failures.pop(key, (0, 1))[1]
        self.refusals.pop(key, None)
        try:
            self.steps[key] = capture()
        except torch.OutOfMemoryError:
            raise
        except Fallback as obstacle:
            self.refusals[key] = str(obstacle)
        except Exception as error:  # the plain call runs next, and raises whatever is not the graph's fault
            self.refusals[key] = f"the step cannot be captured ({describe_error(error)})"
            # Another thread may have spoiled it, by waiting for the whole GPU.
            self._failures[key] = wait, min(2 * wait, MAX_WAIT)
        if len(self.steps) > MAX_GRAPHS:
            self.steps.popitem(last=False)


# Kept beside the models, so that copying or saving one takes no graph along, and deleting one frees them.
pools: weakref.WeakKeyDictionary[PreTrainedModel, GraphPool] = weakref.WeakKeyDictionary()


def pool_of(model: PreTrainedModel) -> GraphPool:
    return pools.get(model) or pools.setdefault(model, GraphPool())


def report(model: PreTrainedModel, title: str, obstacle: str | None) -> None:
    """Why the model's latest call has no graph, or None: for `summary`, and once for the log."""
    pool_of(model).last_obstacle = obstacle
    if obstacle:
        log_once(f"{title} runs without a CUDA graph: {obstacle}")


class OwnsGraphs:
    """A base for mixins."""

    def _apply(self: Any, *args: Any, **kwargs: Any) -> Any:
        pools.pop(self, None)  # `.cpu()` should leave nothing on the GPU
        return super()._apply(*args, **kwargs)  # type: ignore[misc]


def state_of(model: PreTrainedModel, tensors: list[torch.Tensor] | None = None) -> list[Any]:
    """It delays every first token, so it reads the modules' dictionaries and not torch's iterators."""
    config = model.config.get_text_config(decoder=True)
    state, modules = [config._attn_implementation, *_settings(vars(config))], [model]
    for module in modules:
        if module is None:
            continue
        own = vars(module)
        modules += own["_modules"].values()
        state += id(module), type(module), id(own.get("forward")), own.get("_compiled_call_impl") is None
        state += *own["_forward_hooks"], *own["_forward_pre_hooks"], own["training"]
        if not isinstance(module, LiftedRotary):
            state += _settings(own, with_functions=module is not model)  # libraries wrap its `generate` for a call
            for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
                if tensor is not None:
                    state += tensor.data_ptr(), tensor.shape, tensor.dtype
                    if tensors is not None:
                        tensors.append(tensor.data)
    return state


def _settings(attributes: dict[str, Any], with_functions: bool = False) -> list[Any]:
    return [
        value if type(value) in _PLAIN_TYPES else id(value)
        for name, value in attributes.items()
        if name[0] != "_" and (type(value) in _PLAIN_TYPES or (with_functions and callable(value)))
    ]


def _homes_of(model: PreTrainedModel) -> tuple[str, ...]:
    """We know the file of a layer that we fuse, wherever it is."""
    return tuple({original_class(module).__module__ for module in model.modules() if "_w8a8_family" in vars(module)})


def _why_not(model: PreTrainedModel, homes: tuple[str, ...]) -> str | None:
    devices = {tensor.device for tensor in model.parameters()}
    if torch.device("meta") in devices:
        return OFFLOADED
    if len(devices) > 1:
        return SPREAD
    for name, module in model.named_modules():
        if module.training:
            return "the model is in training mode"
        if type(module).__module__.startswith("peft."):
            return "the model has PEFT adapters"
        if reason := "is compiled" if module._compiled_call_impl else intercepted(module):
            return f"{name or 'the model'} {reason}"
        if not why_patched(type(module), homes) and (reason := why_overridden(module, homes)):
            return f"{name or 'the model'} was patched: {reason}"
    return None
