"""Which GEMM kernel and tile serve a shape: a pure function, so nothing is tuned at run time.

The Hopper numbers were measured on an H100 (`benchmarks/tiles.py`, for the INT8 GEMM). The others are sized to fit the
99 KB of shared memory of the smallest supported GPUs.
"""

import enum
import functools
from typing import NamedTuple

import triton

from hf_w8a8_kernels.launch.program import Gpu

STREAMED_ROWS, DECODE_ROWS = 8, 64


class Kind(enum.Enum):
    PORTABLE = "portable"
    STREAMING = "streaming"
    WARP_SPECIALIZED = "warp-specialized"


class Tile(NamedTuple):
    kind: Kind
    m: int
    n: int
    k: int
    stages: int
    pair: int = 1  # 2 where the blocks of two tiles below each other share the loads of their weights

    @property
    def can_gate(self) -> bool:
        return self.kind is Kind.STREAMING or (self.kind is Kind.WARP_SPECIALIZED and self.n % 128 == 0)


_SMALLER = (
    Tile(Kind.WARP_SPECIALIZED, 64, 64, 256, 6),
    Tile(Kind.WARP_SPECIALIZED, 64, 128, 128, 8),
    Tile(Kind.WARP_SPECIALIZED, 128, 128, 128, 6, pair=2),
    Tile(Kind.WARP_SPECIALIZED, 128, 128, 128, 6),
    Tile(Kind.WARP_SPECIALIZED, 128, 192, 128, 5, pair=2),
    Tile(Kind.WARP_SPECIALIZED, 192, 128, 128, 5),
)
_LARGEST = Tile(Kind.WARP_SPECIALIZED, 128, 256, 128, 4, pair=2)


class FloatTile(NamedTuple):
    m: int
    n: int
    k: int  # of 16-bit values
    stages: int
    warps: int


class GroupedTile(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    warps: int


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    stages: int
    warps: int
    ahead: int = 0  # cached tokens that are drawn into L2 while the kernel before still runs

    @property
    def is_tall(self) -> bool:
        """Whether enough queries read each value for a pass that rearranges them to pay."""
        return self.queries >= 64


@functools.cache
def has_nvrtc() -> bool:
    """Hopper's own GEMMs need it. torch's wheels for CUDA bring it along."""
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1] >= 12
    except (ImportError, RuntimeError):
        return False


def count_tiles(tile: Tile | FloatTile, M: int, N: int) -> int:
    pair = tile.pair if isinstance(tile, Tile) else 1
    return -(-M // (tile.m * pair)) * pair * -(-N // tile.n)


def choose_tile(gpu: Gpu, M: int, N: int, K: int, aligned: bool, whole_boxes: bool = True, gated: bool = False) -> Tile:
    """`aligned`: the operands start on 16-byte boundaries. `whole_boxes`: merged weights meet at multiples of 64."""
    if not aligned or K % 16 or K == 0:
        # Narrow loads take a register each, so the tile stays small.
        return Tile(Kind.PORTABLE, 16 if M <= 16 else 64, 64, 64, 3)
    if gpu.capability == 90 and has_nvrtc() and M <= STREAMED_ROWS and M * K <= 2**16:  # the codes stay on chip
        return Tile(Kind.STREAMING, STREAMED_ROWS, 16, 1024, 8 if N * K >= 2**24 else 4)
    if M <= DECODE_ROWS:
        return _decode_tile(gpu, M, N)
    if gpu.capability == 90 and whole_boxes and has_nvrtc():
        return _warp_specialized_tile(gpu, M, N, gated)
    large = Tile(Kind.PORTABLE, 128, 128, 64, 4)
    return large if count_tiles(large, M, N) >= gpu.multiprocessors else Tile(Kind.PORTABLE, 64, 64, 128, 5)


def _decode_tile(gpu: Gpu, M: int, N: int) -> Tile:
    """Reading the weight sets the time, so every multiprocessor gets columns and keeps many loads in flight."""
    m = 16 if M <= 16 else 64
    n = 32 if N <= 32 * gpu.multiprocessors else 64
    if gpu.capability == 90:
        return Tile(Kind.PORTABLE, m, n, 256, 6 if n == 32 else 5 if N <= 128 * gpu.multiprocessors else 3)
    return Tile(Kind.PORTABLE, m, n, 256 if m == 16 else 128, 4)


def _warp_specialized_tile(gpu: Gpu, M: int, N: int, gated: bool = False) -> Tile:
    """The smallest tile that covers the output in one round. Over several, L2 keeps up only with the largest."""
    for tile in _SMALLER:
        if count_tiles(tile, M, N) <= gpu.multiprocessors and (tile.can_gate or not gated or tile.n == 64):
            return tile
    down = -(-M // _LARGEST.m)
    return _LARGEST if down % 2 == 0 or down > 64 else _LARGEST._replace(pair=1)


def rows_in_whole_rounds(gpu: Gpu, tile: Tile, M: int, N: int, K: int) -> int:
    """Less than M where a last round would leave half of the GPU idle: its rows then get a launch of smaller tiles."""
    rounds = -(-count_tiles(tile, M, N) // gpu.multiprocessors)
    if tile[:3] != _LARGEST[:3] or rounds not in (3, 4) or K < 4096 or N > 8192:  # elsewhere it saves nothing, or costs
        return M
    rows = (rounds - 1) * gpu.multiprocessors // count_tiles(tile, 1, N) * tile.m * tile.pair
    rest = _warp_specialized_tile(gpu, M - rows, N)
    return rows if rows and 2 * rest.m * rest.n <= tile.m * tile.n else M


def goes_in_pieces(M: int, K: int) -> bool:
    """For a norm at a static scale, which needs no whole row. One span would be partly empty, but few rows wait."""
    return 4096 < K < 8192 and M > DECODE_ROWS


def choose_group_height(tokens: int, pairs: int, experts: int) -> int:
    """The pairs that share a tile. While few of them would share an expert, sorting them costs more than it saves."""
    if tokens == 1 or 2 * pairs <= experts:
        return 1
    return 16 if pairs <= 16 * experts else 64 if pairs <= 64 * experts else 128


def choose_grouped_tile(gpu: Gpu, height: int, K: int, aligned: bool) -> GroupedTile:
    m = max(height, 16)
    if not aligned or K % 16:
        return GroupedTile(m, 32, 64, 3, 8 if m == 128 else 4)
    if height <= 16:
        return GroupedTile(m, 64, 256, 3, 4)
    if gpu.capability == 90:
        return GroupedTile(m, 128, 128, 3, 4)
    return GroupedTile(m, 128, 64, 4, 4)


def choose_low_rank_tiles(
    gpu: Gpu, rows: int, K: int, rank: int, branches: int, gated: bool, itemsize: int
) -> tuple[FloatTile, int, FloatTile]:
    """The tile into the narrow middle, over how many blocks K is split there, and the tile for the way out."""
    width = max(triton.next_power_of_2(rank), 16)
    if rows <= DECODE_ROWS:
        return FloatTile(16, min(width, 32), 256, 2, 4), min(max(K // 1024, 1) * 2, 14), FloatTile(16, 128, 64, 1, 4)
    if rank <= 64:  # memory sets the time. Each block on the way out adds all splits, so many rows get none.
        splits = 4 if rows < 1024 and K >= 2048 else 1
        return FloatTile(16, width, 4096 // width, 4, 4), splits, FloatTile(32, 64, 64, 1, 4)
    narrow = widen = FloatTile(64, 64, 64, 4, 4)
    if gpu.capability == 90 and itemsize == 2:
        widen = FloatTile(128, 64, 64, 4, 8) if gated else FloatTile(64, 128, 64, 3, 4)
        # The smallest that covers the middle in one round.
        for narrow in (FloatTile(64, 64, 256, 3, 4), FloatTile(64, 128, 128, 4, 4), FloatTile(128, 128, 64, 4, 8)):
            if count_tiles(narrow, rows, rank) * branches <= gpu.multiprocessors:
                break
    return narrow._replace(n=min(narrow.n, width)), 1, widen


def choose_attention_tile(gpu: Gpu, length: int, size: int, itemsize: int) -> FloatTile:
    """Queries, keys, and keys past the last whole block. `length` is the mean segment's."""
    if itemsize == 4:
        return FloatTile(32, 32, 32, 1, 4)
    if gpu.capability == 90 and length >= 2048 and 64 < size <= 80:
        return FloatTile(128, 64, 16, 3, 4)
    # Never one stage: the assembler of Triton 3.6 then miscompiles the product with a split head's values.
    return FloatTile(64, 64, 16, 2 if length <= 128 or gpu.capability != 90 else 3, 4)


def choose_int8_attention_tile(gpu: Gpu, queries: int, sequences: int) -> AttentionTile:
    """`sequences` counts each head. While they leave multiprocessors idle, a block must be wide to finish early."""
    if queries > 16:
        return AttentionTile(64, 64, 3, 4)
    is_wide = gpu.capability == 90 and sequences <= gpu.multiprocessors
    return AttentionTile(16, 128, 3, 8, 1024) if is_wide else AttentionTile(16, 64, 4, 4)


def choose_packed_attention_tile(gpu: Gpu, is_decoding: bool, size: int, itemsize: int) -> AttentionTile:
    """Its queries are rows: a token has one for each query head that shares a KV head."""
    row_bytes = triton.next_power_of_2(size) * itemsize
    keys, stages = min(16384 // row_bytes, 32 if itemsize == 4 else 64), 3 if gpu.capability == 90 else 2
    if size > 256:
        return AttentionTile(64, 32, 2, 8) if gpu.capability == 90 else AttentionTile(16, 16, 2, 4)
    if is_decoding and itemsize == 2 and gpu.capability == 90:
        return AttentionTile(16, min(2 * keys, 128), stages, 4)
    if is_decoding or itemsize == 4:
        return AttentionTile(16, keys, stages, 4)
    return AttentionTile(64, keys, stages, 4)


def choose_query_rows(rows: int, size: int, itemsize: int, int8: bool) -> int:
    """Of a block that attends to the cache for several tokens. On codes, each takes two of the product's."""
    if size > 256:
        return 16
    return 64 if rows > 32 and size <= 128 and itemsize == 2 and not int8 else 32


def choose_delta_chunk(gpu: Gpu, itemsize: int, narrowest_head: int) -> int:
    """The tokens that the delta rule takes at once. 64 bring in wgmma, which Triton 3.6 gets wrong on narrow heads."""
    return 16 if itemsize == 4 else 64 if gpu.capability == 90 and narrowest_head >= 64 else 32
