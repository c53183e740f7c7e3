"""Cheap random functions in float32 on the CPU, in place of a layer's weights. A probe thus needs no kernel."""

import functools
import math
from collections import UserDict
from typing import Any, Protocol, cast

import torch
from torch import nn
from transformers import Cache, EncoderDecoderCache

from hf_w8a8.compat.private import LinearAttentionLayer
from hf_w8a8.fusion.proof.trace import Trace
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import Operands, Rounding, W8A8Linear
from hf_w8a8.ops.blocks import TorchBlocks
from hf_w8a8.ops.dispatch import Backend, in_two_steps
from hf_w8a8.ops.experts import TorchExperts
from hf_w8a8.ops.mixture import Experts, mix
from hf_w8a8_kernels.operands import Quantized, Weights

_POOL = 2**17


@functools.cache
def _pool(size: int) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.randn(size, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")


class Noise:
    """Normal values, as views of one pool. Drawing them would take longer than the probe."""

    def __init__(self, seed: int) -> None:
        self._offset = 4 * 1009 * seed

    def __call__(self, *shape: int) -> torch.Tensor:
        count = math.prod(shape)
        self._offset = (self._offset + 4 * 257) % _POOL  # each view is aligned
        return _pool(_POOL + 2 ** max(count, _POOL).bit_length())[self._offset :][:count].view(shape)

    def weights(self, outputs: int, inputs: int, *experts: int) -> Weights:
        """Each output reads a few inputs, and all inputs are read. Experts overlap, one value apart."""
        reads = max(-(-inputs // outputs), 2)
        flat = self(reads * outputs + sum(experts)) * reads**-0.5
        codes = flat.as_strided((*experts, reads, outputs), (*[1] * len(experts), outputs, 1))
        return Weights(codes, codes, None if experts else self(outputs) * 0.1)


@functools.cache
def _channels(inputs: int, reads: int, outputs: int) -> torch.Tensor:
    with torch.inference_mode(False):
        rows, columns = torch.arange(reads, device="cpu")[:, None], torch.arange(outputs, device="cpu")
        return ((rows * outputs + columns + rows * (inputs <= outputs)) % inputs).flatten()


def _product(
    codes: torch.Tensor,
    scales: torch.Tensor,
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    reads, outputs = weight.shape[-2:]
    read = codes.reshape(-1, codes.shape[-1]).index_select(1, _channels(codes.shape[-1], reads, outputs))
    out = (read.view(*codes.shape[:-1], reads, outputs) * weight).sum(-2)
    return out if bias is None else out + bias


def _unrounded(
    x: torch.Tensor, rotate: bool, divisor: torch.Tensor | None = None, static_scale: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    return x, x


class _ExpertOps(TorchExperts):
    def group_pairs(self, index: torch.Tensor, experts: int) -> Any:
        return index

    def project_pairs(
        self, codes: torch.Tensor, scales: torch.Tensor, groups: Any, stack: Weights, dtype: torch.dtype
    ) -> torch.Tensor:
        rows = codes if codes.ndim == 3 else codes[:, None]
        return _product(rows, rows, stack.codes[groups], stack.scales, None, dtype)


BACKEND = Backend("probe", in_two_steps(_unrounded, _product), TorchBlocks(_unrounded, _product), _ExpertOps(_product))


class Owner(Protocol):
    trace: Trace
    noise: Noise


class LinearSurrogate(W8A8Linear):
    def __init__(self, owner: Owner, path: str, outputs: int, inputs: int, has_bias: bool = True) -> None:
        nn.Module.__init__(self)
        weights = owner.noise.weights(outputs, inputs)
        weights = weights if has_bias else weights._replace(bias=None)
        # Some models ask a weight for its dtype.
        shown = {"weight": _shown(), "bias": None, "in_features": inputs, "out_features": outputs}
        vars(self).update(shown, _owner=owner, _path=path, _weights=weights)

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        with self._owner.trace.within(None):
            if input.shape[-1] != self.in_features:
                raise ValueError(f"{self._path} gets {input.shape[-1]} features")
            out = _product(input, input, *cast(Weights, self._weights), input.dtype)
        self._owner.trace.note("linear", self._path, input, out)
        return out

    def operands(self: Any, with_images: bool = False) -> Operands:
        return Operands(self._weights, Rounding())


@functools.cache
def _shown() -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32, device="meta")


class ExpertsSurrogate(W8A8Experts):
    def __init__(self, owner: Owner, path: str, stack_shapes: dict[str, tuple[int, int, int]]) -> None:
        super().__init__()
        up, down = (owner.noise.weights(outputs, inputs, count) for count, outputs, inputs in stack_shapes.values())
        self.stack_shapes, self._owner, self._path = stack_shapes, owner, path
        self._experts = Experts(up, "silu", down, False, gated="gate_up_proj" in stack_shapes)

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        with self._owner.trace.within(None):
            index, weights = sorted((*args, *kwargs.values()), key=torch.is_floating_point)
            out = mix(BACKEND, Quantized(hidden_states, hidden_states), index, weights, self._experts, torch.float32)
        self._owner.trace.note("experts", self._path, hidden_states, out, (index, weights))
        return out

    def gate_function(self) -> Any:
        return self._experts.activation

    def operands(self, device: torch.device) -> Experts:
        return self._experts


class Marker:
    """In place of a value that we do not know. Code may hand it on, and fails if it looks at it."""

    def __bool__(self) -> bool:
        raise TypeError("it decides by an argument that we do not know")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__


class BodySurrogate(nn.Module):
    """In place of a body that is called as it is. It gives a tensor, or a tuple of `arity` values."""

    def __init__(self, owner: Owner, path: str, arity: int | None) -> None:
        super().__init__()
        self._owner, self._path = owner, path
        self.extras = None if arity is None else tuple(Marker() for _ in range(arity - 1))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        trace = self._owner.trace
        with trace.within(None):
            x = next(each for each in (*args, *kwargs.values()) if torch.is_tensor(each))
            out = x.roll(1, -1).sin() + 0.3 * x
            trace.called.append((args, kwargs))
        trace.note("called", self._path, x, out)
        return out if self.extras is None else (out, *self.extras)


class CacheSurrogate:
    """It holds a few tokens, and claims far more, so that whatever depends on the position shows."""

    PAST = 2

    def __init__(self, owner: Owner) -> None:
        self._owner = owner

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        with self._owner.trace.within(None):
            self._owner.trace.cached.append((key_states.clone(), value_states.clone(), layer_idx))
            pairs = ((new[:, :, :1].cos().expand(-1, -1, self.PAST, -1), new) for new in (key_states, value_states))
            return tuple(torch.cat(pair, 2) for pair in pairs)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 2**22


class SharedSurrogate(UserDict[Any, Any]):
    """In place of the keys and values that layers share. It has `held` under any name."""

    def __init__(self, owner: Owner, held: tuple[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self._owner, self._held = owner, held

    def __getitem__(self, name: Any) -> Any:
        self._owner.trace.borrowed.append(name)
        return self._held

    def __setitem__(self, name: Any, states: Any) -> None:
        self._owner.trace.lent[name] = states


def cache_of_states(index: int, states: tuple[torch.Tensor, torch.Tensor] | None) -> Cache:
    """transformers' own, since releases differ in how they use it. Its last layer holds copies of the `states`."""
    cache = Cache(layers=[LinearAttentionLayer() for _ in range(index + 1)])
    if states:
        cache.update_conv_state(states[0], index)
        cache.update_recurrent_state(states[1], index)
    return cache


def two_caches(owner: Owner) -> EncoderDecoderCache:
    cache = object.__new__(EncoderDecoderCache)
    vars(cache).update(self_attention_cache=CacheSurrogate(owner), cross_attention_cache=Marker(), is_updated={})
    return cache
