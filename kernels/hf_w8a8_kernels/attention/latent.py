"""The steps around latent attention, whose cache holds one narrow latent and one rotated key for each token.

A few new tokens never expand that cache into heads. The layer that would do so is applied to their queries instead,
and to the mean of the latents. Both products read its codes and keep their other side in float.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.kv_cache import CACHE_REF_TYPES, locate_head
from hf_w8a8_kernels.common import first_row, float_product, wait_for_weights
from hf_w8a8_kernels.launch.program import (
    Gpu,
    Program,
    address_of,
    describe_gpu,
    multiple_of_16,
    pointer_to,
    weights_are_steady,
)
from hf_w8a8_kernels.operands import CacheRef, Expansion, Growth, Norm, Rope
from hf_w8a8_kernels.quantize.rows import rotate_blocks

_TOKENS = 4


@triton.jit
def _rotated(
    row: tl.tensor, cos: tl.tensor, sin: tl.tensor, inside: tl.tensor, HALF: tl.constexpr, PAIRS: tl.constexpr
) -> tl.tuple:
    """The first and the second channel of each pair."""
    pair = tl.arange(0, inside.shape[1])[None, :]
    STEP: tl.constexpr = 1 if PAIRS == "halves" else 2
    first = tl.load(row + STEP * pair, inside).to(tl.float32)
    second = tl.load(row + STEP * pair + (HALF if PAIRS == "halves" else 1), inside).to(tl.float32)
    later = pair + (HALF if PAIRS == "halves" else 0)
    return (
        first * tl.load(cos + pair, inside).to(tl.float32) - second * tl.load(sin + pair, inside).to(tl.float32),
        second * tl.load(cos + later, inside).to(tl.float32) + first * tl.load(sin + later, inside).to(tl.float32),
    )


@triton.jit
def _latent_rope_kernel(
    queries: tl.tensor,
    compressed: tl.tensor,
    new_queries: tl.tensor,
    latents: tl.tensor,
    rotated_keys: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angle_rows: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    positions: tl.tensor,
    rate: tl.tensor,
    period: tl.tensor,
    T: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    key_affine: tl.tensor,
    capacity: tl.tensor,
    slot: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    HALF: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    COMPRESSED_STRIDE: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    TOKENS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each block takes one head of TOKENS tokens, or their latents. `angle_rows` is T, or 0 for shared angles."""
    head, block = tl.program_id(0) % (HEADS + 1), tl.program_id(0) // (HEADS + 1)
    batch = (block // tl.cdiv(T, TOKENS)).to(tl.int64)
    tokens = (block % tl.cdiv(T, TOKENS) * TOKENS + tl.arange(0, TOKENS))[:, None]
    cache_ref = (table, keys, values, scales, key_affine, capacity, slot)
    located = locate_head(cache_ref, batch, queries.dtype.element_ty, RANK, 0, 2 * HALF)
    has_cache = (table | keys.to(tl.int64)) != 0
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()

    rows, angles = batch * T + tokens, (batch * angle_rows + tokens) * (2 * HALF)
    channels, pair = tl.arange(0, PADDED)[None, :], tl.arange(0, PADDED_HALF)[None, :]
    is_pair = (tokens < T) & (pair < HALF)
    if head < HEADS:
        source = queries + rows * QUERY_STRIDE + head * (KEY_SIZE + 2 * HALF)
        target = new_queries + (rows * HEADS + head) * (KEY_SIZE + 2 * HALF)
        inside = (tokens < T) & (channels < KEY_SIZE)
        plain = tl.load(source + channels, inside).to(tl.float32)
        first, second = _rotated(source + KEY_SIZE, cos + angles, sin + angles, is_pair, HALF, PAIRS)
        if positions is not None:
            factor = 1 + rate * tl.log(1 + (tl.load(positions + rows, tokens < T, 0) // period).to(tl.float32))
            plain, first, second = plain * factor, first * factor, second * factor
        tl.store(target + channels, plain, inside)
        tl.store(target + KEY_SIZE + pair, first, is_pair)
        tl.store(target + KEY_SIZE + HALF + pair, second, is_pair)
    else:
        source = compressed + rows * COMPRESSED_STRIDE
        inside = (tokens < T) & (channels < RANK)
        plain = tl.load(source + channels, inside, 0.0).to(tl.float32)
        first, second = _rotated(source + RANK, cos + angles, sin + angles, is_pair, HALF, PAIRS)
        plain *= tl.rsqrt(tl.sum(plain * plain, 1) / RANK + eps)[:, None]
        plain *= tl.load(weight + channels, channels < RANK).to(tl.float32)
        tl.store(latents + rows * RANK + channels, plain, inside)
        tl.store(rotated_keys + rows * (2 * HALF) + pair, first, is_pair)
        tl.store(rotated_keys + rows * (2 * HALF) + HALF + pair, second, is_pair)
        if has_cache:
            slots = (located[5] + tokens).to(tl.int64)
            tl.store(located[0] + slots * RANK + channels, plain, inside)
            tl.store(located[1] + slots * (2 * HALF) + pair, first, is_pair)
            tl.store(located[1] + slots * (2 * HALF) + HALF + pair, second, is_pair)


@functools.cache
def latent_rope_program(
    gpu: Gpu,
    heads: int,
    key_size: int,
    rank: int,
    rope_dim: int,
    strides: tuple[int, int],
    dtype: torch.dtype,
    angle_dtype: torch.dtype,
    pairs: str,
    grows: bool,
) -> Program:
    tensor, angles = multiple_of_16(pointer_to(dtype)), multiple_of_16(pointer_to(angle_dtype))
    types: dict[str, str | None] = dict.fromkeys(
        ("queries", "compressed", "new_queries", "latents", "rotated_keys"), tensor
    )
    types |= {"cos": angles, "sin": angles, "angle_rows": "i32", "weight": tensor, "eps": "fp32"}
    types |= {"positions": pointer_to(torch.int64) if grows else None, "rate": "fp32", "period": "i32", "T": "i32"}
    constants: dict[str, object] = {"HEADS": heads, "KEY_SIZE": key_size, "RANK": rank, "HALF": rope_dim // 2}
    constants |= {"QUERY_STRIDE": strides[0], "COMPRESSED_STRIDE": strides[1]}
    constants |= {
        "PADDED": triton.next_power_of_2(max(rank, key_size)),
        "PADDED_HALF": triton.next_power_of_2(rope_dim // 2),
    }
    constants |= {"PAIRS": pairs, "TOKENS": _TOKENS, "OVERLAP": gpu.overlaps_launches}
    return Program(_latent_rope_kernel, gpu, types | CACHE_REF_TYPES, constants, warps=4)


def _rows(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.flatten(0, 1)
    return rows if rows.data_ptr() % 16 == 0 else rows.clone()


def latent_heads(
    queries: torch.Tensor,
    compressed: torch.Tensor,
    heads: int,
    norm: Norm,
    rope: Rope,
    growth: Growth | None,
    cache_ref: CacheRef | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """With a `cache_ref`, the latents and the rotated keys go into that float cache too."""
    (batch, T, width), rank, rope_dim = queries.shape, len(norm.weight), rope.channels
    sources, size = (_rows(queries), _rows(compressed)), width // heads
    strides = (sources[0].stride(0), sources[1].stride(0)) if batch * T > 1 else (0, 0)
    kinds = queries.dtype, rope.cos.dtype, rope.pairs, growth is not None
    program = latent_rope_program(
        describe_gpu(queries.get_device()), heads, size - rope_dim, rank, rope_dim, strides, *kinds
    )
    outputs = (
        queries.new_empty((batch, T, heads, size)),
        queries.new_empty((batch, 1, T, rank)),
        queries.new_empty((batch, 1, T, rope_dim)),
    )
    tensors = *map(address_of, (*sources, *outputs, rope.cos, rope.sin)), T if len(rope.cos) > 1 else 0
    of_growth = (growth.positions.data_ptr(), *growth[1:]) if growth else (0, 0.0, 1)
    blocks = batch * -(-T // _TOKENS) * (heads + 1)
    program.launch(blocks, *tensors, norm.weight.data_ptr(), norm.eps, *of_growth, T, *(cache_ref or CacheRef()))
    return outputs


@triton.jit
def _absorb_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    early: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    STORED: tl.constexpr,
    ROTATE: tl.constexpr,
    OVERLAP: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    PADDED: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
) -> None:
    """Each block makes 64 channels of one head for 16 tokens."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    PARTS: tl.constexpr = (RANK + 63) // 64
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % HEADS
    rows = (tl.program_id(0) // (PARTS * HEADS) * 16 + tl.arange(0, 16)).to(tl.int64)[:, None]
    channels, depth = part * 64 + tl.arange(0, 64)[None, :], tl.arange(0, PADDED)
    wait_for_weights(OVERLAP, early)
    lines = head * (KEY_SIZE + VALUE_SIZE) + depth
    weights = tl.load(codes + lines[:, None] * STORED + channels, (depth[:, None] < KEY_SIZE) & (channels < STORED), 0)
    # Times 127, a scale is in the range of the model's dtype.
    factors = 127 * tl.load(scales + lines, depth < KEY_SIZE, 0.0)
    first_row(1, OVERLAP)

    x += (rows * HEADS + head) * (KEY_SIZE + ROPE_DIM)
    out += (rows * HEADS + head) * (RANK + ROPE_DIM)
    queries = tl.load(x + depth[None, :], (rows < M) & (depth[None, :] < KEY_SIZE), 0.0)
    total = float_product((queries * factors[None, :]).to(DTYPE), weights.to(DTYPE), None) * (1.0 / 127)
    if ROTATE:
        total = rotate_blocks(total.to(DTYPE))
    if divisor is not None:
        total /= tl.load(divisor + channels, channels < RANK, 1.0)
    tl.store(out + channels, total, (rows < M) & (channels < RANK))
    rotating = tl.arange(0, PADDED_ROPE)[None, :]
    copies = (rows < M) & (rotating < ROPE_DIM) & (part == 0)
    tl.store(out + RANK + rotating, tl.load(x + KEY_SIZE + rotating, copies), copies)


@triton.jit
def _expand_kernel(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    divisor: tl.tensor,
    out: tl.tensor,
    M: tl.tensor,
    early: tl.tensor,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    RANK: tl.constexpr,
    STORED: tl.constexpr,
    ROTATE: tl.constexpr,
    OVERLAP: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    """Each block makes 32 values of one head for 8 tokens."""
    DTYPE: tl.constexpr = x.dtype.element_ty
    PARTS: tl.constexpr = (VALUE_SIZE + 31) // 32
    part, head = tl.program_id(0) % PARTS, tl.program_id(0) // PARTS % HEADS
    rows = (tl.program_id(0) // (PARTS * HEADS) * 8 + tl.arange(0, 8)).to(tl.int64)[:, None]
    columns, depth = part * 32 + tl.arange(0, 32), tl.arange(0, PADDED)[None, :]
    wait_for_weights(OVERLAP, early)
    lines = head * (KEY_SIZE + VALUE_SIZE) + KEY_SIZE + columns
    weights = tl.load(codes + lines[:, None] * STORED + depth, (columns[:, None] < VALUE_SIZE) & (depth < STORED), 0)
    factors = tl.load(scales + lines, columns < VALUE_SIZE, 0.0)
    if divisor is not None:
        divisors = tl.load(divisor + depth, depth < RANK, 1.0)
    first_row(1, OVERLAP)

    means = tl.load(x + (rows * HEADS + head) * RANK + depth, (rows < M) & (depth < RANK), 0.0)
    if divisor is not None:
        means = (means / divisors).to(DTYPE)
    if ROTATE:
        means = tl.reshape(rotate_blocks(tl.reshape(means, (8 * PADDED // 64, 64))), (8, PADDED)).to(DTYPE)
    total = float_product(means, tl.trans(weights.to(DTYPE)), None) * factors[None, :]
    tl.store(
        out + (rows * HEADS + head) * VALUE_SIZE + columns[None, :], total, (rows < M) & (columns[None, :] < VALUE_SIZE)
    )


@functools.cache
def expansion_program(
    gpu: Gpu,
    heads: int,
    shape: tuple[int, ...],
    key_size: int,
    rank: int,
    rotate: bool,
    divides: bool,
    dtype: torch.dtype,
    rope_dim: int,
) -> Program:
    """For queries that end in `rope_dim` channels, or with 0 for the means. `shape` is that of the codes."""
    tensor = multiple_of_16(pointer_to(dtype))
    types = {"x": tensor, "codes": multiple_of_16(pointer_to(torch.int8)), "scales": pointer_to(torch.float32)}
    rest = {
        "divisor": multiple_of_16(pointer_to(torch.float32)) if divides else None,
        "out": tensor,
        "M": "i32",
        "early": "i32",
    }
    constants = {"HEADS": heads, "KEY_SIZE": key_size, "VALUE_SIZE": shape[0] // heads - key_size, "RANK": rank}
    constants |= {"STORED": shape[1], "ROTATE": rotate, "OVERLAP": gpu.overlaps_launches}
    if not rope_dim:
        constants["PADDED"] = max(triton.next_power_of_2(rank), 128)
        return Program(_expand_kernel, gpu, types | rest, constants, warps=4)
    constants |= {"ROPE_DIM": rope_dim, "PADDED": max(triton.next_power_of_2(key_size), 16)}
    return Program(_absorb_kernel, gpu, types | rest, constants | {"PADDED_ROPE": triton.next_power_of_2(rope_dim)}, 4)


def _launch(x: torch.Tensor, layer: Expansion, out: torch.Tensor, rope_dim: int, blocks_of_a_head: int) -> torch.Tensor:
    (batch, T, heads, _), (codes, scales, rotate, divisor, rank, key_size) = x.shape, layer
    kinds = rotate, divisor is not None, x.dtype, rope_dim
    program = expansion_program(describe_gpu(x.get_device()), heads, codes.shape, key_size, rank, *kinds)
    addresses = map(address_of, (x, codes, scales, divisor, out))
    program.launch(heads * blocks_of_a_head, *addresses, batch * T, weights_are_steady.get())
    return out


def absorb(queries: torch.Tensor, layer: Expansion) -> torch.Tensor:
    (batch, T, heads, size), rank = queries.shape, layer.rank
    out = queries.new_empty((batch, T, heads, rank + size - layer.key_size))
    return _launch(queries, layer, out, size - layer.key_size, -(-batch * T // 16) * -(-rank // 64))


def expand(means: torch.Tensor, layer: Expansion) -> torch.Tensor:
    batch, T, heads, _ = means.shape
    size = len(layer.codes) // heads - layer.key_size
    return _launch(means, layer, means.new_empty((batch, T, heads * size)), 0, -(-batch * T // 8) * -(-size // 32))
