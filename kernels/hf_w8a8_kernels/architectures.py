"""Each architecture's shared memory and its tiles for the INT8 GEMM. `benchmarks/tiles.py` searches for such rows."""

import enum
from typing import NamedTuple


class Kind(enum.Enum):
    PORTABLE = "portable"
    STREAMING = "streaming"
    MMA = "mma"
    WARP_SPECIALIZED = "warp_specialized"


class Tile(NamedTuple):
    kind: Kind
    m: int
    n: int
    k: int
    stages: int
    pair: int = 1  # 2 where the blocks of two tiles below each other share the loads of their weights
    slices: int = 1  # the warps that split K between them
    warp_m: int = 64
    in_flight: int = 0  # the stages that the streaming kernel asks for at once, while the kernels before it run

    @property
    def can_gate(self) -> bool:
        """Whether one thread holds a column of both halves."""
        least = {Kind.STREAMING: 16, Kind.MMA: 64, Kind.WARP_SPECIALIZED: 128}.get(self.kind)
        return least is not None and self.n % least == 0

    @property
    def shared_bytes(self) -> int:
        """The least that it needs."""
        ring = self.stages * (self.m + self.n) * self.k
        if self.kind is Kind.WARP_SPECIALIZED:
            return ring + 3072 + 128 * self.m
        return max(ring, 4 * (self.slices - 1) * self.m * self.n) + 8 * self.n


def mma(m: int, n: int, k: int, stages: int, slices: int = 1, warp_m: int = 64) -> Tile:
    return Tile(Kind.MMA, m, n, k, stages, 1, slices, min(warp_m, m))


def warp_specialized(m: int, n: int, k: int, stages: int, pair: int = 1) -> Tile:
    return Tile(Kind.WARP_SPECIALIZED, m, n, k, stages, pair)


class Architecture(NamedTuple):
    """`shared_bytes` is the most that one block can get."""

    shared_bytes: int
    tiles: tuple[Tile, ...]


# The rows for `mma.sync` began as vLLM's for CUTLASS, and were searched on a Hopper GPU that imitated sm_80.
_FEW_ROWS = (
    mma(16, 32, 256, 6, slices=4),
    mma(32, 32, 256, 6, slices=4),
    mma(32, 128, 128, 4, slices=2),
)
_MANY_ROWS = (
    mma(64, 128, 128, 4, slices=2),
    mma(128, 128, 64, 6),
    mma(128, 256, 64, 4),
)
_IN_99_KB = Architecture(
    99 * 1024,
    (
        *_FEW_ROWS,
        mma(64, 32, 256, 4, slices=2, warp_m=32),
        mma(64, 64, 128, 6, slices=2, warp_m=32),
        mma(128, 64, 128, 4, warp_m=32),
        *_MANY_ROWS,
    ),
)
_UP_TO_64_ROWS = (
    mma(16, 32, 512, 4, slices=4),
    mma(32, 32, 256, 6, slices=4),
    mma(32, 64, 256, 4, slices=4),
    mma(32, 128, 128, 4, slices=2),
    mma(64, 32, 256, 6, slices=2, warp_m=32),
    mma(64, 64, 256, 4, slices=2, warp_m=32),
    mma(64, 256, 128, 4, warp_m=32),
)
ARCHITECTURES = {
    80: Architecture(
        163 * 1024,
        (
            *_FEW_ROWS,
            mma(64, 32, 256, 6, slices=2, warp_m=32),
            mma(64, 64, 256, 4, slices=2, warp_m=32),
            mma(128, 64, 128, 6, slices=2),
            *_MANY_ROWS,
        ),
    ),
    86: _IN_99_KB,
    89: _IN_99_KB,
    90: Architecture(
        227 * 1024,
        (
            *_UP_TO_64_ROWS,
            warp_specialized(64, 64, 256, 6),
            warp_specialized(64, 128, 128, 8),
            warp_specialized(64, 192, 128, 6),
            warp_specialized(64, 256, 128, 5),
            warp_specialized(128, 128, 128, 6),
            warp_specialized(128, 192, 128, 5),
            warp_specialized(192, 128, 128, 5),
            warp_specialized(192, 192, 128, 4),
            warp_specialized(128, 256, 128, 4),
            warp_specialized(128, 256, 128, 4, pair=2),
        ),
    ),
    100: Architecture(227 * 1024, _UP_TO_64_ROWS),  # more go to Triton, which knows this one's own tensor cores
    120: _IN_99_KB,
}


def architecture_of(capability: int) -> Architecture:
    """One that has no row gets the smallest."""
    return ARCHITECTURES.get(capability, _IN_99_KB)
