"""The delta rule for a prompt, in chunks of tokens: the convolution, each chunk's own terms, a scan and the norm.

Within a chunk, what a token writes into the memory depends on the writes before it: a triangular system. It is solved
for all chunks at once, which leaves the scan four products for each (Yang et al., "Gated Delta Networks").
"""

import functools

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.attention.kv_cache import CAPACITY, MASK_ADDRESS, MASK_STRIDE, from_table
from hf_w8a8_kernels.common import first_row, float_product
from hf_w8a8_kernels.delta.common import (
    STATE_TYPES,
    Shape,
    activated,
    decay_exponent,
    exists,
    locate_states,
)
from hf_w8a8_kernels.launch.program import Gpu, Program, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import choose_delta_chunk

TOKENS = 32  # in a block of the convolution or the norm
_MASK_TYPES = {"T": "i32", "mask": "i64", "mask_stride": "i64", "table": "i64"}


@triton.jit
def _is_unmasked(mask_ref: tl.tuple, batch: tl.tensor, tokens: tl.tensor, T: tl.tensor) -> tl.tensor:
    table, mask, stride = mask_ref
    address = from_table(table, MASK_ADDRESS, mask)
    row = address.to(tl.pointer_type(tl.uint8)) + batch * from_table(table, MASK_STRIDE, stride)
    inside = (tokens >= 0) & (tokens < T)
    if address != 0:
        inside &= tl.load(row + tokens, inside, 0) != 0
    return inside


@triton.jit
def _convolve(
    x: tl.tensor,
    out: tl.tensor,
    taps: tl.tensor,
    states: tl.tuple,
    place: tl.tuple,
    ROW: tl.constexpr,
    CHANNELS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    TAPS: tl.constexpr,
    TOKENS: tl.constexpr,
    TO_UNIT: tl.constexpr,
) -> None:
    """One head, which begins at the `channel`, for the tokens from the `first` on."""
    batch, channel, first, T, count, mask_ref = place
    conv, new_conv = states
    tokens, channels = first + tl.arange(0, TOKENS)[:, None], tl.arange(0, PADDED)[None, :]
    x += batch * T * ROW + channels
    held = (batch * CHANNELS + channel + channels) * TAPS
    total = tl.zeros((TOKENS, PADDED), tl.float32)
    for tap in tl.static_range(TAPS):
        earlier = tokens - (TAPS - 1 - tap)
        inputs = tl.load(
            x + earlier.to(tl.int64) * ROW, _is_unmasked(mask_ref, batch, earlier, T) & (channels < SIZE), 0.0
        )
        total += inputs.to(tl.float32) * tl.load(taps + (channel + channels) * TAPS + tap, channels < SIZE, 0.0).to(
            tl.float32
        )
    if first == 0:
        for back in tl.static_range(1, TAPS):
            before = tl.load(conv + held + (TAPS - back), exists(conv) & (channels < SIZE), 0.0).to(tl.float32)
            for token in tl.static_range(TAPS - back):
                gain = tl.load(taps + (channel + channels) * TAPS + (TAPS - 1 - back - token), channels < SIZE, 0.0)
                total += tl.where(tokens == token, before * gain.to(tl.float32), 0.0)
        for tap in tl.static_range(TAPS):
            last = count - TAPS + tap
            keeps = exists(new_conv) & (channels < SIZE)
            recent = tl.load(x + last.to(tl.int64) * ROW, keeps & _is_unmasked(mask_ref, batch, last, T), 0.0)
            older = tl.load(conv + held + (TAPS + last), keeps & exists(conv) & (last < 0), 0.0)
            tl.store(new_conv + held + tap, tl.where(last < 0, older, recent), keeps)
    total = activated(total, x.dtype.element_ty)
    if TO_UNIT:
        total *= tl.rsqrt(tl.sum(total * total, 1) + 1e-6)[:, None]
    tl.store(out + (batch * T + tokens) * CHANNELS + channel + channels, total, (tokens < T) & (channels < SIZE))


@triton.jit
def _delta_conv_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    taps: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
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
    KEYS_ROW: tl.constexpr,
    KEYS_GROUP: tl.constexpr,
    VALUES_GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`out` is [batch, tokens, channels]: all queries and all keys, of unit length, and all values."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    block = first_row(1, OVERLAP)
    head, block = (block % (2 * KEY_HEADS + HEADS)).to(tl.int32), block // (2 * KEY_HEADS + HEADS)
    batch, first = block // tl.cdiv(T, TOKENS), (block % tl.cdiv(T, TOKENS)).to(tl.int32) * TOKENS
    located = locate_states((table, conv, recurrent, new_recurrent, null), keys.dtype.element_ty)
    count, mask_ref, states = (
        from_table(table, CAPACITY, T).to(tl.int32),
        (table, mask, mask_stride),
        (located[0], located[2]),
    )
    if head < 2 * KEY_HEADS:
        x = (queries if head < KEY_HEADS else keys) + head % KEY_HEADS * KEYS_GROUP
        _convolve(
            x,
            out,
            taps,
            states,
            (batch, head * KEY, first, T, count, mask_ref),
            KEYS_ROW,
            CHANNELS,
            KEY,
            PADDED_KEY,
            TAPS,
            TOKENS,
            True,
        )
    else:
        head -= 2 * KEY_HEADS
        x = values + head // SHARING * VALUES_GROUP + head % SHARING * VALUE
        _convolve(
            x,
            out,
            taps,
            states,
            (batch, 2 * KEY_HEADS * KEY + head * VALUE, first, T, count, mask_ref),
            KEYS_ROW,
            CHANNELS,
            VALUE,
            PADDED_VALUE,
            TAPS,
            TOKENS,
            False,
        )


@triton.jit
def _inverse(below: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """Of the identity plus a strictly lower triangle. Each round joins the inverses of two blocks on the diagonal."""
    index = tl.arange(0, below.shape[0])
    apart = index[:, None] ^ index[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    for level in tl.static_range(1, 6):
        if 2**level < below.shape[0]:
            between = tl.where(apart >> level == 1, below, 0.0)
            inverse -= tl.dot(tl.dot(inverse, between, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _delta_terms_kernel(
    convolved: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    log_decay: tl.tensor,
    decay_bias: tl.tensor,
    terms: tl.tensor,
    exponents: tl.tensor,
    T: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    table: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    RATES_ROW: tl.constexpr,
    DECAYS_ROW: tl.constexpr,
    RATES_GROUP: tl.constexpr,
    CHUNK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A token's `terms` are w and u, with which it writes u - w @ memory, and how much of each write it reads.

    Its exponent is the logarithm of the decay since the chunk began.
    """
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    block, chunks, index = first_row(1, OVERLAP), tl.cdiv(T, CHUNK), tl.arange(0, CHUNK)
    head, chunk, batch = block % HEADS, block // HEADS % chunks, block // HEADS // chunks
    tokens = chunk * CHUNK + index
    rows, is_real = batch * T + tokens, tokens < from_table(table, CAPACITY, T)
    is_unmasked, of_head = (
        _is_unmasked((table, mask, mask_stride), batch, tokens, T),
        head // SHARING * RATES_GROUP + head % SHARING,
    )
    rate = tl.where(
        is_real, tl.sigmoid(tl.load(rates + rows * RATES_ROW + of_head, is_unmasked, 0.0).to(tl.float32)), 0.0
    )
    decay = tl.load(decays + rows * DECAYS_ROW + of_head, is_unmasked, 0.0)
    exponent = tl.cumsum(
        tl.where(is_real, decay_exponent(decay, tl.load(log_decay + head), tl.load(decay_bias + head)), 0.0), 0
    )
    places = (batch * HEADS + head) * chunks * CHUNK + tokens
    tl.store(exponents + places, exponent)

    source, inside = convolved + rows[:, None] * CHANNELS, tokens[:, None] < T
    of_key, of_value = tl.arange(0, PADDED_KEY)[None, :], tl.arange(0, PADDED_VALUE)[None, :]
    query = tl.load(source + head // SHARING * KEY + of_key, inside & (of_key < KEY), 0.0)
    key = tl.load(source + (KEY_HEADS + head // SHARING) * KEY + of_key, inside & (of_key < KEY), 0.0)
    kept = tl.exp(tl.where(index[:, None] >= index[None, :], exponent[:, None] - exponent[None, :], float("-inf")))
    terms += places[:, None] * (PADDED_KEY + PADDED_VALUE + CHUNK)
    tl.store(terms + PADDED_KEY + PADDED_VALUE + index[None, :], float_product(query, tl.trans(key), None) * kept)
    overlaps = float_product(key, tl.trans(key), None) * kept * rate[:, None]
    below = tl.where(index[:, None] > index[None, :], overlaps, 0.0)
    solved = _inverse(below, "tf32x3" if DTYPE == tl.float32 else "tf32") * rate[None, :]
    tl.store(terms + of_key, float_product((solved * tl.exp(exponent)[None, :]).to(DTYPE), key, None))
    value = tl.load(source + 2 * KEY_HEADS * KEY + head * VALUE + of_value, inside & (of_value < VALUE), 0.0)
    tl.store(terms + PADDED_KEY + of_value, float_product(solved.to(DTYPE), value, None))


@triton.jit
def _delta_scan_kernel(
    convolved: tl.tensor,
    terms: tl.tensor,
    exponents: tl.tensor,
    out: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    conv: tl.tensor,
    recurrent: tl.tensor,
    new_recurrent: tl.tensor,
    null: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    CHUNK: tl.constexpr,
    SCANNED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = convolved.dtype.element_ty
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY + HEADS * VALUE
    PARTS: tl.constexpr = PADDED_VALUE // SCANNED
    TERMS: tl.constexpr = PADDED_KEY + PADDED_VALUE + CHUNK
    block, chunks, index = first_row(1, OVERLAP), tl.cdiv(T, CHUNK), tl.arange(0, CHUNK)
    columns, block = (block % PARTS).to(tl.int32) * SCANNED + tl.arange(0, SCANNED)[None, :], block // PARTS
    batch, head, of_key = block // HEADS, block % HEADS, tl.arange(0, PADDED_KEY)
    located = locate_states((table, conv, recurrent, new_recurrent, null), DTYPE)
    cells, is_cell = (block * KEY + of_key[:, None]) * VALUE + columns, (of_key[:, None] < KEY) & (columns < VALUE)
    state = tl.load(located[1] + cells, is_cell & exists(located[1]), 0.0)
    convolved += batch * T * CHANNELS + head // (HEADS // KEY_HEADS) * KEY + of_key[None, :]
    terms += block * chunks * CHUNK * TERMS
    exponents += block * chunks * CHUNK
    for start in range(0, T, CHUNK):
        tokens = (start + index).to(tl.int64)[:, None]
        inside, own = (tokens < T) & (of_key[None, :] < KEY), terms + tokens * TERMS
        exponent, last = tl.load(exponents + start + index), tl.load(exponents + start + (CHUNK - 1))
        memory = state.to(DTYPE)
        writes = tl.load(own + PADDED_KEY + columns).to(tl.float32) - float_product(
            tl.load(own + of_key[None, :]), memory, None
        )
        key = tl.load(convolved + tokens * CHANNELS + KEY_HEADS * KEY, inside, 0.0)
        state = float_product(
            tl.trans(key), (writes * tl.exp(last - exponent)[:, None]).to(DTYPE), state * tl.exp(last)
        )
        read = (
            float_product(tl.load(convolved + tokens * CHANNELS, inside, 0.0), memory, None) * tl.exp(exponent)[:, None]
        )
        read = float_product(tl.load(own + PADDED_KEY + PADDED_VALUE + index[None, :]), writes.to(DTYPE), read)
        tl.store(
            out + ((batch * T + tokens) * HEADS + head) * VALUE + columns,
            read * KEY**-0.5,
            (tokens < T) & (columns < VALUE),
        )
    tl.store(located[3] + cells, state, is_cell)


@triton.jit
def _delta_norm_kernel(
    out: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    T: tl.tensor,
    mask: tl.tensor,
    mask_stride: tl.tensor,
    table: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    VALUE: tl.constexpr,
    PADDED_VALUE: tl.constexpr,
    GATES_ROW: tl.constexpr,
    VALUES_GROUP: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    SHARING: tl.constexpr = HEADS // KEY_HEADS
    block, columns = first_row(1, OVERLAP), tl.arange(0, PADDED_VALUE)[None, :]
    head, batch = block % HEADS, block // HEADS // tl.cdiv(T, TOKENS)
    tokens = block // HEADS % tl.cdiv(T, TOKENS) * TOKENS + tl.arange(0, TOKENS)[:, None]
    rows, inside = batch * T + tokens, (tokens < T) & (columns < VALUE)
    gates += rows * GATES_ROW + head // SHARING * VALUES_GROUP + head % SHARING * VALUE + columns
    gate = tl.load(gates, inside & _is_unmasked((table, mask, mask_stride), batch, tokens, T), 0.0)
    out += (rows * HEADS + head) * VALUE + columns
    gains = tl.load(weight + columns, columns < VALUE, 0.0)
    x, gate = tl.load(out, inside, 0.0).to(tl.float32), gate.to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / VALUE + eps)[:, None] * gains.to(tl.float32)
    tl.store(out, x * gate * tl.sigmoid(gate), inside)


@functools.cache
def norm_program(gpu: Gpu, shape: Shape, tokens: int) -> Program:
    types = shape.types("out", "gates", "weight") | {"eps": "fp32"} | _MASK_TYPES
    constants = shape.constants(_delta_norm_kernel, gpu, TOKENS=tokens)
    return Program(_delta_norm_kernel, gpu, types, constants, 4 if tokens > 1 else 1, 1)


@functools.cache
def chunk_programs(gpu: Gpu, shape: Shape) -> tuple[Program, Program, Program, Program]:
    """In their order."""
    chunk = choose_delta_chunk(gpu, shape.dtype.itemsize, min(shape.key_size, shape.value_size))
    sizes = {"CHUNK": chunk, "TOKENS": TOKENS}
    exponents, masked = {"exponents": multiple_of_16(pointer_to(torch.float32))}, _MASK_TYPES

    def program(kernel: triton.JITFunction, types: dict[str, str | None], stages: int = 1) -> Program:
        return Program(kernel, gpu, types, shape.constants(kernel, gpu, **sizes), 4, stages)

    return (
        program(_delta_conv_kernel, shape.types("queries", "keys", "values", "taps", "out") | masked | STATE_TYPES),
        program(
            _delta_terms_kernel,
            shape.types("convolved", "rates", "decays", "log_decay", "decay_bias", "terms") | exponents | masked,
        ),
        program(
            _delta_scan_kernel,
            shape.types("convolved", "terms") | exponents | shape.types("out") | {"T": "i32"} | STATE_TYPES,
            3 if gpu.capability == 90 else 2,
        ),
        norm_program(gpu, shape, TOKENS),
    )
