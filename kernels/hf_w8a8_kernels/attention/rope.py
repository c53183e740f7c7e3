"""From a merged q/k/v projection to attention's inputs: head norms, RoPE and the cache write."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.kv_cache import CACHE_REF_TYPES, Heads, locate_head, store_rows
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import CacheRef, HeadLayout, Norm, Rope
from hf_w8a8_kernels.quantize.norm import with_weight

_TILE = 2048  # values in a block


@triton.jit
def _is_first(channels: tl.tensor, ROPE_DIM: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """Of its pair."""
    if PAIRS == "quarters":
        return (channels < ROPE_DIM // 4) | ((channels >= ROPE_DIM // 2) & (channels < ROPE_DIM // 4 * 3))
    elif PAIRS == "halves" or PAIRS == "halves_compact":
        return channels < ROPE_DIM // 2
    else:
        return channels % 2 == 0


@triton.jit
def _partners(
    row: tl.tensor, channels: tl.tensor, is_row: tl.tensor, ROPE_DIM: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tensor:
    """The value that each channel rotates with."""
    if PAIRS != "neighbours" and PAIRS != "neighbours_compact":  # two loads keep both of them wide
        APART: tl.constexpr = ROPE_DIM // (4 if PAIRS == "quarters" else 2)
        is_first, rotates = _is_first(channels, ROPE_DIM, PAIRS), is_row & (channels < ROPE_DIM)
        above = tl.load(row + (channels + APART), rotates & is_first, 0.0)
        below = tl.load(row + (channels - APART), rotates & ~is_first, 0.0)
        return tl.where(is_first, above, below).to(tl.float32)
    else:
        own = tl.load(row + channels, is_row & (channels < ROPE_DIM), 0.0).to(tl.float32)
        even, odd = tl.split(tl.reshape(own, (own.shape[0], own.shape[1] // 2, 2)))
        return tl.interleave(odd, even)


@triton.jit
def _angles(
    rows: tl.tensor,
    is_row: tl.tensor,
    OTHER: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """A cosine or sine for each channel, and OTHER for those that do not rotate."""
    if PAIRS == "neighbours_compact":
        pairs = tl.arange(0, PADDED // 2)[None, :]
        once = tl.load(rows + pairs, is_row & (pairs < ROPE_DIM // 2), OTHER).to(tl.float32)
        return tl.interleave(once, once)
    elif PAIRS == "halves_compact":
        channels = tl.arange(0, PADDED)[None, :]
        first = tl.load(rows + channels, is_row & (channels < ROPE_DIM // 2), OTHER)
        second = tl.load(
            rows + (channels - ROPE_DIM // 2), is_row & (channels >= ROPE_DIM // 2) & (channels < ROPE_DIM), OTHER
        )
        return tl.where(channels < ROPE_DIM // 2, first, second).to(tl.float32)
    else:
        channels = tl.arange(0, PADDED)[None, :]
        return tl.load(rows + channels, is_row & (channels < ROPE_DIM), OTHER).to(tl.float32)


@triton.jit
def stored_head(
    head: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    KV_PARTS: tl.constexpr,
) -> tl.tensor:
    """Where a head of the order queries, keys, values is in a projection. See `HeadLayout`."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    OF_QUERIES: tl.constexpr = 2 * HEADS if GATED else HEADS
    of_kv = head - HEADS
    if INTERLEAVED:
        return tl.where(of_kv < 0, head + head // GROUP * 2, of_kv % KV_HEADS * (GROUP + 2) + GROUP + of_kv // KV_HEADS)
    else:
        return tl.where(
            of_kv < 0, head * (OF_QUERIES // HEADS), OF_QUERIES + (of_kv % KV_HEADS if KV_PARTS == 1 else of_kv)
        )


@triton.jit
def rotated(
    source: tl.tensor,
    is_row: tl.tensor,
    rope: tl.tuple,
    weight: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    ANGLES: tl.constexpr,
    PAIRS: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """The heads at `source` [rows, 1] after their norm and RoPE. `rope` is cos, sin, their rows, and which exist."""
    channels = tl.arange(0, PADDED)[None, :]
    own = tl.load(source + channels, is_row & (channels < SIZE), 0.0).to(tl.float32)
    if PAIRS is not None:
        partner = _partners(source, channels, is_row, ANGLES, PAIRS)
        angles = rope[2] * (ANGLES // 2 if PAIRS == "halves_compact" else ANGLES)
        cosine = _angles(rope[0] + angles, rope[3], 1.0, ANGLES, PADDED, PAIRS)
        sine = _angles(rope[1] + angles, rope[3], 0.0, ANGLES, PADDED, PAIRS)
    if NORM is not None:
        factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
        own = with_weight(own * factor, tl.load(weight + channels, channels < SIZE, 0.0), NORM)
        if PAIRS is not None:
            partner = with_weight(partner * factor, _partners(weight, channels, True, ANGLES, PAIRS), NORM)
    if PAIRS is not None:
        own = own * cosine + tl.where(_is_first(channels, ANGLES, PAIRS), -partner, partner) * sine
    return own.to(source.dtype.element_ty)


@triton.jit
def _rope_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    eps: tl.tensor,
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
    HEADS: tl.constexpr,
    ANGLES: tl.constexpr,
    PAIRS: tl.constexpr,
    NORM: tl.constexpr,
    TOKENS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    GATED: tl.constexpr,
    KV_PARTS: tl.constexpr,
    VALUE_EPS: tl.constexpr,
) -> None:
    """Each block takes one head of TOKENS tokens. `angle_rows` is T, or 0 if the batch shares its angles."""
    ALL_HEADS: tl.constexpr = HEADS + (2 * KV_HEADS if KV_PARTS else 0)
    COMPUTED: tl.constexpr = ALL_HEADS - (KV_HEADS if KV_PARTS and VALUE_EPS is None else 0)
    OF_QUERIES: tl.constexpr = 2 * HEADS if GATED else HEADS
    head, block = tl.program_id(0) % ALL_HEADS, tl.program_id(0) // ALL_HEADS
    batch = (block // tl.cdiv(T, TOKENS)).to(tl.int64)
    tokens = block % tl.cdiv(T, TOKENS) * TOKENS + tl.arange(0, TOKENS)
    cache_ref = (table, keys, values, scales, key_affine, capacity, slot)
    located = locate_head(cache_ref, batch * KV_HEADS + (head - HEADS) % KV_HEADS, qkv.dtype.element_ty, SIZE, ROTATION)
    has_cache = (table | keys.to(tl.int64)) != 0
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()

    channels = tl.arange(0, PADDED)[None, :]
    is_row = tokens[:, None] < T
    inside = is_row & (channels < SIZE)
    rows = batch * T + tokens[:, None]
    stored = stored_head(head, HEADS, KV_HEADS, INTERLEAVED, GATED, KV_PARTS)
    source = qkv + (rows * (OF_QUERIES + KV_PARTS * KV_HEADS) + stored) * SIZE
    target = out + (rows * COMPUTED + head) * SIZE + channels
    if head >= HEADS + KV_HEADS:
        if VALUE_EPS is not None:
            raw = tl.load(source + channels, inside, 0.0).to(tl.float32)
            normed = (raw * tl.rsqrt(tl.sum(raw * raw, 1) / SIZE + VALUE_EPS)[:, None]).to(out.dtype.element_ty)
            tl.store(target, normed, inside)
            if has_cache:
                store_rows(normed, located, tokens, tokens < T, False, SIZE, ROTATION)
        elif has_cache:
            store_rows(tl.load(source + channels, inside, 0.0), located, tokens, tokens < T, False, SIZE, ROTATION)
    else:
        rope, weight = (cos, sin, batch * angle_rows + tokens[:, None], is_row), key_weight
        if NORM is not None:
            weight = query_weight if head < HEADS else key_weight
        result = rotated(source, is_row, rope, weight, eps, SIZE, PADDED, ANGLES, PAIRS, NORM)
        tl.store(target, result, inside)
        if has_cache & (head >= HEADS):
            store_rows(result, located, tokens, tokens < T, True, SIZE, ROTATION)


class RopeForm(NamedTuple):
    """What a kernel that calls `rotated` is compiled for."""

    channels: int = 0
    dtype: torch.dtype | None = None  # of the angles
    pairs: str | None = None
    norm: str | None = None

    def types(self, dtype: torch.dtype) -> dict[str, str | None]:
        angles = multiple_of_16(pointer_to(self.dtype)) if self.dtype else None
        weights = dict.fromkeys(
            ("query_weight", "key_weight"), multiple_of_16(pointer_to(dtype)) if self.norm else None
        )
        return {"cos": angles, "sin": angles, "angle_rows": "i32", **weights, "eps": "fp32"}

    def constants(self) -> dict[str, Any]:
        return {"ANGLES": self.channels, "PAIRS": self.pairs, "NORM": self.norm}


NO_ROPE = RopeForm()


def rope_arguments(rope: Rope | None, norms: tuple[Norm, Norm] | None, T: int) -> tuple[RopeForm, tuple[float, ...]]:
    """The form, and the values for its `types`."""
    form, angles, weights = NO_ROPE, (0, 0, 0), (0, 0, 0.0)
    if rope:
        cos, sin, pairs = rope
        form, angles = RopeForm(rope.channels, cos.dtype, pairs), (cos.data_ptr(), sin.data_ptr(), T * (len(cos) > 1))
    if norms:
        form = RopeForm(*form[:3], norms[0].kind)
        weights = norms[0].weight.data_ptr(), norms[1].weight.data_ptr(), norms[0].eps
    return form, angles + weights


@functools.cache
def rope_program(gpu: Gpu, heads: Heads, layout: HeadLayout, form: RopeForm) -> Program:
    tensor = multiple_of_16(pointer_to(heads.dtype))
    types = {"qkv": tensor, "out": tensor} | form.types(heads.dtype) | {"T": "i32"}
    constants = heads.constants(gpu) | {"HEADS": layout.heads} | form.constants()
    constants |= {"TOKENS": min(_TILE // triton.next_power_of_2(heads.size), 32), "INTERLEAVED": layout.interleaved}
    constants |= {"GATED": layout.gated, "KV_PARTS": layout.kv_parts, "VALUE_EPS": layout.value_eps}
    return Program(_rope_kernel, gpu, types | CACHE_REF_TYPES, constants, warps=4)


def queries_and_keys(
    qkv: torch.Tensor,
    layout: HeadLayout,
    rope: Rope | None,
    norms: tuple[Norm, Norm] | None,
    cache_ref: CacheRef | None = None,
    int8: bool = False,
) -> torch.Tensor:
    """`qkv` [batch, tokens, width] to the layout's computed heads [batch, tokens, heads, size].

    With a `cache_ref`, keys and values also go into that cache. The two RMS norms, of each head of queries and of keys,
    differ only in their weights. All tensors are contiguous and aligned.
    """
    batch, T, width = qkv.shape
    size = width // layout.stored
    form, of_rope = rope_arguments(rope, norms, T)
    gpu, heads = describe_gpu(qkv.get_device()), Heads(layout.kv_heads, size, qkv.dtype, int8)
    program = rope_program(gpu, heads, layout, form)
    out = qkv.new_empty((batch, T, sum(layout.computed), size))
    blocks = batch * -(-T // program.constants["TOKENS"]) * (layout.heads + 2 * layout.kv_heads * bool(layout.kv_parts))
    program.launch(blocks, qkv.data_ptr(), out.data_ptr(), *of_rope, T, *(cache_ref or CacheRef()))
    return out
