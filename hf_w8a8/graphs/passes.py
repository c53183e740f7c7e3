"""A decoder's pass over some new tokens, in fixed shapes: a step, a few guessed tokens, or a short prompt.

It serves any cache of its form, at any length, and keeps nothing of a call. Tokens are padded on the right, where
causal attention never looks, with copies of the last: any other could overflow. Their slots in the cache stay free.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from hf_w8a8.compat.cache import CACHE, decoder_config
from hf_w8a8.compat.private import disable_current_modes, tree_map_only
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.graphs import capture, dynamic_rope
from hf_w8a8.graphs.breaks import Breaks
from hf_w8a8.graphs.cache import bucket
from hf_w8a8.graphs.handles import serving_handles
from hf_w8a8.kv_cache.cache import GrowingCache
from hf_w8a8.kv_cache.cross import CROSS, Cross, CrossLayer
from hf_w8a8.kv_cache.layer import GrowingLayer, KVShape
from hf_w8a8.kv_cache.state import Forms, StateLayer, TableState
from hf_w8a8.kv_cache.table import (
    TABLE_STRIDE,
    PaddedLayer,
    StandInCache,
    StandInLayer,
    TableLayer,
    blank_mask,
    mask_columns,
    staged,
    table_row,
)
from hf_w8a8.layers.adapters import MixedBatch, mixed_batch, mixing
from hf_w8a8.ops.dispatch import kernels_for
from hf_w8a8.ops.reference import hadamard_matrix

KEPT, DEEPSTACK = "logits_to_keep", "deepstack_visual_embeds"
_STEADY_ROWS = 64  # with more, a GEMM that starts early only takes room from the kernel before it


class Pass(NamedTuple):
    """`inputs` are the model's keyword arguments besides the cache and the mask. With several tokens, each tensor among
    them has one entry for each token.

    `kv_shapes` are those of the cache's layers that the pass writes. `mask` is bool, and reaches to the `padded` end.
    `first_states` has, by their places, the forms of the states that an empty cache will get. A step with a `span` runs
    the model's own attention, on sequences that are padded on the left to that length. A model that `is_relative` is
    told that length as its cache's.
    """

    cache: GrowingCache
    kv_shapes: Sequence[KVShape]
    mask: torch.Tensor | None
    inputs: dict[str, Any]
    count: int = 1  # type: ignore[assignment]
    first_states: Mapping[int, Forms] = MappingProxyType({})
    span: int = 0
    is_relative: bool = False

    @property
    def layers(self) -> list[GrowingLayer]:
        return self.cache.key_layers[: len(self.kv_shapes)]

    @property
    def state_forms(self) -> dict[int, list[Forms]]:
        """By the places of the recurrent layers."""
        first, layers = self.first_states, self.cache.state_layers.items()
        return {place: [first[place]] if place in first else layer.forms() for place, layer in layers}

    @property
    def cross(self) -> Cross | None:
        return self.inputs.get(CROSS)

    @property
    def padded(self) -> int:
        return bucket(self.count)

    @property
    def kept(self) -> int:
        """How many of the last logits are picked out of the padded ones. 0 where all are computed."""
        wanted = self.inputs.get(KEPT) or 0
        return wanted if wanted < self.count else 0

    @property
    def is_short(self) -> bool:
        """Whether it is a step that gets the attention kernel for a short cache."""
        return self.count == 1 and not self.span and self.layers[0].short_steps > 0

    @property
    def needs_floats(self) -> bool:
        """A prompt attends to its float keys. With a mask, that takes one float layer, which all layers use in turn."""
        return self.mask is not None and any(layer.int8 and not layer.cumulative_length for layer in self.layers)

    def padded_shape(self, name: str) -> list[int]:
        shape = list(self.inputs[name].shape)
        if self.count > 1:
            shape[token_axis(name)] = self.padded
        return shape

    def take_back(self) -> None:
        """A pass leaves nothing but its tokens in the cache."""
        for layer in self.layers:
            layer.take_back(self.count)
        for state in self.cache.state_layers.values():
            state.swap(-self.count)


def token_axis(name: str) -> int:
    return {"inputs_embeds": 1, DEEPSTACK: 2}.get(name, -1)


def last_logits(outputs: Any) -> torch.Tensor:
    return outputs.logits[:, -1].to(torch.float32, copy=True)


def check_writes(layers: Sequence[StandInLayer | TableState]) -> None:
    if any(layer.writes != 1 for layer in layers):
        raise Uncapturable("the pass does not write once to each layer of the cache")


def _width(kv_shape: KVShape) -> int:
    return kv_shape.kv_heads * kv_shape.head_dim


def _device_of(forms: list[Forms], default: torch.device) -> torch.device:
    return next((form[2] for pair in forms for form in pair if form), default)


class FixedPass:
    """The tensors that a pass reads. Run from Python, it gives the very bits of its graph."""

    def __init__(self, call: Pass) -> None:
        tensors = {name: value for name, value in call.inputs.items() if torch.is_tensor(value)}
        self._device = device = next(iter(tensors.values())).device
        padded, kept, width, needs_floats = call.padded, bucket(call.kept), len(TABLE_STRIDE), call.needs_floats
        # Tensors made in inference mode could not be refilled outside it.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = {name: value.new_empty(call.padded_shape(name)) for name, value in tensors.items()}
            forms, count = call.state_forms, len(call.kv_shapes)
            entries = (count + needs_floats + sum(map(len, forms.values()))) * width
            sizes = [entries, len(call.cross.cache.layers) * width if call.cross else 0, padded, kept]
            self._numbers = torch.empty(sum(sizes), dtype=torch.int64, device=device)
            table, cross_table, self._rows, of_logits = self._numbers.split(sizes)
            # Kernels read the table on their own GPU, so each has a copy.
            self._state_devices = [_device_of(each, device) for each in forms.values()]
            devices = [*(each.device for each in call.kv_shapes), *self._state_devices]
            self._tables = {
                each: torch.empty_like(table, device=each).view(-1, width) for each in set(devices) - {device}
            }
            self._tables[device], blank = table.view(-1, width), blank_mask(call.kv_shapes[0].batch, device)
            self._blank, self._mask = blank, table.new_empty((len(blank), call.span)) if call.span else blank
            self._mixed = (mixed := mixed_batch.get()) and MixedBatch(mixed.names, device, mixed.index.clone())
        own_rows = (self._tables[kv_shape.device][place] for place, kv_shape in enumerate(call.kv_shapes))
        self._layers = [
            PaddedLayer(*each, self._mask) if call.span else TableLayer(*each, padded, blank)
            for each in zip(call.layers, own_rows, call.kv_shapes, strict=False)
        ]
        is_short = call.is_short
        for layer in self._layers:
            layer.is_dense, layer.is_short = layer.is_empty and call.mask is None, is_short
            if needs_floats:
                like = GrowingLayer(window=layer.sliding_window)
                layer.in_float = TableLayer(like, self._tables[device][count], layer.kv_shape, padded, blank)
        self._opened: list[TableState] = []
        self._is_step = padded == 1
        starts = accumulate(map(len, forms.values()), initial=count + needs_floats)
        states = {
            place: TableState(like, forms[place], self._tables[own][start:][: len(forms[place])], padded, self._opened)
            for (place, like), own, start in zip(
                call.cache.state_layers.items(), self._state_devices, starts, strict=False
            )
        }
        self._written: list[Any] = [*self._layers, *(state for state in states.values() if state.is_used)]
        self._table_cache = StandInCache(call.cache.layers_made_of(self._layers, states), call.span, call.is_relative)
        self._arguments = call.inputs | self._inputs | {CACHE: self._table_cache, "attention_mask": self._mask}
        if call.cross:
            read = [
                CrossLayer(*each, blank)
                for each in zip(call.cross.cache.layers, cross_table.view(-1, width), strict=True)
            ]
            self._arguments[CROSS], self._written = Cross(StandInCache(read), blank), self._written + read
        if padded > 1 and KEPT in call.inputs:
            self._arguments[KEPT] = of_logits if kept else 0

    def run(self, forward: Callable[..., Any], call: Pass) -> Any:
        with self._loaded(call):
            outputs = self._call(forward)
        self._count(call.layers, call.cache.state_layers.values(), call.count)
        return self._results(outputs, call, torch.Tensor.contiguous)

    def _call(self, forward: Callable[..., Any]) -> Any:
        for layer in self._written:
            layer.writes = 0
        while self._opened:  # by an attempt that failed
            self._opened.pop().discard()
        with capture.as_if_capturing() if self._is_step else contextlib.nullcontext():
            outputs = forward(**self._arguments)
        while self._opened:
            self._opened.pop().close()
        check_writes(self._written)
        for name, value in outputs.items():
            if value is not self._table_cache and not all(
                map(torch.is_tensor, value if type(value) is tuple else [value])
            ):
                raise Uncapturable(f"the pass returns {name}")
        return outputs

    @contextlib.contextmanager
    def _loaded(self, call: Pass) -> Iterator[None]:
        """The spare layer lasts until the pass is queued."""
        self._load(call, spare := [GrowingLayer()] if call.needs_floats else [])
        yield
        spare.clear()

    def _load(self, call: Pass, spare: list[GrowingLayer]) -> None:
        count, padded, kept, rows = call.count, call.padded, call.kept, list[int]()
        layers = call.layers
        past, largest = layers[0].cumulative_length, max(call.kv_shapes, key=_width) if spare else call.kv_shapes[0]
        masks = {device: None if call.mask is None else call.mask.to(device) for device in self._tables}
        self._copied_masks = [each for each in masks.values() if each is not call.mask]  # later steps read on in them
        for layer, kv_shape in zip(layers + spare, [*call.kv_shapes, largest], strict=False):
            if not layer.cumulative_length:
                layer.begin(kv_shape, padded)
            rows += table_row(layer, masks[kv_shape.device], padded)
        for (place, state), device in zip(call.cache.state_layers.items(), self._state_devices, strict=True):
            rows += state.table_rows(call.first_states.get(place), (count, 0, *mask_columns(masks[device], past), past))
        rows += call.cross.table_rows() if call.cross else ()
        rows += (
            *range(count),
            *[count - 1] * (padded - count),
            *range(count - kept, count),
            *[count - 1] * (bucket(kept) - kept),
        )
        self._numbers.copy_(numbers := staged(rows, self._device), non_blocking=True)
        for device in self._tables.keys() - {self._device}:
            self._tables[device].view(-1).copy_(numbers[: self._tables[device].numel()], non_blocking=True)
        for name, fixed in self._inputs.items():
            if count == padded:
                fixed.copy_(call.inputs[name])
            else:
                torch.index_select(call.inputs[name], token_axis(name), self._rows, out=fixed)
        if call.span:
            self._mask[:, : -past - 1].zero_()
            seen = self._mask[:, -past - 1 :]
            seen.fill_(1) if call.mask is None else seen.copy_(call.mask[:, : past + 1])
        if self._mixed and (mixed := mixed_batch.get()):
            self._mixed.index.copy_(mixed.index)

    def _count(self, layers: list[GrowingLayer], states: Iterable[StateLayer], count: int) -> None:
        for layer in layers:
            layer.cumulative_length += count
        for state in states:
            state.swap(count)

    def _results(self, outputs: Any, call: Pass, own: Callable[[torch.Tensor], torch.Tensor]) -> Any:
        fields = dict(outputs)
        if call.padded > 1:
            name = "logits" if "logits" in fields else "last_hidden_state"
            fields[name] = fields[name][:, : call.kept or call.count]
            if "hidden_states" in fields:
                fields["hidden_states"] = tuple(each[:, : call.count] for each in fields["hidden_states"])
        for name, value in fields.items():
            fields[name] = (
                call.cache
                if value is self._table_cache
                else own(value)
                if torch.is_tensor(value)
                else tree_map_only(torch.Tensor, own, value)
            )
        return type(outputs)(**fields)


class CapturedPass(FixedPass):
    """`forward` is the model's own. Calls must take turns."""

    def __init__(
        self, model: PreTrainedModel, forward: Callable[..., Any], call: Pass, memory: capture.MemoryPool
    ) -> None:
        super().__init__(call)
        self._memory = memory
        self._devices = list(dict.fromkeys([self._device, *(parameter.device for parameter in model.parameters())]))
        self._ropes: list[tuple[Callable[[], Any], Any]] = []
        self._ticket: object = None
        with torch.inference_mode(False), torch.no_grad():
            self._strides = {device: torch.tensor(TABLE_STRIDE, device=device) for device in self._tables}
            with self._loaded(call):
                self._capture(model, forward, call)

    def __call__(self, call: Pass) -> Any:
        with self._loaded(call):
            self._run(call.layers, call.cache.state_layers.values(), call.count)
        return self._results(self._outputs, call, functools.partial(torch.clone, memory_format=torch.contiguous_format))

    def lend(self) -> object:
        """Return a ticket that lets the caller replay without reloading inputs, until another call uses this graph."""
        self._ticket = object()
        return self._ticket

    def follow_up(
        self, ticket: object, layers: list[GrowingLayer], states: Iterable[StateLayer], tokens: torch.Tensor
    ) -> torch.Tensor | None:
        """The float32 logits of the next step, for which the cache and the mask must have room. None if void."""
        if ticket is not self._ticket:
            return None
        self._memory.wait_for_replays(*self._devices)
        self._inputs["input_ids"].copy_(tokens)
        try:
            self._run(layers, states, 1)
        except Uncapturable:  # from a break. The call with all inputs meets it again, and reports it.
            self._ticket = None
            return None
        return last_logits(self._outputs)

    def _run(self, layers: list[GrowingLayer], states: Iterable[StateLayer], count: int) -> None:
        for compute, angles in self._ropes:
            torch._foreach_copy_(angles, compute())
        self._replay()
        self._count(layers, states, count)

    def _load(self, call: Pass, spare: list[GrowingLayer]) -> None:
        self._ticket = None
        self._memory.wait_for_replays(*self._devices)
        super()._load(call, spare)

    def _capture(self, model: PreTrainedModel, forward: Callable[..., Any], call: Pass) -> None:
        """The dry run writes the new tokens' slots, which is harmless: whatever runs next writes them again."""
        lasting = [self._numbers, self._blank, self._mask, *self._inputs.values(), *self._tables.values()]
        lasting += map(hadamard_matrix, self._tables) if call.span else []
        lasting += [self._mixed.index] if self._mixed else []
        dry_run = capture.DryRun(chain(lasting, model.parameters(), model.buffers()), *self._devices)
        breaks = Breaks(model)

        def run(lift: Callable[..., Any]) -> Any:
            token = dynamic_rope.lifter.set(lift)
            # What a mixed batch derives from its index must be derived anew in the graph.
            mixed = self._mixed and MixedBatch(self._mixed.names, self._device, self._mixed.index)
            try:
                with mixing(mixed), capture.ScalarsOnDevice() if call.padded == 1 else contextlib.nullcontext():
                    return self._call(forward)
            finally:
                dynamic_rope.lifter.reset(token)

        def lift(rope: Callable[..., Any], like: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            positions = [value for value in (*args, *kwargs.values()) if torch.is_tensor(value)]
            with disable_current_modes():
                if not all(any(capture.overlap(value, fixed) for fixed in lasting) for value in positions):
                    raise Uncapturable("its RoPE reads positions on the host that the step computes")
                compute = functools.partial(rope, like.new_empty(0), *args, **kwargs)
                self._ropes.append((compute, compute()))
            dry_run.admit(self._ropes[-1][1])
            return self._ropes[-1][1]

        def attempt() -> None:
            self._ropes.clear()
            run(lift)

        def run_dry() -> None:
            if call.padded == 1:
                return breaks.run_dry(dry_run, attempt)
            with dry_run:
                return attempt()

        def record() -> Any:
            angles, is_small = (
                (angles for _, angles in self._ropes),
                call.padded * call.kv_shapes[0].batch <= _STEADY_ROWS,
            )
            breaking = breaks.recording() if call.padded == 1 else contextlib.nullcontext()
            with kernels_for(self._device).steady_weights(is_small or call.padded == 1), breaking:
                outputs = run(lambda *args, **kwargs: next(angles))
            if call.padded == 1:  # a replay leaves the next step ready but for its tokens
                for device, table in self._tables.items():
                    table.add_(self._strides[device])
                if call.span:
                    self._mask.copy_(F.pad(self._mask[:, 1:], (0, 1), value=1))
                if "position_ids" in self._inputs:
                    self._inputs["position_ids"].add_(1)
            return outputs

        with serving_handles(decoder_config(model.config)._attn_implementation):
            self._replay, self._outputs = capture.capture(run_dry, record, self._devices, self._memory)
        self.breaks = [kind.__name__ for kind in breaks.kinds]
