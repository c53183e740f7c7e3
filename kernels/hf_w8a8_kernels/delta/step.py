"""One token of the delta rule. A block has some columns of one head's memory, and loads them ahead of its inputs."""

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
    locate_states,
)
from hf_w8a8_kernels.launch.program import Gpu, Program


@triton.jit
def _window(
    conv: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    at: tl.tensor,
    size: tl.tensor,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
) -> tl.tuple:
    """For the channels from the `first` on: their inputs so far, moved up by one, and their taps."""
    channels, tap = tl.arange(0, PADDED)[:, None], tl.arange(0, PADDED_TAPS)[None, :]
    offsets, inside = (first + channels) * TAPS + tap, (channels < size) & (tap < TAPS)
    earlier = tl.load(conv + at + offsets + 1, inside & (tap < TAPS - 1) & exists(conv), 0.0)
    return earlier, tl.load(taps + offsets, inside, 0.0), at + offsets, inside


@triton.jit
def _convolved(x: tl.tensor, window: tl.tuple, new_conv: tl.tensor, size: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    earlier, taps, offsets, inside = window
    channels, tap = tl.arange(0, earlier.shape[0])[:, None], tl.arange(0, earlier.shape[1])[None, :]
    inputs = tl.where(tap == TAPS - 1, tl.load(x + channels, channels < size, 0.0), earlier)
    tl.store(new_conv + offsets, inputs, inside & exists(new_conv))  # blocks that share a key write the same
    return activated(tl.sum(inputs.to(tl.float32) * taps.to(tl.float32), 1), earlier.dtype)


@triton.jit
def _delta_step_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    taps: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    out: tl.tensor,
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
    SCANNED: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    KEYS_ROW: tl.constexpr,
    RATES_ROW: tl.constexpr,
    DECAYS_ROW: tl.constexpr,
    KEYS_GROUP: tl.constexpr,
    VALUES_GROUP: tl.constexpr,
    RATES_GROUP: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = keys.dtype.element_ty
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    PARTS: tl.constexpr = PADDED_VALUE // SCANNED
    block, first = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS * SCANNED
    batch, head = block // HEADS, block % HEADS
    group, member = head // SHARING, head % SHARING
    wait_for_weights(OVERLAP, early)  # only an earlier pass writes the states that this one reads
    old_conv, memory, new_conv, new_memory = locate_states((table, conv, recurrent, new_recurrent, null), DTYPE)
    rows, columns = tl.arange(0, PADDED_KEY)[:, None], first + tl.arange(0, SCANNED)[None, :]
    cells, inside = block * KEY * VALUE + (rows * VALUE + columns), (rows < KEY) & (columns < VALUE)
    state = tl.load(memory + cells, inside & exists(memory), 0.0)
    at = batch * (2 * KEY_HEADS * KEY + HEADS * VALUE) * TAPS
    of_query = _window(old_conv, taps, group * KEY, at, KEY, PADDED_KEY, TAPS, PADDED_TAPS)
    of_key = _window(old_conv, taps, (KEY_HEADS + group) * KEY, at, KEY, PADDED_KEY, TAPS, PADDED_TAPS)
    channel, left = 2 * KEY_HEADS * KEY + head * VALUE + first, VALUE - first
    of_value = _window(old_conv, taps, channel, at, left, SCANNED, TAPS, PADDED_TAPS)
    of_decay = tl.load(log_decay + head), tl.load(decay_bias + head)
    first_row(1, OVERLAP)

    of_head = group * VALUES_GROUP + member * VALUE + first
    rate = tl.sigmoid(tl.load(rates + batch * RATES_ROW + group * RATES_GROUP + member).to(tl.float32))
    decay = tl.load(decays + batch * DECAYS_ROW + group * RATES_GROUP + member)
    query = _convolved(queries + batch * KEYS_ROW + group * KEYS_GROUP, of_query, new_conv, KEY, TAPS)
    key = _convolved(keys + batch * KEYS_ROW + group * KEYS_GROUP, of_key, new_conv, KEY, TAPS)
    value = _convolved(values + batch * KEYS_ROW + of_head, of_value, new_conv, left, TAPS)
    query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)

    state *= tl.exp(decay_exponent(decay, of_decay[0], of_decay[1]))
    change = (value - tl.sum(state * key[:, None], 0)) * rate
    state += key[:, None] * change[None, :]
    tl.store(new_memory + cells, state, inside)
    tl.store(out + block * VALUE + columns, tl.sum(state * query[:, None], 0)[None, :], columns < VALUE)


@functools.cache
def step_program(gpu: Gpu, shape: Shape) -> Program:
    types = shape.types("queries", "keys", "values", "rates", "decays", "taps", "log_decay", "decay_bias", "out")
    types |= {"early": "i32"} | STATE_TYPES
    return Program(_delta_step_kernel, gpu, types, shape.constants(_delta_step_kernel, gpu), warps=4)
