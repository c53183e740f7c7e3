"""One decoding step over a paged cache: each sequence's new token is stored, and attends to the pages in place."""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hf_w8a8_kernels.attention.join import count_splits, join_partials
from hf_w8a8_kernels.attention.softmax import capped, online_softmax_step
from hf_w8a8_kernels.common import with_aligned_rows
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.tiles import AttentionTile, choose_packed_attention_tile


@triton.jit
def _paged_attention_kernel(
    queries: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    keys: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    values: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    table: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    table_stride: tl.tensor,
    splits: tl.tensor,
    scaling: tl.tensor,
    softcap: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = KV_HEADS * SIZE
    if OVERLAP:
        gdc_wait()
        gdc_launch_dependents()
    head, split = tl.program_id(0) % KV_HEADS, tl.program_id(0) // KV_HEADS % splits
    sequence = (tl.program_id(0) // KV_HEADS // splits).to(tl.int64)
    past = tl.load(bounds + sequence + 1) - tl.load(bounds + sequence) - 1  # -1 for a row that pads the batch
    table += sequence * table_stride

    rows, channels, tile = tl.arange(0, ROWS), tl.arange(0, PADDED)[None, :], tl.arange(0, KEYS)
    heads, inside = head * GROUP + rows, (rows < GROUP)[:, None] & (channels < SIZE)
    query = tl.load(queries + sequence * query_stride + heads[:, None] * query_head_stride + channels, inside, 0.0)

    # The first split starts from the new token, so that no block reads what another writes.
    takes_new = (split == 0) & (past >= 0)
    is_new = channels < tl.where(takes_new, SIZE, 0)
    key = tl.load(keys + sequence * key_stride + head * key_head_stride + channels, is_new, 0.0)
    value = tl.load(values + sequence * value_stride + head * value_head_stride + channels, is_new, 0.0)
    slot = tl.load(table + past // PAGE, takes_new, 0).to(tl.int64) * PAGE + past % PAGE
    tl.store(key_pages + slot * WIDTH + head * SIZE + channels, key, is_new)
    tl.store(value_pages + slot * WIDTH + head * SIZE + channels, value, is_new)
    score, factor = capped(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scaling, softcap)
    state = (
        score * factor + tl.where(takes_new, 0.0, -3e38),
        tl.zeros((ROWS,), tl.float32) + tl.where(takes_new, 1.0, 0.0),
        tl.zeros((ROWS, PADDED), tl.float32) + value.to(tl.float32),
    )

    tiles = tl.cdiv(tl.cdiv(past, KEYS), splits) * KEYS
    end = tl.minimum((split + 1) * tiles, past)
    for start in range(split * tiles, end, KEYS):
        tokens = start + tile
        if PAGE % KEYS == 0:
            slots = tl.load(table + start // PAGE).to(tl.int64) * PAGE + (start % PAGE + tile)
        else:
            slots = tl.load(table + tokens // PAGE, tokens < end, 0).to(tl.int64) * PAGE + tokens % PAGE
        offsets, held = slots[:, None] * WIDTH + (head * SIZE + channels), (tokens < end)[:, None] & (channels < SIZE)
        key_tile, value_tile = tl.load(key_pages + offsets, held, 0.0), tl.load(value_pages + offsets, held, 0.0)
        state = online_softmax_step(
            state, (query,), (key_tile,), (value_tile,), (tokens < end)[None, :], scaling, softcap
        )

    heads += sequence * (KV_HEADS * GROUP)
    mean = state[2] * (1.0 / tl.maximum(state[1], 1e-30))[:, None]
    if partials is None:
        tl.store(out + heads[:, None] * SIZE + channels, mean, inside)
    else:
        records = partials + (heads * splits + split) * (SIZE + 16)
        tl.store(records[:, None] + channels, mean, inside)
        tl.store(records + SIZE, state[0] + tl.log2(state[1]), rows < GROUP)


@functools.cache
def paged_attention_program(
    gpu: Gpu, tile: AttentionTile, page: torch.Size, group: int, dtype: torch.dtype, is_split: bool, is_capped: bool
) -> Program:
    """`page` is the shape of one: tokens, KV heads and their size."""
    floats, integers = multiple_of_16(pointer_to(dtype)), pointer_to(torch.int32)
    types: dict[str, str | None] = {}
    for tensor, one in (("queries", "query"), ("keys", "key"), ("values", "value")):
        types |= {tensor: floats} | dict.fromkeys((f"{one}_stride", f"{one}_head_stride"), multiple_of_16("i64"))
    types |= {"key_pages": floats, "value_pages": floats, "table": integers, "bounds": integers}
    types |= {"out": floats, "partials": multiple_of_16(pointer_to(torch.float32)) if is_split else None}
    types |= {"table_stride": "i32", "splits": "i32", "scaling": "fp32", "softcap": "fp32" if is_capped else None}
    constants = {"KV_HEADS": page[1], "GROUP": group, "SIZE": page[2], "PADDED": triton.next_power_of_2(page[2])}
    constants |= {"PAGE": page[0], "ROWS": tile.queries, "KEYS": tile.keys, "OVERLAP": gpu.overlaps_launches}
    return Program(_paged_attention_kernel, gpu, types, constants, tile.warps, tile.stages)


def attend_paged(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    pages: tuple[torch.Tensor, torch.Tensor],
    table: torch.Tensor,
    bounds: torch.Tensor,
    scaling: float,
    softcap: float | None,
) -> torch.Tensor:
    """The new tokens are [sequences, heads, size], and the contiguous `pages` [pages, tokens, KV heads, size].

    The int32 `table` lists each sequence's pages. `bounds` sums the lengths, new tokens included. An empty sequence
    gets zeros.
    """
    (sequences, heads, size), kv_heads = queries.shape, keys.shape[1]
    gpu = describe_gpu(queries.get_device())
    tile = choose_packed_attention_tile(gpu, True, size, queries.dtype.itemsize)
    splits = count_splits(gpu, sequences * kv_heads)
    kinds = queries.dtype, splits > 1, softcap is not None
    program = paged_attention_program(gpu, tile, pages[0].shape[1:], heads // kv_heads, *kinds)
    aligned = [with_aligned_rows(tensor) for tensor in (queries, keys, values)]
    out = queries.new_empty(queries.shape)
    partials = queries.new_empty((sequences * heads * splits, size + 16), dtype=torch.float32) if splits > 1 else out
    addresses = [number for _, numbers in aligned for number in numbers]
    addresses += (tensor.data_ptr() for tensor in (*pages, table, bounds, out, partials))
    program.launch(sequences * kv_heads * splits, *addresses, table.stride(0), splits, scaling, softcap)
    if splits > 1:
        join_partials(gpu, partials, out, splits)
    return out
