"""What the kernels and their torch definitions take and give. Importing it needs no Triton."""

import enum
import math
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


class Unrounded(NamedTuple):
    """One row of `floats`. It stands for its `Quantized` after the `norm`, the `divisor` and the rotation."""

    floats: torch.Tensor
    norm: Norm | None
    divisor: torch.Tensor | None


class Rope(NamedTuple):
    """`cos` and `sin` are [batch or 1, tokens, channels], for that many of each head's first channels.

    `pairs` says which channels rotate together: "halves" pairs the first half with the second, and "neighbours" each
    even one with the next. "quarters" does as "halves" in each half, for two axes. All have an angle for each channel.
    With "neighbours_compact", pair i takes angle i. So it does with "halves_compact", which has half as many angles.
    """

    cos: torch.Tensor
    sin: torch.Tensor
    pairs: str = "halves"

    @property
    def channels(self) -> int:
        return self.cos.shape[-1] * (2 if self.pairs == "halves_compact" else 1)


class HeadLayout(NamedTuple):
    """A merged projection has all queries, keys and values in turn or, if `interleaved`, those of each GQA group.

    If `gated`, a head's gate follows its query. With one of the `kv_parts` the keys serve as values too, and with none
    there are only queries. With a `value_eps`, values go through an RMS norm that has no weight.
    """

    heads: int
    kv_heads: int
    interleaved: bool = False
    gated: bool = False
    kv_parts: int = 2
    value_eps: float | None = None

    @property
    def stored(self) -> int:
        """The heads in the projection."""
        return self.heads * (1 + self.gated) + self.kv_parts * self.kv_heads

    @property
    def computed(self) -> list[int]:
        """The heads of queries, of keys and, where they are normed, of values."""
        return [self.heads, *[self.kv_heads] * bool(self.kv_parts) * (1 + (self.value_eps is not None))]


class Fresh(NamedTuple):
    """One token's projection [batch, 1, width], with all that `queries_and_keys` would take for it.

    A cache that `is_short` may get another kernel. Both serve any length.
    """

    qkv: torch.Tensor
    layout: HeadLayout
    rope: Rope | None
    norms: tuple[Norm, Norm] | None
    is_short: bool = False


class Growth(NamedTuple):
    """Queries are multiplied by 1 + rate * log(1 + positions // period). `positions` are int64 [batch, tokens]."""

    positions: torch.Tensor
    rate: float
    period: int


class Expansion(NamedTuple):
    """The INT8 layer that makes each head's keys, `key_size` of them, and then its values from a latent."""

    codes: torch.Tensor
    scales: torch.Tensor
    rotate: bool
    divisor: torch.Tensor | None
    rank: int
    key_size: int


class ClampedGate(NamedTuple):
    """gpt-oss's: (up + 1) * gate * sigmoid(slope * gate), whose two inputs alternate and are cut off at `limit`."""

    slope: float
    limit: float


class Routing(NamedTuple):
    """Scores are a "softmax" or "sigmoid" of the logits. The `top_k` best experts get theirs as weights.

    Only the `top_groups` best of the `groups` may be chosen from. A group counts by the sum of its `group_best` scores,
    and the experts of the others count as `floor`. The weights are made to sum to one, and multiplied by `factor`.
    """

    top_k: int
    scores: str = "softmax"
    normalize: bool = True
    factor: float = 1.0
    groups: int = 1
    top_groups: int = 1
    group_best: int = 2
    floor: float = -math.inf


class DeltaInputs(NamedTuple):
    """The projections for the gated delta rule, each [batch, tokens, key heads, width], with even steps between tokens.

    A key head serves several value heads, whose `values` and `gates` lie side by side. Each has one of the `rates` at
    which it learns and one of the `decays`.
    """

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    gates: torch.Tensor
    rates: torch.Tensor
    decays: torch.Tensor


class DeltaRule(NamedTuple):
    """`taps` [channels, 1, width] convolve queries, keys and values. `log_decay` and `decay_bias` are [value heads]."""

    taps: torch.Tensor
    log_decay: torch.Tensor
    decay_bias: torch.Tensor
    norm: Norm


class States(NamedTuple):
    """The last inputs [batch, channels, width] and the float32 memory [batch, value heads, key size, value size].

    None stands for zeros. `mask` is bool [batch, tokens], and makes the inputs of the other tokens zero.
    """

    conv: torch.Tensor | None = None
    recurrent: torch.Tensor | None = None
    mask: torch.Tensor | None = None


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
    """Of a table's row: a `CacheRef`, a bool `MaskRef`, and the sequence's length.

    A recurrent layer's row begins with two pairs of a convolution's state and a recurrent one. A pass reads the first
    pair and writes the second, or with an odd `SLOT` the reverse. Its `CAPACITY` counts the tokens that are no padding.
    """

    KEYS = 0
    VALUES = 1
    SCALES = 2
    KEY_AFFINE = 3
    CAPACITY = 4
    SLOT = 5
    MASK_ADDRESS = 6
    MASK_STRIDE = 7
    LENGTH = 8
