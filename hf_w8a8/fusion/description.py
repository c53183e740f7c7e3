"""What a layer computes, as a list of residual branches. Children are named by their paths in the layer."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from hf_w8a8_kernels.operands import Routing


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

    `qk_norms` span one head each, or with `across_heads` all of them. `gated` and `value_norm` are as in `HeadLayout`.
    With two layers in `qkv`, the keys serve as values too. One that `borrows` has only queries, and takes the keys and
    values that another layer `lends` under the same name. `sinks` is a tensor's path.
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
    gated: bool = False
    value_norm: str | None = None
    borrows: str | int | None = None
    lends: str | int | None = None
    sinks: str | None = None


class Latent(NamedTuple):
    """Latent attention. `attention.qkv` makes the queries or their low rank, and the latent with the rotated key.

    `to_queries` follows the `query_norm`, and `to_heads` expands the latent. `growth` is the end of a `Growth`.
    """

    attention: Attention
    query_norm: NormStep | None
    to_queries: str | None
    latent_norm: NormStep
    to_heads: str
    growth: tuple[float, int] | None = None


class Delta(NamedTuple):
    """The gated delta rule. Its four `inputs` make q/k/v, gates, rates and decays. Two make them for each key head.

    Without kernels the module is `called`, since it works in chunks and our definition token by token.
    """

    called: "Called"
    inputs: tuple[str, ...]
    out: str


class Mlp(NamedTuple):
    """`activation` names a kernel's function, and `module` the child that computes it. One of them may be None.

    `inner` is a norm ahead of `down`. With `per_layer`, the activation multiplies the layer's own input for each token.
    """

    up: tuple[str, ...]
    down: str
    gated: bool
    activation: str | None
    module: str | None
    inner: NormStep | None = None
    per_layer: bool = False


class Router(NamedTuple):
    """The index and the weights are at these `places` of its result. Without a `routing`, it is called as it is.

    `correction` names its tensor that is added to the scores for the choice.
    """

    module: str
    places: tuple[int, int]
    routing: Routing | None = None
    correction: str | None = None
    in_float32: bool = False


class Mixture(NamedTuple):
    """Routed experts, plus a `shared` MLP times the sigmoid of its `shared_gate`. Each may have its own two norms."""

    router: Router
    experts: str
    shared: Mlp | None = None
    shared_gate: str | None = None
    norms: tuple[NormStep | None, NormStep | None] = (None, None)
    shared_norms: tuple[NormStep | None, NormStep | None] = (None, None)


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


Body = Attention | Latent | Delta | Mlp | Mixture | Called


class Branch(NamedTuple):
    """stream = stream_factor * stream + factor * after(body(before(stream))). A factor is a number or a tensor's path.

    A `parallel` branch reads the stream as the branch before it did. With `post_norm`, the stream itself goes through
    `before`, which so follows the sum before it. A body that `replaces` the stream has done the addition itself,
    or is an attention or an MLP whose layer does it.
    """

    before: NormStep | None
    body: Body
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
