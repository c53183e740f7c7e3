"""Infers how a layer's bodies and norms are joined, by trying the few ways there are against the values in a trace."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import Branch, Called, Description, NormStep, Value
from hf_w8a8.fusion.proof.bodies import Body, Observed, split
from hf_w8a8.fusion.proof.leaves import norm_step
from hf_w8a8.fusion.proof.trace import same_rows

_PLAIN = bool, int, float, str, type(None)


def infer(observed: Observed) -> Description:
    """A guess, until it is proved on other values."""
    x = observed.arguments[observed.twin.signature.names[0]]
    search = _Search(observed)
    if (description := next(search.descriptions(search.bodies, x, None), None)) is None:
        raise Unfusable("it is no sum of residual branches")
    return description


class _Search:
    def __init__(self, observed: Observed) -> None:
        self._observed, (twin, _, trace) = observed, observed
        self.bodies, self._leaves = split(observed)
        self._result = trace.result[0] if isinstance(trace.result, tuple) else trace.result
        if not torch.is_tensor(self._result):
            raise Unfusable("its result is no tensor")
        self._factors: dict[Any, Any] = {None: 1} | {factor: factor for factor in trace.factors}
        self._factors |= {
            f"{path}.{name}".removeprefix("."): vector
            for path, child in twin.children.items()
            if child._modules
            for name, vector in (child._parameters | child._buffers).items()
            if vector is not None and vector.shape in ((twin.form.width,), (1,)) and not vector.is_meta
        }

    def descriptions(
        self, bodies: list[Body], stream: torch.Tensor, previous: torch.Tensor | None
    ) -> Iterator[Description]:
        """Of the rest of the layer, from a `stream`. The branch before has read the `previous` one."""
        if not bodies:
            for (last_norm, result), (factor, value) in product(self._norms_of(stream), self._factors.items()):
                if same_rows(value * result, self._result):
                    yield Description((), last_norm, factor, self._extras())
            return
        body = bodies[0]
        if body.input.numel() != stream.numel() or body.output.numel() != stream.numel():
            return
        for source in (stream,) if previous is None else (stream, previous):
            for before, x in self._norms_of(source):
                if not same_rows(x, body.input):
                    continue
                for post_norm in (False, True) if before and source is stream else (False,):
                    start = x if post_norm else stream
                    description = body.description or self._called(x, start)
                    for branch, total in self._sums(Branch(before, description), body, start):
                        branch = branch._replace(parallel=source is not stream, post_norm=post_norm)
                        for rest in self.descriptions(bodies[1:], total, source):
                            yield rest._replace(branches=(branch, *rest.branches))

    def _sums(self, branch: Branch, body: Body, stream: torch.Tensor) -> Iterator[tuple[Branch, torch.Tensor]]:
        out = body.output.reshape(stream.shape)
        for kept, (after, added), factor in product(self._factors, self._norms_of(out), self._factors):
            total = self._factors[kept] * stream + self._factors[factor] * added
            yield branch._replace(after=after, factor=factor, stream_factor=kept), total
        if body.description is None or len(self.bodies) == 1:
            yield branch._replace(replaces=True), out

    def _norms_of(self, x: torch.Tensor) -> Iterator[tuple[NormStep | None, torch.Tensor]]:
        """Nothing, and each leaf that was given `x`."""
        yield None, x
        for leaf in self._leaves:
            if same_rows(leaf.input, x):
                yield norm_step(self._observed.twin, leaf.path), leaf.output.reshape(x.shape)

    def _called(self, x: torch.Tensor, stream: torch.Tensor) -> Called:
        twin, arguments, trace = self._observed
        (args, kwargs), *_ = trace.called

        def source_of(value: Any) -> Value:
            for source, known in (("input", x), ("stream", stream)):
                if torch.is_tensor(value) and value.shape == known.shape and same_rows(value, known):
                    return Value(source)
            return self._value(value)

        # The layer's own parameters are handed on even where the call leaves them out.
        keywords = self._observed.keywords({name: kwargs[name] for name in kwargs.keys() - set(twin.signature.names)})
        named = {name: source_of(value) for name, value in kwargs.items() if name not in keywords.of(arguments)}
        return Called(twin.called or "", twin.arity, tuple(map(source_of, args)), named, keywords)

    def _value(self, value: Any) -> Value:
        twin, arguments, _ = self._observed
        for name, argument in arguments.items():
            if value is argument and value is not None:
                return Value("argument", (name, twin.signature.defaults.get(name)))
        if not isinstance(value, _PLAIN):
            raise Unfusable("it hands on a value that we cannot follow")
        return Value("constant", value)

    def _extras(self) -> tuple[Value, ...] | None:
        twin, _, trace = self._observed
        if not isinstance(trace.result, tuple):
            return None
        given = (twin.children[twin.called].extras if twin.called else None) or ()
        places = {id(marker): place for place, marker in enumerate(given, 1)}
        if given and [id(each) for each in trace.result[1:]] == list(places):  # however many the real body gives
            return (Value("extras", slice(1, None)),)
        return tuple(
            Value("extras", slice(place, place + 1)) if (place := places.get(id(each))) else self._value(each)
            for each in trace.result[1:]
        )
