"""From a merged q/k/v projection to attention's inputs: head norms, the rotary embedding and the cache write."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.kv_cache import PLACE_TYPES, Heads, locate_head, store_rows
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.quantize.norm import Norm, with_gain

_TOKENS = 16
_NOWHERE = (0,) * len(PLACE_TYPES)


@triton.jit
def _partners(row: tl.tensor, channels: tl.tensor, is_row: tl.tensor, TURNED: tl.constexpr) -> tl.tensor:
    """The first TURNED channels pair up, first half with second. Two loads keep both of them wide."""
    above = tl.load(row + (channels + TURNED // 2), is_row & (channels < TURNED // 2), 0.0)
    below = tl.load(row + (channels - TURNED // 2), is_row & (channels >= TURNED // 2) & (channels < TURNED), 0.0)
    return tl.where(channels < TURNED // 2, above, below).to(tl.float32)


@triton.jit
def _interleaved(head: tl.tensor, HEADS: tl.constexpr, KV_HEADS: tl.constexpr) -> tl.tensor:
    """Where a head of the order queries, keys, values is, if each group has its queries, a key and a value."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    if head < HEADS:
        return head + head // GROUP * 2
    else:
        return (head - HEADS) % KV_HEADS * (GROUP + 2) + GROUP + (head - HEADS) // KV_HEADS


@triton.jit
def _rotary_kernel(
    qkv: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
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
    HEADS: tl.constexpr,
    TURNED: tl.constexpr,
    NORM: tl.constexpr,
    TOKENS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Each block takes one head of TOKENS tokens. `angle_rows` is T, or 0 if the batch shares its angles."""
    ALL_HEADS: tl.constexpr = HEADS + 2 * KV_HEADS
    head, block = tl.program_id(0) % ALL_HEADS, tl.program_id(0) // ALL_HEADS
    batch = (block // tl.cdiv(T, TOKENS)).to(tl.int64)
    tokens = block % tl.cdiv(T, TOKENS) * TOKENS + tl.arange(0, TOKENS)
    place = (table, keys, values, scales, center, capacity, slot)
    located = locate_head(place, batch * KV_HEADS + (head - HEADS) % KV_HEADS, qkv.dtype.element_ty, SIZE, ROTATION)
    has_cache = (table | keys.to(tl.int64)) != 0
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()

    channels = tl.arange(0, PADDED)[None, :]
    is_row = tokens[:, None] < T
    inside = is_row & (channels < SIZE)
    rows = batch * T + tokens[:, None]
    stored = _interleaved(head, HEADS, KV_HEADS) if INTERLEAVED else head
    source = qkv + (rows * ALL_HEADS + stored) * SIZE
    if head >= HEADS + KV_HEADS:
        if has_cache:
            store_rows(tl.load(source + channels, inside, 0.0), located, tokens, tokens < T, False, SIZE, ROTATION)
    else:
        own = tl.load(source + channels, inside, 0.0).to(tl.float32)
        partner = _partners(source, channels, is_row, TURNED)
        angles = (batch * angle_rows + tokens[:, None]) * TURNED + channels
        cosine = tl.load(cos + angles, is_row & (channels < TURNED), 1.0).to(tl.float32)
        sine = tl.load(sin + angles, is_row & (channels < TURNED), 0.0).to(tl.float32)
        if NORM is not None:
            gain = query_gain if head < HEADS else key_gain
            factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + eps)[:, None]
            own = with_gain(own * factor, tl.load(gain + channels, channels < SIZE, 0.0), NORM)
            partner = with_gain(partner * factor, _partners(gain, channels, True, TURNED), NORM)
        turned = (own * cosine + tl.where(channels < TURNED // 2, -partner, partner) * sine).to(out.dtype.element_ty)
        tl.store(out + (rows * (HEADS + KV_HEADS) + head) * SIZE + channels, turned, inside)
        if has_cache & (head >= HEADS):
            store_rows(turned, located, tokens, tokens < T, True, SIZE, ROTATION)


@functools.cache
def rotary_program(
    gpu: Gpu,
    heads: Heads,
    query_heads: int,
    turned: int,
    angle_dtype: torch.dtype,
    norm: str | None,
    interleaved: bool = False,
) -> Program:
    tensor, angles = multiple_of_16(pointer_to(heads.dtype)), multiple_of_16(pointer_to(angle_dtype))
    types: dict[str, str | None] = {"qkv": tensor, "out": tensor, "cos": angles, "sin": angles, "angle_rows": "i32"}
    types |= dict.fromkeys(("query_gain", "key_gain"), tensor if norm else None) | {"eps": "fp32", "T": "i32"}
    constants = heads.constants(gpu) | {"HEADS": query_heads, "TURNED": turned, "NORM": norm, "TOKENS": _TOKENS}
    return Program(_rotary_kernel, gpu, types | PLACE_TYPES, constants | {"INTERLEAVED": interleaved}, warps=4)


def rotary(
    qkv: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    query_heads: int,
    kv_heads: int,
    norms: tuple[Norm, Norm] | None,
    place: tuple[int, ...] | None = None,
    int8: bool = False,
    *,
    interleaved: bool = False,
) -> torch.Tensor:
    """`qkv` [batch, tokens, width] to queries and keys [batch, tokens, query_heads + kv_heads, size].

    With a `place`, keys and values also go into that cache. `cos` and `sin` are [batch or 1, tokens, turned channels].
    The two RMS norms, of queries and of keys, differ only in their weights. All tensors are contiguous and aligned.
    """
    batch, T, width = qkv.shape
    size = width // (query_heads + 2 * kv_heads)
    kind, gains, eps = None, (0, 0), 0.0
    if norms:
        kind, gains, eps = norms[0][0], (norms[0][1].data_ptr(), norms[1][1].data_ptr()), norms[0][3]
    heads = Heads(kv_heads, size, qkv.dtype, int8)
    gpu = describe_gpu(qkv.get_device())
    program = rotary_program(gpu, heads, query_heads, cos.shape[-1], cos.dtype, kind, interleaved)
    out = qkv.new_empty((batch, T, query_heads + kv_heads, size))
    blocks = batch * -(-T // _TOKENS) * (query_heads + 2 * kv_heads)
    angles = cos.data_ptr(), sin.data_ptr(), T if cos.shape[0] > 1 else 0
    program.launch(blocks, qkv.data_ptr(), out.data_ptr(), *angles, *gains, eps, T, *(place or _NOWHERE))
    return out
