"""Gives each sequence of a cache the tokens of another, in place, as beam search does.

Beams share all but their latest tokens, so only those move. One launch serves all layers, through their table.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from hf_w8a8_kernels.attention.kv_cache import CAPACITY, KEY_AFFINE, KEYS, LENGTH, SCALES, SLOT, VALUES, Heads
from hf_w8a8_kernels.launch.program import Gpu, Program, describe_gpu, pointer_to
from hf_w8a8_kernels.operands import Column

_COLUMNS = tl.constexpr(len(Column))
_SPLITS = 4


@triton.jit
def _move(
    buffer: tl.tensor,
    stride: tl.tensor,
    rows: tl.tuple,
    starts: tl.tensor,
    end: tl.tensor,
    part: tl.tensor,
    SPLITS: tl.constexpr,
) -> None:
    """The words from each row's start to `end`. A block has read a run of all rows before it writes any."""
    targets, sources = rows
    RUN: tl.constexpr = 4096 // targets.shape[0]
    words = buffer.to(tl.pointer_type(tl.int32))
    for first in range(tl.min(starts) + part * RUN, end, SPLITS * RUN):
        at = first + tl.arange(0, RUN)[None, :]
        moves = (at >= starts[:, None]) & (at < end)
        held = tl.load(words + sources[:, None] * stride + at, moves)
        tl.debug_barrier()
        tl.store(words + targets[:, None] * stride + at, held, moves)


@triton.jit
def _reorder_kernel(
    table: tl.tensor,
    sources: tl.tensor,
    shared: tl.tensor,
    batch: tl.tensor,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WORDS: tl.constexpr,
    INT8: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        gdc_wait()
    part, head = tl.program_id(0) % SPLITS, tl.program_id(0) // SPLITS % KV_HEADS
    table += tl.program_id(0) // (SPLITS * KV_HEADS) * _COLUMNS
    capacity, held, length = tl.load(table + CAPACITY), tl.load(table + SLOT), tl.load(table + LENGTH)
    own = tl.arange(0, ROWS).to(tl.int64)
    source = tl.load(sources + own, own < batch, 0)
    common = tl.where((own < batch) & (source != own), tl.load(shared + own, own < batch, 0), length)
    starts = tl.maximum(common - (length - held), 0)  # a sliding layer has dropped its first tokens
    rows = own * KV_HEADS + head, source * KV_HEADS + head
    _move(tl.load(table + KEYS), capacity * WORDS, rows, starts * WORDS, held * WORDS, part, SPLITS)
    _move(tl.load(table + VALUES), capacity * WORDS, rows, starts * WORDS, held * WORDS, part, SPLITS)
    if INT8:
        for side in tl.static_range(2):
            _move(tl.load(table + SCALES) + 4 * side * capacity, 2 * capacity, rows, starts, held, part, SPLITS)
        # Sequences that share a token share the shift of their keys.
        end = tl.full((), 2 * SIZE, tl.int64)
        _move(tl.load(table + KEY_AFFINE), end, rows, tl.where(common == 0, 0, end), end, part, SPLITS)


@functools.cache
def reorder_program(gpu: Gpu, heads: Heads, rows: int) -> Program:
    types: dict[str, str | None] = dict.fromkeys(("table", "sources", "shared"), pointer_to(torch.int64))
    words = heads.size * (1 if heads.int8 else heads.dtype.itemsize) // 4
    constants = {"KV_HEADS": heads.kv_heads, "SIZE": heads.size, "WORDS": words, "INT8": heads.int8, "ROWS": rows}
    constants |= {"SPLITS": _SPLITS, "OVERLAP": gpu.overlaps_launches}
    return Program(_reorder_kernel, gpu, types | {"batch": "i32"}, constants, warps=8)


def reorder(
    table: torch.Tensor,
    sources: torch.Tensor,
    shared: torch.Tensor,
    kv_heads: int,
    size: int,
    dtype: torch.dtype,
    int8: bool,
) -> None:
    """Sequence i becomes `sources[i]`, with which it has its first `shared[i]` tokens in common. At most 1024 of them.

    `table` has a row of `Column`s for each layer. All are int64 and contiguous, and `sources` are in range.
    """
    rows = max(triton.next_power_of_2(len(sources)), 8)
    program = reorder_program(describe_gpu(table.get_device()), Heads(kv_heads, size, dtype, int8), rows)
    program.launch(
        len(table) * kv_heads * _SPLITS, table.data_ptr(), sources.data_ptr(), shared.data_ptr(), len(sources)
    )
