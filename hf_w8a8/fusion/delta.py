"""The gated delta rule as a branch of a fused layer."""

from typing import Any, NamedTuple, cast

import torch

from hf_w8a8.fallback import Uncapturable, Unfusable
from hf_w8a8.fusion.arguments import MASK, OddCall
from hf_w8a8.fusion.description import Delta
from hf_w8a8.fusion.parts import MISFIT, Parts, eps_of, linear_in
from hf_w8a8.fusion.projection import Projection, Rows
from hf_w8a8.kv_cache.state import TableState, form_of, plain_state_layer
from hf_w8a8.layers.partial_lora import ImageTokens
from hf_w8a8.ops.blocks import dense
from hf_w8a8.ops.delta import convolved_inputs
from hf_w8a8.ops.protocols import Kernels
from hf_w8a8_kernels.operands import DeltaInputs, DeltaRule, Norm, States

MAX_HEAD = 128
_OF_PACKING = ("cu_seq_lens_q", "cu_seqlens", "seq_idx")


class Recurrence(NamedTuple):
    """What a call adds. In a graph, the `stand_in` has all of it."""

    states: States
    cache: Any = None
    stand_in: TableState | None = None


class FusedDelta(NamedTuple):
    first: Projection
    last: Projection
    rule: DeltaRule
    kernels: Kernels | None
    key_heads: int
    key_size: int
    layer_index: int

    def for_call(self, x: torch.Tensor, arguments: dict[str, Any], cache: Any, last_only: bool) -> Recurrence:
        if any(arguments.get(name) is not None for name in _OF_PACKING):
            raise OddCall("its sequences are packed")
        if (mask := arguments.get(MASK)) is not None:
            if (mask.shape, mask.device) != (x.shape[:2], x.device) or x.shape[1] == 1:
                raise OddCall
            mask = dense(mask.bool())
        if cache is None:
            return Recurrence(States(mask=mask))
        if isinstance(layer := plain_state_layer(cache, self.layer_index), TableState):
            if mask is not None or not self.kernels:
                raise Uncapturable("its delta rule takes a mask of its own")
            return Recurrence(States(), stand_in=layer)
        if layer is None:
            raise Unfusable("its cache records the past, or is of another kind")
        if not layer.has_previous_state[0]:
            return Recurrence(States(mask=mask), cache)
        held = layer.conv_states[0], layer.recurrent_states[0]
        if list(map(form_of, held)) != self._forms_for(x):
            raise Unfusable("its cache holds states of another form")
        return Recurrence(States(*map(dense, held), mask), cache)  # type: ignore[call-arg]

    def start(self, rows: Rows, images: ImageTokens | None) -> DeltaInputs:
        outputs, heads, size = self.first.multiply_apart(rows), self.key_heads, self.key_size
        if len(outputs) == 4:
            parts = [*outputs[0].split([heads * size] * 2 + [self.last.inputs], -1), *outputs[1:]]
            return DeltaInputs(*(each.unflatten(-1, (heads, -1)) for each in parts))
        wide, narrow = (each.unflatten(-1, (heads, -1)) for each in outputs)
        return DeltaInputs(*wide.split([size] * 2 + [self.last.inputs // heads] * 2, -1), *narrow.chunk(2, -1))

    def middle(self, inputs: DeltaInputs, given: Recurrence) -> Rows:
        states, cache, stand_in = given
        if stand_in is not None:
            table = stand_in.claim(self._forms_for(inputs.keys), inputs.keys.shape[1])
            return self.last.quantize(cast(Kernels, self.kernels).delta_rule(inputs, self.rule, states, table)[0])
        out, memory = self.first.ops.delta_rule(inputs, self.rule, states)
        if cache is not None:
            taps = self.rule.taps.shape[-1]
            cache.update_conv_state(convolved_inputs(inputs, states.mask), self.layer_index, conv_kernel_size=taps)
            cache.update_recurrent_state(memory, self.layer_index)
        return self.last.quantize(out)

    def _forms_for(self, x: torch.Tensor) -> list[tuple[Any, ...]]:
        (channels, _, taps), heads = self.rule.taps.shape, len(self.rule.log_decay)
        memory = len(x), heads, self.key_size, self.last.inputs // heads
        return [((len(x), channels, taps), x.dtype, x.device), (memory, torch.float32, x.device)]


def bind_delta(parts: Parts, delta: Delta) -> FusedDelta:
    path, module = delta.called.module, parts.child(delta.called.module)
    first, last = parts.projection(*delta.inputs), parts.projection(delta.out)
    key_heads, key_size, heads, taps = (
        module.num_k_heads,
        module.head_k_dim,
        len(module.A_log),
        module.conv1d.weight.shape[-1],
    )
    channels, size = 2 * key_heads * key_size + last.inputs, last.inputs // heads
    widths = [channels, last.inputs, heads, heads], [channels + last.inputs, 2 * heads]
    if first.widths not in widths or heads % key_heads or size * heads != last.inputs:
        raise Unfusable(MISFIT)
    if max(key_size, size) > MAX_HEAD:
        raise Unfusable(f"the heads of {path} are wider than {MAX_HEAD}")
    # A masked token's projections must be zero.
    if any(linear_in(parts.child(each)).bias is not None for each in delta.inputs) or module.conv1d.bias is not None:
        raise Unfusable(f"{path} has a bias")
    norm = Norm("rms", parts.tensor(f"{path}.norm.weight", (size,)), None, eps_of(module.norm, f"{path}.norm"))
    vectors = (parts.tensor(f"{path}.{name}", (heads,)) for name in ("A_log", "dt_bias"))
    rule = DeltaRule(
        parts.tensor(f"{path}.conv1d.weight", (channels, 1, taps), parts.dtype, True),
        next(vectors),
        next(vectors),
        norm,
    )
    return FusedDelta(first, last, rule, parts.backend.kernels, key_heads, key_size, module.layer_idx)
