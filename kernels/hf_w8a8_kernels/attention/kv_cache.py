"""Where kernels find one layer's KV cache, the write into it, and the read of its codes as floats.

Keys and values are [batch, heads, capacity, size]. An INT8 cache also has float32 `scales` [batch, heads, 2, capacity],
keys' then values', and a float32 `key_affine` [batch, heads, 2, size]: what keys are shifted by, then divided by.
Its capacity is a multiple of 128.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.common import first_row, with_aligned_rows
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import CacheRef, Column, Packing
from hf_w8a8_kernels.quantize.rows import magnitude_bits, rotate_blocks, round_to_codes, scale_of

BUFFER = multiple_of_16(pointer_to(torch.int8))
CACHE_REF_TYPES = {
    "table": "i64",
    **dict.fromkeys(("keys", "values", "scales", "key_affine"), BUFFER),
    "capacity": "i64",
    "slot": "i64",
}


# A kernel reads only constants of Triton's own type.
KEYS, VALUES, SCALES, KEY_AFFINE, CAPACITY, SLOT, MASK_ADDRESS, MASK_STRIDE, LENGTH = (
    tl.constexpr(int(c)) for c in Column
)


class Heads(NamedTuple):
    """What the cache kernels are compiled for."""

    kv_heads: int
    size: int
    dtype: torch.dtype
    int8: bool

    def constants(self, gpu: Gpu) -> dict[str, Any]:
        return {
            "KV_HEADS": self.kv_heads,
            "SIZE": self.size,
            "PADDED": max(triton.next_power_of_2(self.size), 32),
            "ROTATION": math.gcd(self.size, 64) if self.int8 else 0,  # 0 for a float cache
            "OVERLAP": gpu.overlaps_launches,
        }


@triton.jit
def from_table(table: tl.tensor, INDEX: tl.constexpr, passed: tl.tensor) -> tl.tensor:
    return tl.load(table.to(tl.int64).to(tl.pointer_type(tl.int64)) + INDEX, table != 0, passed)


@triton.jit
def buffer_at(table: tl.tensor, INDEX: tl.constexpr, passed: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`passed` is a pointer to bytes, and null where there is a table.

    Triton sees the alignment of a pointer plus a product. A hint on a loaded address may get lost.
    """
    return (passed + (from_table(table, INDEX, 0) >> 4) * 16).to(tl.pointer_type(dtype))


@triton.jit
def locate_head(
    cache_ref: tl.tuple,
    head: tl.tensor,
    dtype: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATION: tl.constexpr,
    VALUE_SIZE: tl.constexpr = 0,
) -> tl.tuple:
    """Keys, values, their scales, `key_affine` and the first free slot. `head` counts through the whole batch.

    A table is filled before its graph starts, so this need not wait for the kernel before.
    """
    STORED: tl.constexpr = tl.int8 if ROTATION else dtype
    table, keys, values, scales, key_affine, capacity, slot = cache_ref
    capacity = from_table(table, CAPACITY, capacity)
    key_scales = buffer_at(table, SCALES, scales, tl.float32) + 2 * head * capacity
    return (
        buffer_at(table, KEYS, keys, STORED) + head * capacity * SIZE,
        buffer_at(table, VALUES, values, STORED) + head * capacity * (VALUE_SIZE if VALUE_SIZE else SIZE),
        key_scales,
        key_scales + capacity,
        buffer_at(table, KEY_AFFINE, key_affine, tl.float32) + 2 * head * SIZE,
        from_table(table, SLOT, slot).to(tl.int32),
    )


@triton.jit
def rotate_channels(rows: tl.tensor, ROTATION: tl.constexpr) -> tl.tensor:
    return tl.reshape(rotate_blocks(tl.reshape(rows, (rows.numel // ROTATION, ROTATION))), rows.shape)


@triton.jit
def store_rows(
    rows: tl.tensor,
    located: tl.tuple,
    tokens: tl.tensor,
    is_token: tl.tensor,
    ARE_KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    ROTATION: tl.constexpr,
) -> None:
    """Writes one head's keys or values, [tokens, padded size] with zeros in the padding."""
    keys, values, key_scales, value_scales, key_affine, slot = located
    channels = tl.arange(0, rows.shape[1])[None, :]
    slots = (slot + tokens).to(tl.int64)
    if ROTATION:
        if ARE_KEYS:
            shifted = rows.to(tl.float32) - tl.load(key_affine + channels, channels < SIZE, 0.0)
            evened = shifted / tl.load(key_affine + SIZE + channels, channels < SIZE, 1.0)
            rows = rotate_channels(evened.to(rows.dtype), ROTATION)
        rows = rows.to(tl.float32)
        scale = scale_of(magnitude_bits(rows, rows.shape[0]))
        tl.store((key_scales if ARE_KEYS else value_scales) + slots, scale, is_token)
        rows = round_to_codes(rows, scale)
    target = (keys if ARE_KEYS else values) + slots[:, None] * SIZE + channels
    tl.store(target, rows, is_token[:, None] & (channels < SIZE))


@triton.jit
def _write_kernel(
    new_keys: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    new_values: tl.tensor,
    value_batch_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    bounds: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    key_affine: tl.tensor,
    capacity: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    head, block = program % KV_HEADS, program // KV_HEADS
    batch, tokens = block // tl.cdiv(T, 16), block % tl.cdiv(T, 16) * 16 + tl.arange(0, 16)
    cache_ref = (table, keys, values, scales, key_affine, capacity, slot)
    located = locate_head(cache_ref, batch * KV_HEADS + head, new_keys.dtype.element_ty, SIZE, ROTATION)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    channels = tl.arange(0, PADDED)[None, :]
    inside, rows = (tokens[:, None] < T) & (channels < SIZE), tokens[:, None]
    if bounds is not None:
        rows += tl.load(bounds + batch + 1) - T
        inside &= rows >= tl.load(bounds + batch)
    new_keys += batch * key_batch_stride + head * key_head_stride
    new_values += batch * value_batch_stride + head * value_head_stride
    key_rows = tl.load(new_keys + rows * key_token_stride + channels, inside, 0.0)
    value_rows = tl.load(new_values + rows * value_token_stride + channels, inside, 0.0)
    store_rows(key_rows, located, tokens, tokens < T, True, SIZE, ROTATION)
    store_rows(value_rows, located, tokens, tokens < T, False, SIZE, ROTATION)


@functools.cache
def write_program(gpu: Gpu, heads: Heads, is_packed: bool = False) -> Program:
    types: dict[str, str | None] = {}
    for name in ("key", "value"):
        types[f"new_{name}s"] = multiple_of_16(pointer_to(heads.dtype))
        types |= {f"{name}_{axis}_stride": multiple_of_16("i64") for axis in ("batch", "head", "token")}
    return Program(
        _write_kernel,
        gpu,
        types | {"bounds": pointer_to(torch.int32) if is_packed else None, "T": "i32"} | CACHE_REF_TYPES,
        heads.constants(gpu),
        warps=4,
    )


def write(
    keys: torch.Tensor, values: torch.Tensor, cache_ref: CacheRef, int8: bool, packing: Packing | None = None
) -> None:
    """Puts float [batch, heads, tokens, size] into the slots from `cache_ref`'s on. `size` is a multiple of 16.

    With a `packing`, their one row holds all sequences, which get zeros on their left up to its width.
    """
    (batch, kv_heads, T, size), bounds = keys.shape, 0
    if packing:
        batch, T, bounds = len(packing.bounds) - 1, packing.width, packing.bounds.data_ptr()
    (keys, of_keys), (values, of_values) = with_aligned_rows(keys), with_aligned_rows(values)  # one row has stride 0
    program = write_program(describe_gpu(keys.get_device()), Heads(kv_heads, size, keys.dtype, int8), bool(packing))
    program.launch(batch * kv_heads * -(-T // 16), *of_keys, *of_values, bounds, T, *cache_ref)


@triton.jit
def _read_kernel(
    float_keys: tl.tensor,
    float_values: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    key_affine: tl.tensor,
    capacity: tl.tensor,
    slot: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ROTATION: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    FLOAT: tl.constexpr = float_keys.dtype.element_ty
    block = first_row(1, OVERLAP)
    head, tokens = block // tl.cdiv(T, 16), block % tl.cdiv(T, 16) * 16 + tl.arange(0, 16)[:, None]
    cache_ref = (table, keys, values, scales, key_affine, capacity, slot)
    key_codes, value_codes, key_scales, value_scales, affine, first = locate_head(
        cache_ref, head, FLOAT, SIZE, ROTATION
    )
    channels, slots = tl.arange(0, PADDED)[None, :], first + tokens
    inside, stored = (tokens < T) & (channels < SIZE), slots * SIZE + channels
    target = (head * T + tokens) * SIZE + channels

    rows = rotate_channels(tl.load(key_codes + stored, inside, 0).to(tl.float16), ROTATION)
    rows *= tl.load(key_scales + slots, tokens < T, 0.0)
    rows *= tl.load(affine + SIZE + channels, channels < SIZE, 0.0) * (64 // ROTATION)
    tl.store(float_keys + target, (rows + tl.load(affine + channels, channels < SIZE, 0.0)).to(FLOAT), inside)
    rows = tl.load(value_codes + stored, inside, 0).to(tl.float32) * tl.load(value_scales + slots, tokens < T, 0.0)
    tl.store(float_values + target, rows.to(FLOAT), inside)


@functools.cache
def read_program(gpu: Gpu, heads: Heads) -> Program:
    floats = multiple_of_16(pointer_to(heads.dtype))
    types: dict[str, str | None] = {"float_keys": floats, "float_values": floats, "T": "i32"}
    return Program(_read_kernel, gpu, types | CACHE_REF_TYPES, heads.constants(gpu), warps=4)


def read(cache_ref: CacheRef, keys: torch.Tensor, values: torch.Tensor) -> None:
    """Fills contiguous floats [batch, heads, tokens, size] from an INT8 cache's slots, from `cache_ref`'s on."""
    batch, kv_heads, T, size = keys.shape
    program = read_program(describe_gpu(keys.get_device()), Heads(kv_heads, size, keys.dtype, True))
    program.launch(batch * kv_heads * -(-T // 16), keys.data_ptr(), values.data_ptr(), T, *cache_ref)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    values = values.to(tl.float32)
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@triton.jit
def _key_affine_kernel(
    last_keys: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    table: tl.tensor,
    key_affine: tl.tensor,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    pair = tl.arange(0, PADDED)
    is_pair = pair < HALF
    key = last_keys + head // KV_HEADS * batch_stride + head % KV_HEADS * head_stride + pair
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    low, high = _finite(tl.load(key, is_pair, 0.0)), _finite(tl.load(key + HALF, is_pair, 0.0))
    sizes = tl.where(is_pair, tl.sqrt_rn(low * low + high * high), float("inf"))
    ranks = tl.sum((sizes[None, :] <= sizes[:, None]).to(tl.int32), 1)
    threshold = 6 * tl.min(tl.where(ranks > HALF // 2, sizes, float("inf")))
    divisor = tl.where(sizes > threshold, tl.minimum(tl.sqrt_rn(tl.div_rn(sizes, threshold)), 4.0), 1.0)
    key_affine = buffer_at(table, KEY_AFFINE, key_affine, tl.float32) + head * 4 * HALF + pair
    tl.store(key_affine, low, is_pair)
    tl.store(key_affine + HALF, high, is_pair)
    tl.store(key_affine + 2 * HALF, divisor, is_pair)
    tl.store(key_affine + 3 * HALF, divisor, is_pair)


@functools.cache
def key_affine_program(gpu: Gpu, kv_heads: int, size: int, dtype: torch.dtype) -> Program:
    types: dict[str, str | None] = {"last_keys": pointer_to(dtype), "batch_stride": "i64", "head_stride": "i64"}
    constants = {"KV_HEADS": kv_heads, "HALF": size // 2, "PADDED": triton.next_power_of_2(size // 2)}
    types |= {"table": "i64", "key_affine": BUFFER}
    return Program(
        _key_affine_kernel, gpu, types, constants | {"OVERLAP": gpu.overlaps_launches}, warps=4 if size <= 256 else 16
    )


def write_key_affine(keys: torch.Tensor, cache_ref: CacheRef) -> None:
    """For sequences that begin with these keys: the last one, and divisors for its outlying pairs."""
    keys = keys if keys.stride(-1) == 1 else keys.contiguous()
    (batch, kv_heads, T, size), strides = keys.shape, keys.stride()
    last = keys.data_ptr() + (T - 1) * strides[2] * keys.element_size()
    program = key_affine_program(describe_gpu(keys.get_device()), kv_heads, size, keys.dtype)
    program.launch(batch * kv_heads, last, *strides[:2], cache_ref.table, cache_ref.key_affine)
