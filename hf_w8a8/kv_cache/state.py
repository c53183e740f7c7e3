"""The layers of our caches that hold a recurrent state, and what stands for one in a graph.

A state cannot be cropped. So a graph reads one copy and writes another, and swapping them takes a pass back.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import CacheLayerMixin

from hf_w8a8.compat.private import Absent, LinearAttentionCacheLayerMixin, LinearAttentionLayer
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.dispatch import kernels_for
from hf_w8a8_kernels.operands import Column

# The shape, dtype and device of a convolution's state and of a recurrent one, or None for one that is not there.
Forms = Sequence[tuple[Any, ...] | None]
_COLUMNS = Column.KEYS, Column.VALUES


def form_of(state: torch.Tensor | None) -> tuple[Any, ...] | None:
    return None if state is None else (state.shape, state.dtype, state.device)


class StateLayer(LinearAttentionLayer):
    """transformers' own layer, with a spare copy of its states."""

    _uncounted = 0  # the tokens that graphs have added
    _begins = False
    _spares: dict[int, list[Any]]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_spares"}

    def forms(self) -> list[Forms]:
        """For each of its pairs of states."""
        return [list(map(form_of, pair)) for pair in self._pairs()]

    def table_rows(self, first: Forms | None, rest: Sequence[int]) -> list[int]:
        """One for each pair, which ends in the `rest`. A layer that begins anew is told the forms of its `first`."""
        spares, rows, self._begins = self.__dict__.setdefault("_spares", {}), list[int](), first is not None
        if first:
            self.conv_states[0] = self.recurrent_states[0] = None
            self._note_what_is_held()
        for index, forms in enumerate([first] if first else self.forms()):
            spare = spares.setdefault(index, [None, None])
            for side, (states, form) in enumerate(zip((self.conv_states, self.recurrent_states), forms, strict=True)):
                states[index] = None if states[index] is None else dense(states[index])
                if form is None:
                    spare[side] = None
                elif form_of(spare[side]) != form:
                    spare[side] = torch.empty(form[0], dtype=form[1], device=form[2])
            held = self.conv_states[index], self.recurrent_states[index], *spare
            rows += *(0 if each is None else each.data_ptr() for each in held), *rest
        return rows

    def swap(self, count: int) -> None:
        """After a pass over `count` tokens, or with minus that to take it back."""
        for index, spare in self._spares.items():
            self.conv_states[index], spare[0] = spare[0], self.conv_states[index]
            self.recurrent_states[index], spare[1] = spare[1], self.recurrent_states[index]
        self._uncounted += count
        if self._begins:
            self._note_what_is_held()

    def reset(self) -> None:
        super().reset()
        self._uncounted = 0

    def get_seq_length(self) -> Any:
        return super().get_seq_length() + self._uncounted

    @property
    def nbytes(self) -> int:
        pairs = *self._pairs(), *vars(self).get("_spares", {}).values()
        return sum(each.nbytes for pair in pairs for each in pair if each is not None)

    def _pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.conv_states.values(), self.recurrent_states.values(), strict=True)

    def _note_what_is_held(self) -> None:
        is_held = (conv := self.conv_states[0]) is not None
        self.has_previous_state[0] = self.is_conv_states_initialized[0] = self.is_recurrent_states_initialized[0] = (
            is_held
        )
        if is_held:
            self.conv_kernel_size[0], self.dtype, self.device = conv.shape[-1], conv.dtype, conv.device


class TableState(LinearAttentionLayer):
    """For `count` tokens in a graph. Our kernels read where the real states are from `rows` of a table.

    A model's own code gets copies. They are stored when it turns to the next layer, which `opened` is shared with.
    """

    def __init__(
        self, like: StateLayer, forms: list[Forms], rows: torch.Tensor, count: int, opened: list["TableState"]
    ) -> None:
        flags = {name: value for name, value in vars(like).items() if name in _FLAGS}
        self.__dict__.update({name: dict(value) if isinstance(value, dict) else value for name, value in flags.items()})
        self._forms, self._tables, self._count, self._opened = forms, [row.data_ptr() for row in rows], count, opened
        self._flags, self.writes = dict(self.has_previous_state), 0
        self._copies: list[dict[int, Any]] = []

    @property
    def is_used(self) -> bool:
        return any(map(any, self._forms))

    def claim(self, forms: Forms, count: int) -> int:
        """The address of its row."""
        if [list(forms)] != self._forms or count != self._count:
            raise Uncapturable("its states are not like those that the cache expects")
        self.writes += 1
        return self._tables[0]

    @property
    def conv_states(self) -> dict[int, Any]:
        return self._open()[0]

    @property
    def recurrent_states(self) -> dict[int, Any]:
        return self._open()[1]

    @property
    def cumulative_length_linear(self) -> torch.Tensor:
        """What newer releases count on it goes nowhere. The real layer counts."""
        return torch.zeros((), dtype=torch.int64, device="cpu")

    def lazy_initialization(self, *args: Any, **kwargs: Any) -> None:
        raise Uncapturable("the step begins a new state")

    def discard(self) -> None:
        self._copies = []

    def close(self) -> None:
        copies, self._copies = self._copies, []
        for index, (forms, table) in enumerate(zip(self._forms, self._tables, strict=True)):
            for states, form, column in zip(copies, forms, _COLUMNS, strict=True):
                if (state := states[index]) is None and form is None:
                    continue
                if form_of(state) != form or self.has_previous_state != self._flags:
                    raise Uncapturable("the step changes the form of a state")
                kernels_for(state.device).copy(dense(state), table, column, "new state")

    def _open(self) -> list[dict[int, Any]]:
        if not self._copies:
            if self._count > 1:
                raise Uncapturable("its recurrent layers are not fused")
            while self._opened:
                self._opened.pop().close()
            self._copies = [{}, {}]
            for index, (forms, table) in enumerate(zip(self._forms, self._tables, strict=True)):
                for states, form, column in zip(self._copies, forms, _COLUMNS, strict=True):
                    states[index] = form and torch.empty(form[0], dtype=form[1], device=form[2])
                    if form:
                        kernels_for(form[2]).copy(states[index], table, column, "state")
            self._opened.append(self)
            self.writes += 1
        return self._copies


_FLAGS = {"number_of_states", "is_conv_states_initialized", "is_recurrent_states_initialized", "has_previous_state"}
_FLAGS |= {"conv_kernel_size", "device", "dtype", "record_past"}


class HybridLayer:
    """Keys and values beside a state. Each attribute is that of the part which has it."""

    _OF_BOTH = ("reset", "crop", "reorder_cache", "activate_past_recording", "offload", "prefetch")
    _OF_KV = ("get_seq_length", "get_max_length", "is_compileable", "supports_early_init")

    def __init__(self, kv: Any, state: Any) -> None:
        vars(self).update(kv=kv, state=state)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "kv" not in vars(self):
            raise AttributeError(name)
        if name in self._OF_BOTH:
            return lambda *args, **kwargs: [getattr(part, name)(*args, **kwargs) for part in (self.state, self.kv)]
        if name == "nbytes":
            return self.kv.nbytes + self.state.nbytes
        return getattr(self._owners(name)[0], name)

    def __setattr__(self, name: str, value: Any) -> None:
        for part in self._owners(name):
            setattr(part, name, value)

    def _owners(self, name: str) -> list[Any]:
        parts = (self.kv,) if name in self._OF_KV else (self.state, self.kv)
        return [part for part in parts if hasattr(type(part), name) or name in vars(part)] or [self.kv]


if not isinstance(LinearAttentionCacheLayerMixin, Absent):
    LinearAttentionCacheLayerMixin.register(HybridLayer)
    CacheLayerMixin.register(HybridLayer)


def plain_state_layer(cache: Any, index: int) -> Any:
    """None unless it holds one pair of states in the usual way, and nothing of the past."""
    layers = getattr(cache, "layers", ())
    layer = layers[index] if index < len(layers) and not getattr(cache, "offloading", False) else None
    return layer if type(layer) in (LinearAttentionLayer, StateLayer, TableState) and not layer.record_past else None  # type: ignore[union-attr]
