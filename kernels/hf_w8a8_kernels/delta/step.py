"""One token of the delta rule in one launch. A block has one value head, and loads its memory ahead of its inputs."""

import functools

import triton
import triton.language as tl

from hf_w8a8_kernels.common import first_row, wait_for_weights
from hf_w8a8_kernels.delta.common import (
    STATE_TYPES,
    Shape,
    activated,
    decay_exponent,
    exists,
    gated_norm,
    locate_states,
)
from hf_w8a8_kernels.launch.program import Gpu, Program
from hf_w8a8_kernels.operands import DeltaInputs


@triton.jit
def _window(
    conv: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
) -> tl.tuple:
    """For the channels from the `first` on: their inputs so far, moved up by one, and their taps."""
    channels, tap = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED_TAPS)[None, :]
    offsets, inside = (first + channels) * TAPS + tap, (channels < SIZE) & (tap < TAPS)
    earlier = tl.load(conv + at + offsets + 1, inside & (tap < TAPS - 1) & exists(conv), 0.0)
    return earlier, tl.load(taps + offsets, inside, 0.0), at + offsets, inside


@triton.jit
def _convolved(
    x: tl.tensor, window: tl.tuple, new_conv: tl.tensor, SIZE: tl.constexpr, TAPS: tl.constexpr
) -> tl.tensor:
    earlier, taps, offsets, inside = window
    channels, tap = tl.arange(0, earlier.shape[0])[:, None], tl.arange(0, earlier.shape[1])[None, :]
    inputs = tl.where(tap == TAPS - 1, tl.load(x + channels, channels < SIZE, 0.0), earlier)
    tl.store(new_conv + offsets, inputs, inside & exists(new_conv))  # heads that share a key write the same
    return activated(tl.sum(inputs.to(tl.float32) * taps.to(tl.float32), 1), earlier.dtype)


@triton.jit
def _delta_step_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    taps: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    early: tl.tensor,
    table: tl.tensor,
    conv: tl.tensor,
    recurrent: tl.tensor,
    new_recurrent: tl.tensor,
    null: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    KEYS_ROW: tl.constexpr,
    GATES_ROW: tl.constexpr,
    RATES_ROW: tl.constexpr,
    DECAYS_ROW: tl.constexpr,
    KEYS_GROUP: tl.constexpr,
    VALUES_GROUP: tl.constexpr,
    RATES_GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = keys.dtype.element_ty
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    block = tl.program_id(0).to(tl.int64)
    batch, head = block // HEADS, block % HEADS
    group, member = head // SHARING, head % SHARING
    wait_for_weights(OVERLAP, early)  # only an earlier pass writes the states that this one reads
    old_conv, memory, new_conv, new_memory = locate_states((table, conv, recurrent, new_recurrent, null), DTYPE)
    rows, columns = tl.arange(0, PADDED_KEY)[:, None], tl.arange(0, PADDED_VALUE)[None, :]
    cells, inside = (block * KEY + rows) * VALUE + columns, (rows < KEY) & (columns < VALUE)
    state = tl.load(memory + cells, inside & exists(memory), 0.0)
    at = batch * (2 * KEY_HEADS * KEY + HEADS * VALUE) * TAPS
    of_query = _window(old_conv, taps, group * KEY, at, KEY, PADDED_KEY, TAPS, PADDED_TAPS)
    of_key = _window(old_conv, taps, (KEY_HEADS + group) * KEY, at, KEY, PADDED_KEY, TAPS, PADDED_TAPS)
    of_value = _window(old_conv, taps, 2 * KEY_HEADS * KEY + head * VALUE, at, VALUE, PADDED_VALUE, TAPS, PADDED_TAPS)
    of_decay = tl.load(log_decay + head), tl.load(decay_bias + head)
    gains = tl.load(weight + columns, columns < VALUE, 0.0)
    first_row(1, OVERLAP)

    of_head = group * VALUES_GROUP + member * VALUE
    gate = tl.load(gates + batch * GATES_ROW + of_head + columns, columns < VALUE, 0.0)
    rate = tl.sigmoid(tl.load(rates + batch * RATES_ROW + group * RATES_GROUP + member).to(tl.float32))
    decay = tl.load(decays + batch * DECAYS_ROW + group * RATES_GROUP + member)
    query = _convolved(queries + batch * KEYS_ROW + group * KEYS_GROUP, of_query, new_conv, KEY, TAPS)
    key = _convolved(keys + batch * KEYS_ROW + group * KEYS_GROUP, of_key, new_conv, KEY, TAPS)
    value = _convolved(values + batch * KEYS_ROW + of_head, of_value, new_conv, VALUE, TAPS)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    state *= tl.exp(decay_exponent(decay, of_decay[0], of_decay[1]))
    change = (value - tl.sum(state * key[:, None], 0)) * rate
    state += key[:, None] * change[None, :]
    tl.store(new_memory + cells, state, inside)
    read = tl.sum(state * query[:, None], 0).to(DTYPE).to(tl.float32)[None, :]
    tl.store(out + block * VALUE + columns, gated_norm(read, gate, gains, eps, VALUE), columns < VALUE)


@functools.cache
def step_program(gpu: Gpu, shape: Shape) -> Program:
    types = shape.types(*DeltaInputs._fields, "taps", "log_decay", "decay_bias", "weight", "out")
    types |= {"eps": "fp32", "early": "i32"} | STATE_TYPES
    return Program(_delta_step_kernel, gpu, types, shape.constants(_delta_step_kernel, gpu), warps=8)
