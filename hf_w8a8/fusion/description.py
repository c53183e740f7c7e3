"""What a layer computes, as a list of residual branches. Children are named by their paths in the layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class NormStep(NamedTuple):
    """`kind` is that of a `Norm`, or None for a module that is called as it is."""

    path: str
    kind: str | None


class Keywords(NamedTuple):
    """Which of the layer's arguments are handed on under their own names: those in `names`, or all but those."""

    names: frozenset[str] = frozenset()
    all_but: bool = False

    def of(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in arguments.items() if (name in self.names) != self.all_but}


class Attention(NamedTuple):
    """`options` are the constants that its function gets. `rope` is the `pairs` of a `Rope`.

    `qk_norms` span one head each, or with `across_heads` all of them.
    """

    module: str
    qkv: tuple[str, ...]
    out: str
    head_dim: int
    options: Mapping[str, Any]
    keywords: Keywords
    takes_mask: bool
    is_cached: bool
    rope: str | None = None
    interleaved: bool = False
    qk_norms: tuple[NormStep, ...] = ()
    across_heads: bool = False
    query_factor: float = 1.0


class Mlp(NamedTuple):
    """`activation` names a kernel's function, and `module` the child that computes it. One of them may be None.

    `inner` is a norm ahead of `down`.
    """

    up: tuple[str, ...]
    down: str
    gated: bool
    activation: str | None
    module: str | None
    inner: NormStep | None = None


class Mixture(NamedTuple):
    """The router takes the `top_k` largest shares of a softmax, which sum to one unless `norm_topk_prob` is False."""

    router: str
    experts: str


class Value(NamedTuple):
    """Where a value comes from: a branch's "input", the "stream", an "argument" of the layer, or a "constant".

    An argument's `key` is its name and its default. In the layer's result, "extras" are a slice of a called body's.
    """

    source: str
    key: Any = None


class Called(NamedTuple):
    """A body that we do not know. It gives a tensor, or a tuple of `arity` values that begins with one."""

    module: str
    arity: int | None
    args: tuple[Value, ...]
    kwargs: Mapping[str, Value]
    keywords: Keywords


class Branch(NamedTuple):
    """stream = stream_factor * stream + factor * after(body(before(stream))). A factor is a number or a tensor's path.

    A `parallel` branch reads the stream as the branch before it did. With `post_norm`, the stream itself goes through
    `before`, which so follows the sum before it. A body that `replaces` the stream has done the addition itself.
    """

    before: NormStep | None
    body: Attention | Mlp | Mixture | Called
    after: NormStep | None = None
    factor: float | str | None = None
    stream_factor: float | str | None = None
    parallel: bool = False
    post_norm: bool = False
    replaces: bool = False


class Description(NamedTuple):
    """The layer returns the stream after `last_norm` and `last_factor`: alone, or in a tuple ahead of the `extras`."""

    branches: tuple[Branch, ...]
    last_norm: NormStep | None = None
    last_factor: float | str | None = None
    extras: tuple[Value, ...] | None = None

    @property
    def called(self) -> Called | None:
        """There is one at most."""
        return next((branch.body for branch in self.branches if isinstance(branch.body, Called)), None)
