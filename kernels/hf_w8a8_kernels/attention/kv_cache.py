"""Where kernels find one layer's KV cache, and the write into it.

Keys and values are [batch, heads, capacity, size]. An INT8 cache also has float32 `scales` [batch, heads, 2, capacity],
keys' then values', and a float32 `center` [batch, heads, 2, size]: what keys are shifted by, then divided by.
Its capacity is a multiple of 128.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.quantize.rows import magnitude_bits, rotate_blocks, round_to_codes, scale_of

# If `table` is not 0, the others are. It is then the address of their 64-bit values, in this order, and the kernel
# reads them there as it runs. That lets one CUDA graph serve any cache.
BUFFER = multiple_of_16(pointer_to(torch.int8))
PLACE_TYPES = {
    "table": "i64",
    **dict.fromkeys(("keys", "values", "scales", "center"), BUFFER),
    "capacity": "i64",
    "slot": "i64",
}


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
    place: tl.tuple, head: tl.tensor, dtype: tl.constexpr, SIZE: tl.constexpr, ROTATION: tl.constexpr
) -> tl.tuple:
    """Keys, values, their scales, the center and the first free slot. `head` counts through the whole batch.

    A table is filled before its graph starts, so this need not wait for the kernel before.
    """
    STORED: tl.constexpr = tl.int8 if ROTATION else dtype
    table = place[0]
    capacity = from_table(table, 4, place[5])
    key_scales = buffer_at(table, 2, place[3], tl.float32) + 2 * head * capacity
    return (
        buffer_at(table, 0, place[1], STORED) + head * capacity * SIZE,
        buffer_at(table, 1, place[2], STORED) + head * capacity * SIZE,
        key_scales,
        key_scales + capacity,
        buffer_at(table, 3, place[4], tl.float32) + 2 * head * SIZE,
        from_table(table, 5, place[6]).to(tl.int32),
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
    channels = tl.arange(0, rows.shape[1])[None, :]
    slots = (located[5] + tokens).to(tl.int64)
    if ROTATION:
        if ARE_KEYS:
            shifted = rows.to(tl.float32) - tl.load(located[4] + channels, channels < SIZE, 0.0)
            evened = shifted / tl.load(located[4] + SIZE + channels, channels < SIZE, 1.0)
            rows = rotate_channels(evened.to(rows.dtype), ROTATION)
        rows = rows.to(tl.float32)
        scale = scale_of(magnitude_bits(rows, rows.shape[0]))
        tl.store(located[2 if ARE_KEYS else 3] + slots, scale, is_token)
        rows = round_to_codes(rows, scale)
    target = located[0 if ARE_KEYS else 1] + slots[:, None] * SIZE + channels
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
    T: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    center: tl.tensor,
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
    place = (table, keys, values, scales, center, capacity, slot)
    located = locate_head(place, batch * KV_HEADS + head, new_keys.dtype.element_ty, SIZE, ROTATION)
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()

    channels = tl.arange(0, PADDED)[None, :]
    inside = (tokens[:, None] < T) & (channels < SIZE)
    new_keys += batch * key_batch_stride + head * key_head_stride
    new_values += batch * value_batch_stride + head * value_head_stride
    key_rows = tl.load(new_keys + tokens[:, None] * key_token_stride + channels, inside, 0.0)
    value_rows = tl.load(new_values + tokens[:, None] * value_token_stride + channels, inside, 0.0)
    store_rows(key_rows, located, tokens, tokens < T, True, SIZE, ROTATION)
    store_rows(value_rows, located, tokens, tokens < T, False, SIZE, ROTATION)


@functools.cache
def write_program(gpu: Gpu, heads: Heads) -> Program:
    types: dict[str, str | None] = {}
    for name in ("key", "value"):
        types[f"new_{name}s"] = multiple_of_16(pointer_to(heads.dtype))
        types |= {f"{name}_{axis}_stride": multiple_of_16("i64") for axis in ("batch", "head", "token")}
    return Program(_write_kernel, gpu, types | {"T": "i32"} | PLACE_TYPES, heads.constants(gpu), warps=4)


def write(keys: torch.Tensor, values: torch.Tensor, place: tuple[int, ...], int8: bool) -> None:
    """Puts float [batch, heads, tokens, size] into the slots from `place`'s on. `size` is a multiple of 16."""
    batch, kv_heads, T, size = keys.shape
    (keys, of_keys), (values, of_values) = with_aligned_rows(keys), with_aligned_rows(values)
    program = write_program(describe_gpu(keys.get_device()), Heads(kv_heads, size, keys.dtype, int8))
    program.launch(batch * kv_heads * -(-T // 16), *of_keys, *of_values, T, *place)


@triton.jit
def _finite(values: tl.tensor) -> tl.tensor:
    values = values.to(tl.float32)
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@triton.jit
def _center_kernel(
    last_keys: tl.tensor,
    batch_stride: tl.tensor,
    head_stride: tl.tensor,
    center: tl.tensor,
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
    center += head * 4 * HALF + pair
    tl.store(center, low, is_pair)
    tl.store(center + HALF, high, is_pair)
    tl.store(center + 2 * HALF, divisor, is_pair)
    tl.store(center + 3 * HALF, divisor, is_pair)


@functools.cache
def center_program(gpu: Gpu, kv_heads: int, size: int, dtype: torch.dtype) -> Program:
    types: dict[str, str | None] = {"last_keys": pointer_to(dtype), "batch_stride": "i64", "head_stride": "i64"}
    constants = {"KV_HEADS": kv_heads, "HALF": size // 2, "PADDED": triton.next_power_of_2(size // 2)}
    types["center"], constants["OVERLAP"] = pointer_to(torch.float32), gpu.overlaps_launches
    return Program(_center_kernel, gpu, types, constants, warps=4)


def center_of(keys: torch.Tensor) -> torch.Tensor:
    """The `center` for sequences that begin with these keys: the last one, and divisors for its outlying pairs."""
    keys = keys if keys.stride(-1) == 1 else keys.contiguous()
    (batch, kv_heads, T, size), strides = keys.shape, keys.stride()
    center = keys.new_empty((batch, kv_heads, 2, size), dtype=torch.float32)
    last = keys.data_ptr() + (T - 1) * strides[2] * keys.element_size()
    program = center_program(describe_gpu(keys.get_device()), kv_heads, size, keys.dtype)
    program.launch(batch * kv_heads, last, *strides[:2], center.data_ptr())
    return center


def with_aligned_rows(tensor: torch.Tensor) -> tuple[torch.Tensor, list[int]]:
    """The tensor or a copy, with its address and all strides but the last."""
    *strides, last = tensor.stride()
    numbers = [
        tensor.data_ptr(),
        *[stride * (length > 1) for stride, length in zip(strides, tensor.shape, strict=False)],
    ]
    if last == 1 and math.gcd(*numbers) % 16 == 0:
        return tensor, numbers
    return with_aligned_rows(tensor.clone(memory_format=torch.contiguous_format))
