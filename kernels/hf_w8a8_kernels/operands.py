"""What the kernels and their torch definitions take and give. Importing it needs no Triton."""

import enum
from typing import NamedTuple

import torch


class Quantized(NamedTuple):
    """Rows of int8 `codes` [..., K] with float32 `scales` [..., 1], or one scale [1] for all.

    `floats` are the rows as they were, where a low-rank branch, a router or a float layer reads them too.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    floats: torch.Tensor | None = None


class Weights(NamedTuple):
    """One layer's int8 `codes` [N, K], float32 `scales` [N, 1] and `bias` [N]. A stack of experts has one more axis."""

    codes: torch.Tensor
    scales: torch.Tensor
    bias: torch.Tensor | None


class LowRank(NamedTuple):
    """Adds `scaling * x @ down.T @ up.T` to a projection's outputs, from the `first` on."""

    down: torch.Tensor
    up: torch.Tensor
    scaling: float
    first: int = 0


class Norm(NamedTuple):
    """`kind` is "layer", "rms", or "rms_plus_one", which multiplies by one plus its weight."""

    kind: str
    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float


class Rope(NamedTuple):
    """`cos` and `sin` are [batch or 1, tokens, channels], for that many of each head's first channels.

    `pairs` says which channels rotate together: "halves" pairs the first half with the second, and "neighbours" each
    even one with the next. Both have an angle for each channel. With "neighbours_compact", pair i takes angle i.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    pairs: str = "halves"


class HeadLayout(NamedTuple):
    """A merged projection has all queries, keys and values in turn or, if `interleaved`, those of each GQA group."""

    heads: int
    kv_heads: int
    interleaved: bool = False


class CacheRef(NamedTuple):
    """Where kernels find one layer's KV cache: four addresses, the buffers' capacity and the first free slot.

    If `table` is not 0, the others are. It is then the address of a row of int64 `Column`s, which the kernel reads as
    it runs. That lets one CUDA graph serve any cache.
    """

    table: int = 0
    keys: int = 0
    values: int = 0
    scales: int = 0
    key_affine: int = 0
    capacity: int = 0
    slot: int = 0


class MaskRef(NamedTuple):
    """The address of the first sequence's entry for slot 0, and the stride between sequences.

    A bool mask hides slots, and a float one is added. The default hides none.
    """

    dtype: torch.dtype = torch.bool
    address: int = 0
    stride: int = 0


class Packing(NamedTuple):
    """Sequences that lie end to end between int32 `bounds`. In their cache, each is padded on the left to `width`."""

    bounds: torch.Tensor
    width: int


class Sampling(NamedTuple):
    """As transformers applies them, in this order."""

    temperature: float
    top_k: int
    top_p: float = 1.0
    min_p: float = 0.0


class Column(enum.IntEnum):
    """Of a table's row: a `CacheRef`, a bool `MaskRef`, and the sequence's length."""

    KEYS = 0
    VALUES = 1
    SCALES = 2
    KEY_AFFINE = 3
    CAPACITY = 4
    SLOT = 5
    MASK_ADDRESS = 6
    MASK_STRIDE = 7
    LENGTH = 8
