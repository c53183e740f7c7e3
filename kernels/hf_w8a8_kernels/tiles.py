"""Which kernel and tile serve a shape: pure functions, so nothing is tuned at run time.

The rule's numbers were fitted on Hopper GPUs, also while they imitated sm_80.
"""

import functools
from typing import NamedTuple

import triton

from hf_w8a8_kernels.architectures import Kind, Tile, architecture_of
from hf_w8a8_kernels.launch.program import Gpu

STREAMED_ROWS, DECODE_ROWS = 8, 64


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


class Cluster(NamedTuple):
    """The blocks that share one KV head."""

    blocks: int
    warps: int
    tokens: int  # the most for which it is the faster way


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
def has_nvrtc(capability: int) -> bool:
    """The kernels in CUDA C++ need it. torch's wheels for CUDA bring it along."""
    try:
        from cuda.bindings import nvrtc

        return nvrtc.nvrtcVersion()[1] >= 12 and capability in nvrtc.nvrtcGetSupportedArchs()[1]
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
    if has_nvrtc(gpu.capability):
        if _can_stream(gpu, M, K):
            return choose_streaming_tile(gpu, M, N, K)
        kind = Kind.WARP_SPECIALIZED if gpu.capability == 90 and M > DECODE_ROWS else Kind.MMA
        if M <= DECODE_ROWS or (gpu.capability != 100 and (whole_boxes or kind is Kind.MMA)):
            return cheapest(
                gpu, [tile for tile in architecture_of(gpu.capability).tiles if tile.kind is kind], M, N, gated
            )
    if M <= DECODE_ROWS:
        m, n = 16 if M <= 16 else 64, 32 if N <= 32 * gpu.multiprocessors else 64
        return Tile(Kind.PORTABLE, m, n, 256 if m == 16 else 128, 4)
    large = Tile(Kind.PORTABLE, 128, 128, 64, 4)
    return large if count_tiles(large, M, N) >= gpu.multiprocessors else Tile(Kind.PORTABLE, 64, 64, 128, 5)


def cheapest(gpu: Gpu, tiles: list[Tile], M: int, N: int, gated: bool = False) -> Tile:
    """By the time of the busiest multiprocessor. It takes as long to load a code as to multiply 56."""

    def cost(tile: Tile) -> float:
        whole, rest = divmod(count_tiles(tile, M, N), gpu.multiprocessors)
        is_cut = _is_hoppers_largest(tile) and 2 * rest <= gpu.multiprocessors  # into strips
        loads, rounds = tile.m + tile.n, whole + (rest > 0) * (0.6 if is_cut and whole else 1)
        # Over many rounds, the card's power and L2 favour tall tiles and pairs.
        rounds *= 0.94 if tile.pair == 2 and whole > 1 else 1.3 if tile.m == 64 < M and whole > 3 else 1
        return rounds * (max(tile.m * tile.n, 56 * loads) + 4 * loads)

    return min((tile for tile in tiles if tile.can_gate or not gated), key=cost)


def _is_hoppers_largest(tile: Tile) -> bool:
    return tile.kind is Kind.WARP_SPECIALIZED and tile.n == 256 and tile.m == 128


def streaming_bytes(stages: int, M: int, K: int) -> int:
    """Of shared memory: the ring, and each row's sums and codes."""
    return stages * 16384 + 2496 + M * (1024 + K + -K % 1024 + 64)


def _can_stream(gpu: Gpu, M: int, K: int) -> bool:
    return M <= STREAMED_ROWS and M * K <= 2**16 and streaming_bytes(4, M, K) <= gpu.shared_bytes


def choose_streaming_tile(gpu: Gpu, M: int, N: int, K: int, rounds: bool = False) -> Tile:
    """A long ring pays where it fills during the kernels before. One that `rounds` follows another GEMM at once."""
    stages, in_flight = ((10, 3) if rounds else (8, 2)) if N * K >= 2**24 else (4, 1 if rounds else 2)
    is_long = gpu.overlaps_launches and streaming_bytes(stages, M, K) <= gpu.shared_bytes
    return Tile(Kind.STREAMING, STREAMED_ROWS, 16, 1024, stages if is_long else 4, in_flight=in_flight)


def choose_experts_tile(gpu: Gpu, pairs: int, K: int) -> Tile | None:
    """None where the grouped GEMM is faster. The rings of both projections fit beside each other."""
    stages = 6 if gpu.shared_bytes > 200 * 1024 else 4
    streams = 0 < pairs <= 16 and streaming_bytes(stages, 1, K) <= gpu.shared_bytes
    return Tile(Kind.STREAMING, STREAMED_ROWS, 16, 1024, stages, in_flight=2) if streams else None


def holds_row(gpu: Gpu, K: int, itemsize: int, has_weights: bool) -> bool:
    """Whether a block can hold one float row in registers, with the weights of its norm and its divisor."""
    fits = itemsize == 2 and K % 8 == 0 and 0 < K <= (8192 if has_weights else 16384)
    return fits and has_nvrtc(gpu.capability)


def choose_row_shape(gpu: Gpu, M: int, K: int) -> tuple[int, int]:
    """The warps for a row, and the runs of 256 values for each. Few rows are spread widely, to finish early."""
    runs = -(-K // 256)
    warps = -(-runs // (-(-runs // 16) if M <= gpu.multiprocessors else 4))
    return warps, -(-runs // warps)


def rows_in_whole_rounds(gpu: Gpu, tile: Tile, M: int, N: int, K: int) -> int:
    """Less than M where a last round would leave half of the GPU idle: its rows then get a launch of smaller tiles."""
    rounds = -(-count_tiles(tile, M, N) // gpu.multiprocessors)
    if not _is_hoppers_largest(tile) or rounds not in (3, 4) or K < 4096 or N > 8192:
        return M  # elsewhere it saves nothing, or costs
    rows = (rounds - 1) * gpu.multiprocessors // count_tiles(tile, 1, N) * tile.m * tile.pair
    rest = choose_tile(gpu, M - rows, N, K, True)
    return (
        rows
        if rows and count_tiles(rest, M - rows, N) <= gpu.multiprocessors and 2 * rest.m * rest.n <= tile.m * tile.n
        else M
    )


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


def choose_encoder_tile(gpu: Gpu, length: int, size: int, itemsize: int, has_mask: bool = False) -> AttentionTile:
    """`length` is the mean sequence's."""
    if itemsize == 4:
        return AttentionTile(32, 32, 1, 4)
    if gpu.capability == 90 and length >= 2048 and 64 < size <= 80 and not has_mask:
        return AttentionTile(128, 64, 3, 4)
    # Never one stage: the assembler of Triton 3.6 then miscompiles the product with a split head's values.
    return AttentionTile(64, 64, 2 if length <= 128 or gpu.capability != 90 else 3, 4)


def choose_decode_tile(
    gpu: Gpu, row_bytes: int, size: int, itemsize: int, rows: int, is_latent: bool, is_split: bool
) -> AttentionTile:
    """`rows` is 0 for one token. A batch that fills the GPU unsplit needs more loads in flight."""
    tokens = min(max(16384 // row_bytes, 16 if is_latent else 1), 32 if itemsize == 4 else 64 if rows else 128)
    is_deep = not (is_split or rows or size > 256) and gpu.shared_bytes > 200 * 1024
    return AttentionTile(rows, tokens, 4 if is_deep else 3 if gpu.shared_bytes > 2**17 else 2, 4 if size <= 256 else 8)


def choose_cluster(gpu: Gpu, all_heads: int, size: int, itemsize: int) -> Cluster | None:
    """For a step's attention on Hopper. `all_heads` counts the KV heads of the whole batch.

    A cluster lies in one part of the GPU, which gets only some of the bandwidth. So a long cache is split more widely.
    """
    # A cut-down chip may have no part with 16 multiprocessors.
    blocks = min(1 << (gpu.multiprocessors // all_heads).bit_length() >> 1, 16 if gpu.multiprocessors >= 128 else 8)
    if gpu.capability != 90 or not has_nvrtc(90) or blocks < 4 or size not in (64, 128) or itemsize != 2:
        return None
    # With three warps, two blocks fit beside a GEMM's.
    return Cluster(blocks, 3 if blocks == 16 and all_heads > 4 else 4, 32768 // max(all_heads, 4))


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
    if gpu.capability != 90 and size <= 128:  # on `mma.sync`, each warp must reuse the keys that it fetches
        return AttentionTile(128, 32, 3, 4)
    return AttentionTile(64, keys, stages, 4)


def choose_query_rows(rows: int, size: int, itemsize: int, int8: bool) -> int:
    """Of a block that attends to the cache for several tokens. On codes, each takes two of the product's."""
    if size > 256:
        return 16
    return 64 if rows > 32 and size <= 128 and itemsize == 2 and not int8 else 32


def choose_delta_chunk(gpu: Gpu, itemsize: int, narrowest_head: int) -> int:
    """The tokens that the delta rule takes at once. 64 bring in wgmma, which Triton 3.6 gets wrong on narrow heads."""
    return 16 if itemsize == 4 else 64 if gpu.capability == 90 and narrowest_head >= 64 else 32
