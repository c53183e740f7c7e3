"""A copy of a layer that has its code and its settings, but surrogates for its weights. Probes run on it."""

import copy
import functools
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface, PreTrainedConfig

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.known_code import in_plain_torch
from hf_w8a8.fusion.arguments import ANGLES, BOUNDS, MASK, PER_LAYER, POSITIONS, SHARED, Form, Signature
from hf_w8a8.fusion.description import Description
from hf_w8a8.fusion.layer import FusedSteps
from hf_w8a8.fusion.parts import Parts, linear_in
from hf_w8a8.fusion.proof import surrogates
from hf_w8a8.fusion.proof.surrogates import CacheSurrogate, Marker, Noise
from hf_w8a8.fusion.proof.trace import AttentionCall, Trace, Watch
from hf_w8a8.fusion.settings import ABSENT, Settings, settings_of
from hf_w8a8.layers.adapters import LowRankWrapper
from hf_w8a8.layers.experts import W8A8Experts, routers_in
from hf_w8a8.layers.linear import Operands, features
from hf_w8a8.layers.shard import features_in_a_call, whole_stack_shapes

MARKER = "w8a8_marker"  # a keyword that shows where a layer's other keywords go
_ATTENTION = "w8a8_probe"
_ADDED_BY_OTHERS = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl", "_w8a8_fusion")
_MAX_VALUES = 2**22  # a larger tensor is no norm's or router's
_trace: ContextVar[Trace] = ContextVar("trace")


class Twin:
    """The child that is `called` becomes a surrogate too. `settings` collects what the code reads from configs.

    One that `infers` has other weights than one that checks, so that a description cannot owe anything to them.
    """

    def __init__(
        self,
        layer: nn.Module,
        signature: Signature,
        form: Form,
        settings: Settings,
        infers: bool,
        called: str | None,
        arity: int | None,
    ) -> None:
        AttentionInterface.register(_ATTENTION, _attend)
        self.signature, self.form, self.settings = signature, form, settings
        self.noise, self.trace = Noise(seed=int(infers)), Trace(infers)
        self.implementation = _ATTENTION
        self.children: dict[str, Any] = {}
        self.called, self.arity = called, arity
        self._delta = signature.delta if signature.delta != called else None
        self._routers = {f"{path}.{name}".removeprefix(".") for path, name in routers_in(layer)}
        self._copy(layer, "")

    def arguments(self, tokens: int = 3, is_bare: bool = False) -> dict[str, Any]:
        """A call of its form. A bare one has no mask, no cache and one sequence."""
        signature, form, batch = self.signature, self.form, 1 if is_bare else 2
        leading = (batch, tokens) if form.axes == 3 else (batch * tokens,)
        offered: dict[str, Any] = {"use_cache": not is_bare}
        offered[POSITIONS] = 2**22 + torch.arange(batch * tokens, device="cpu").view(leading) * 2**18
        if form.coordinates:
            offered[POSITIONS] = offered[POSITIONS][..., None] + torch.arange(form.coordinates, device="cpu")
        if form.per_layer:
            offered[PER_LAYER] = self.noise(*leading, form.per_layer).clone()
        if form.shares:
            offered[SHARED] = surrogates.SharedSurrogate(self, self._borrowed(batch, tokens))
        if form.rope_dim:  # each channel has an angle of its own, which shows how they are paired
            offered[ANGLES] = self.noise(*leading, form.rope_dim).clone(), self.noise(*leading, form.rope_dim).clone()
        if form.axes == 2:
            offered[BOUNDS] = torch.arange(batch + 1, dtype=torch.int32, device="cpu") * tokens
        elif self._delta and not is_bare:
            offered[signature.cache] = self._states(batch)
            if tokens > 1 and not self.trace.keeps_events:  # inference would not find the input again
                offered[MASK] = torch.arange(batch * tokens, device="cpu").view(leading) != 1
        elif not is_bare:
            mask = self.noise(batch, 1, tokens, tokens + CacheSurrogate.PAST).clone()
            offered[MASK] = mask > 0 if form.is_eager == (tokens == 1) else mask  # both kinds occur
            offered[signature.cache] = surrogates.two_caches(self) if form.has_two_caches else CacheSurrogate(self)
        arguments: dict[str, Any] = dict.fromkeys(signature.required)
        arguments |= {name: value for name, value in offered.items() if signature.takes(name)}
        arguments |= {name: Marker() for name in (*form.others, *[MARKER] * signature.takes_any)}
        return arguments | {signature.names[0]: self.noise(*leading, form.width) + 0.5}

    def run_own(self, arguments: dict[str, Any]) -> Trace:
        trace, keywords = self.new_trace(), self._with_fresh_states(arguments)
        x = keywords.pop(self.signature.names[0]).clone()
        modules = [child for child in self.children.values() if child._modules]
        before = [(len(vars(module)), settings_of(module)) for module in modules]
        self.implementation = _Alias("eager" if self.form.is_eager else "sdpa")
        try:
            with Watch(trace, self.form.dtype):
                trace.result = self.children[""].forward(x, **keywords)
        finally:
            self.implementation = _ATTENTION
        if before != [(len(vars(module)), settings_of(module)) for module in modules]:
            raise ValueError("it keeps state between calls")
        return self._with_new_states(trace, keywords)

    def run_fused(self, description: Description, arguments: dict[str, Any]) -> Trace:
        trace, arguments = self.new_trace(), self._with_fresh_states(arguments)
        x, cache = arguments[self.signature.names[0]], arguments.get(self.signature.cache)
        steps = FusedSteps(description, self.parts(), self.form.width, self.form.axes == 2)
        trace.result = steps.for_call(x.clone(), arguments, cache)()
        return self._with_new_states(trace, arguments)

    def parts(self) -> Parts:
        return _Parts(self.children, surrogates.BACKEND, torch.float32, torch.device("cpu"), uses_kernels=True)

    def new_trace(self) -> Trace:
        self.trace = Trace(self.trace.keeps_events)
        _trace.set(self.trace)
        return self.trace

    def _borrowed(self, batch: int, tokens: int) -> Any:
        for child in self.children.values():
            if {"head_dim", "num_key_value_groups"} <= vars(child).keys() and "q_proj" in child._modules:
                heads = features(child.q_proj)[0] // child.head_dim // child.num_key_value_groups
                return tuple(self.noise(batch, heads, tokens + CacheSurrogate.PAST, child.head_dim) for _ in range(2))
        return Marker()

    def _states(self, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
        module = self.children[self._delta or ""]
        memory = self.noise(batch, len(module.A_log), module.head_k_dim, len(module.norm.weight))
        return self.noise(batch, *module.conv1d.weight.shape[::2]), memory

    def _with_fresh_states(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Each run changes them."""
        if not self._delta or (states := arguments.get(self.signature.cache)) is None:
            return dict(arguments)
        return arguments | {
            self.signature.cache: surrogates.cache_of_states(self.children[self._delta].layer_idx, states)
        }

    def _with_new_states(self, trace: Trace, arguments: dict[str, Any]) -> Trace:
        if self._delta and (cache := arguments.get(self.signature.cache)) is not None:
            trace.cached.append((cache.layers[-1].conv_states[0], cache.layers[-1].recurrent_states[0], len(cache) - 1))
        return trace

    def _copy(self, module: Any, path: str) -> nn.Module:
        twin: nn.Module
        if path == self.called:
            twin = surrogates.BodySurrogate(self, path, self.arity)
        elif (
            linear := linear_in(module := module.base_layer if isinstance(module, LowRankWrapper) else module)
        ) is not None:
            has_bias = linear.bias is not None or not path.startswith(f"{self._delta}.")  # a mask would show it
            twin = surrogates.LinearSurrogate(self, path, *features_in_a_call(linear), has_bias)
        elif isinstance(module, W8A8Experts):
            twin = surrogates.ExpertsSurrogate(self, path, whole_stack_shapes(module))
        else:
            twin = self.children[path] = object.__new__(original_class(module))
            self._fill(twin, module, path)
        return self.children.setdefault(path, twin)

    def _fill(self, twin: nn.Module, module: Any, path: str) -> None:
        nn.Module.__init__(twin)
        state = vars(twin)
        for name, value in vars(module).items():
            if name not in state and name not in _ADDED_BY_OTHERS:
                state[name] = self._value(value, module, twin)
        for table in ("_parameters", "_buffers"):
            state[table] = {name: self._value(tensor, module, twin) for name, tensor in vars(module)[table].items()}
        for name, child in module._modules.items():
            state["_modules"][name] = None if child is None else self._copy(child, f"{path}.{name}".removeprefix("."))
        state["training"] = False
        if path in self._routers:
            state["forward"] = functools.partial(self._call_router, path, twin.forward)
        elif path == self._delta:
            state["forward"] = in_plain_torch(type(twin).forward).__get__(twin)
        elif not module._modules:
            state["forward"] = functools.partial(self._call_leaf, path, twin.forward)

    def _value(self, value: Any, module: nn.Module, twin: nn.Module) -> Any:
        if isinstance(value, PreTrainedConfig):
            return _Config(self, value)
        if torch.is_tensor(value):
            if not value.is_floating_point() or value.numel() > _MAX_VALUES:
                return torch.empty(value.shape, dtype=value.dtype, device="meta")  # any use of it fails
            noise = self.noise(*value.shape)
            return noise * value.shape[-1] ** -0.5 if value.ndim > 1 else 1 + 0.3 * noise
        if getattr(value, "__self__", None) is module:
            return value.__func__.__get__(twin)
        return copy.copy(value) if isinstance(value, list | dict | set) else value

    def _call_router(self, path: str, forward: Any, x: torch.Tensor) -> Any:
        """Its children count as its own code."""
        events = len(self.trace.events)
        with self.trace.within(path):
            result = forward(x)
        del self.trace.events[events:]
        self.trace.note("router", path, x, x, result)
        return result

    def _call_leaf(self, path: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
        """One that maps a tensor may be a norm or an activation. What others do counts as the layer's own code."""
        given = *args, *kwargs.values()
        if len(given) != 1 or not torch.is_tensor(given[0]) or self.trace.inside in self._routers:
            return forward(*args, **kwargs)
        if not self.trace.keeps_events:
            with self.trace.within(path):
                return forward(*args, **kwargs)
        with self.trace.within(None):
            x = given[0].clone()
        with self.trace.within(path):
            out = forward(*args, **kwargs)
        with self.trace.within(None):
            if torch.is_tensor(out) and out.shape == x.shape and not torch.equal(out, x):
                self.trace.note("leaf", path, x, out)
        return out


class _Parts(Parts):
    def _operands(self, path: str, layer: Any, N: int, K: int) -> Operands | None:
        return layer.operands()


class _Alias(str):
    """Code that compares it sees the model's implementation. transformers' registry finds the probe's."""

    def __hash__(self) -> int:
        return hash(_ATTENTION)

    def __eq__(self, other: object) -> bool:
        return other == _ATTENTION or str.__eq__(self, other) is True


class _Config:
    """Reads from a config, and notes what was read."""

    __slots__ = ("_config", "_twin")

    def __init__(self, twin: Twin, config: PreTrainedConfig) -> None:
        self._twin, self._config = twin, config

    def __getattr__(self, name: str) -> Any:
        if name == "_attn_implementation":
            return self._twin.implementation
        if (value := self._twin.settings.read(self._config, name)) is ABSENT:
            raise AttributeError(name)
        return value


def _attend(module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
    trace = _trace.get()
    with trace.within(None):
        return trace.attend(AttentionCall(module, query, key, value, attention_mask, options)).transpose(
            1, 2
        ).contiguous(), None
