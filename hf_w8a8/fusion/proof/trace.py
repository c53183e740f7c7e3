"""What a layer's code did on a probe."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

TOLERANCE = 3e-5  # relative, of float32 sums in another order
# Code of these alone is a polynomial, or has kinks that any input shows. So agreeing on random values settles it. A
# clamp, a soft cap or a decision by value may act only where no probe reaches.
_TRANSPARENT = frozenset(
    """get len size dim numel stride is_floating_point is_contiguous tolist to float type type_as contiguous clone
    getitem narrow view view_as reshape reshape_as flatten unflatten squeeze unsqueeze transpose permute movedim expand
    expand_as repeat repeat_interleave roll chunk split split_with_sizes unbind cat concat concatenate stack new_empty
    copy add radd iadd sub rsub isub neg mul rmul imul div truediv dropout silu gelu relu square sigmoid""".split()  # noqa: SIM905
)


class Event(NamedTuple):
    """A child has made `output` of `input`. `kind` is "linear", "leaf", "attention", "router", "experts" or "called".

    `more` is all that a router returns, or the index and the weights that experts get.
    """

    kind: str
    path: str
    input: torch.Tensor
    output: torch.Tensor
    more: Any = ()


class AttentionCall(NamedTuple):
    module: Any
    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    mask: Any
    options: dict[str, Any]

    @property
    def scaling(self) -> float:
        return self.options.get("scaling") or self.queries.shape[-1] ** -0.5

    def meaning(self) -> tuple[Any, ...]:
        """Equal for calls that ask for the same."""
        asked = self.options.get("is_causal")
        is_causal = getattr(self.module, "is_causal", True) if asked is None else asked
        options = {
            name: value
            for name, value in self.options.items()
            if name not in ("scaling", "is_causal") and not (isinstance(value, float | int | None) and not value)
        }
        matters = self.mask is None and self.queries.shape[2] > 1
        return self.queries * self.scaling, self.keys, self.values, self.mask, matters and bool(is_causal), options


@dataclass
class Trace:
    """`opaque` has the operations that are not transparent, by the leaf in which they ran or under "" for none.

    Only inference needs the `events`.
    """

    keeps_events: bool
    events: list[Event] = field(default_factory=list)
    attentions: list[AttentionCall] = field(default_factory=list)
    cached: list[tuple[torch.Tensor, torch.Tensor, int]] = field(default_factory=list)
    called: list[tuple[tuple[Any, ...], dict[str, Any]]] = field(default_factory=list)
    factors: list[float] = field(default_factory=list)
    opaque: dict[str, set[str]] = field(default_factory=dict)
    borrowed: list[Any] = field(default_factory=list)
    lent: dict[Any, Any] = field(default_factory=dict)
    inside: str | None = ""  # None within code of the probe itself
    result: Any = None

    @contextlib.contextmanager
    def within(self, path: str | None) -> Iterator[None]:
        outer, self.inside = self.inside, None if self.inside is None else path
        try:
            yield
        finally:
            self.inside = outer

    def note(self, kind: str, path: str, input: torch.Tensor, output: torch.Tensor, more: Any = ()) -> None:
        """Copies, since the layer may go on in place."""
        if self.keeps_events:
            with self.within(None):
                self.events.append(Event(kind, path, input.clone(), output.clone(), more))

    def attend(self, call: AttentionCall) -> torch.Tensor:
        """[batch, heads, tokens, size]. Any function of the three will do, as the calls themselves are compared."""
        with self.within(None):
            self.attentions.append(call)
            group = call.queries.shape[1] // call.keys.shape[1]
            keys, values = (each.repeat_interleave(group, 1) for each in (call.keys, call.values))
            scores = call.queries @ keys.mT * call.scaling
            out = scores / scores.square().mean(-1, keepdim=True).add(1).sqrt() @ values
            self.note("attention", "", call.queries, out)
            return out


class Watch(TorchFunctionMode):
    """Notes in a trace what the operations between a layer's children are.

    The code is told that its float32 values have the model's `dtype`, since some layers clamp in float16 alone.
    """

    def __init__(self, trace: Trace, dtype: torch.dtype) -> None:
        super().__init__()
        self._trace, self._dtype = trace, dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs = self._trace, kwargs or {}
        if trace.inside is not None:
            if func == torch.Tensor.dtype.__get__ and args[0].is_floating_point():  # type: ignore[attr-defined]
                return self._dtype
            args = [torch.float32 if each is self._dtype else each for each in args]
            kwargs = {name: torch.float32 if each is self._dtype else each for name, each in kwargs.items()}
            if func is F.scaled_dot_product_attention:  # some models go around transformers' registry
                return trace.attend(_direct_call(*args, **kwargs))
            name = getattr(func, "__name__", "").strip("_")
            if name not in _TRANSPARENT or (name == "tolist" and args[0].is_floating_point()):
                trace.opaque.setdefault(trace.inside, set()).add(name)
            elif name == "getitem" and _reaches_beyond(*args):
                trace.opaque.setdefault(trace.inside, set()).add("a slice that only long inputs would show")
            elif name.endswith(("mul", "div")) and not trace.inside:
                numbers = (each for each in args if isinstance(each, float | int) and each)
                trace.factors += (float(each) if name.endswith("mul") else 1 / each for each in numbers)
        return func(*args, **kwargs)


def _direct_call(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> AttentionCall:
    options = {"scaling": rest.get("scale") or query.shape[-1] ** -0.5, "dropout": dropout_p, "is_causal": is_causal}
    return AttentionCall(None, query, key, value, attn_mask, options)


def _reaches_beyond(tensor: torch.Tensor, index: Any) -> bool:
    """As a sliding window does, on a probe that is shorter."""
    items = [item for item in (index if isinstance(index, tuple) else (index,)) if item is not None]
    split = next((place for place, item in enumerate(items) if item is Ellipsis), len(items))
    pairs = *zip(items[:split], tensor.shape, strict=False), *zip(items[:split:-1], tensor.shape[::-1], strict=False)
    slices = ((item, size) for item, size in pairs if isinstance(item, slice))
    return any(isinstance(end, int) and abs(end) > size for item, size in slices for end in (item.start, item.stop))


def same(a: Any, b: Any) -> bool:
    """Tensors within rounding, and the containers and plain values around them."""
    if a is b:
        return True
    if torch.is_tensor(a) and torch.is_tensor(b):
        if a.shape != b.shape or a.dtype != b.dtype:
            return False
        return bool((a - b).norm() <= TOLERANCE * b.norm()) if a.is_floating_point() else torch.equal(a, b)
    if type(a) is not type(b):
        return False
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same(a[name], b[name]) for name in a)
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    return isinstance(a, float | int | str) and a == b


def same_rows(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether or not a layer has flattened its batch."""
    return a.numel() == b.numel() and same(a.reshape(b.shape), b)
