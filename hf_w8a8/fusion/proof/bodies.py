"""Infers the bodies of a layer's branches from a trace of its own code."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import permutations, product
from typing import Any, NamedTuple

import torch

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.arguments import ANGLES, BOUNDS, MASK
from hf_w8a8.fusion.attention import bind_attention, inputs_for
from hf_w8a8.fusion.description import Attention, Keywords, Mlp
from hf_w8a8.fusion.proof.leaves import activation_kind, norm_step
from hf_w8a8.fusion.proof.trace import Event, Trace, same_rows
from hf_w8a8.fusion.proof.twin import MARKER, Twin
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS
from hf_w8a8.ops.blocks import ACTIVATIONS, ROPE_PAIRS, activate


class Observed(NamedTuple):
    """A layer's own code on one call."""

    twin: Twin
    arguments: dict[str, Any]
    trace: Trace

    def keywords(self, received: Mapping[str, Any]) -> Keywords:
        """By what a function has `received` of this call's arguments."""
        arguments, signature = self.arguments, self.twin.signature
        reached = {name for name in received.keys() & arguments if received[name] is arguments[name]}
        if MARKER not in reached:
            return Keywords(frozenset(reached))
        return Keywords(frozenset({*arguments, *signature.names, MASK, ANGLES, BOUNDS, IMAGE_TOKENS} - reached), True)

    def attention(self, module: str, qkv: tuple[str, ...], out: str) -> Attention:
        """All that the call of the attention function shows."""
        if not self.trace.attentions:
            raise Unfusable(f"{module} does not call an attention function")
        call = self.trace.attentions[0]
        keywords = self.keywords(call.options)
        options = {name: value for name, value in call.options.items() if name not in keywords.of(self.arguments)}
        if call.module is None:  # for a direct call of SDPA, it follows from the mask
            del options["is_causal"]
        options["scaling"] = call.scaling
        seen = call.queries.shape[-1], options, keywords, call.mask is not None, bool(self.trace.cached)
        return Attention(module, qkv, out, *seen)


class Body(NamedTuple):
    """`description` is None for the body that is called."""

    description: Attention | Mlp | None
    input: torch.Tensor
    output: torch.Tensor


def split(observed: Observed) -> tuple[list[Body], list[Event]]:
    """The bodies in their order, and the leaves between them.

    A body starts with the linear layers that read one tensor, and ends with the next linear layer.
    """
    bodies, leaves = [], []
    inside: list[Event] = []
    for event in observed.trace.events:
        if event.kind == "called" and not inside:
            bodies.append(Body(None, event.input, event.output))
        elif event.kind == "leaf" and not inside:
            leaves.append(event)
        elif event.kind == "linear" and inside and not same_rows(event.input, inside[0].input):
            infer = _attention if any(each.kind == "attention" for each in inside) else _mlp
            readers, inner = ([each for each in inside if each.kind == kind] for kind in ("linear", "leaf"))
            if (description := next(infer(observed, readers, inner, event), None)) is None:
                raise Unfusable(f"we do not know what it computes ahead of {event.path}")
            bodies.append(Body(description, inside[0].input, event.output))
            inside = []
        else:
            inside.append(event)
    if inside or not any(body.description for body in bodies):
        raise Unfusable("it has no attention or MLP that we know")
    return bodies, leaves


def _mlp(observed: Observed, readers: list[Event], leaves: list[Event], down: Event) -> Iterator[Mlp]:
    twin = observed.twin
    if len(leaves) > 2 or len(readers) > 2:
        return
    functions: list[tuple[str | None, str | None, Any]] = [(name, None, own) for name, own in ACTIVATIONS.items()]
    if leaves:
        functions = [(activation_kind(twin, leaf.path), leaf.path, twin.children[leaf.path]) for leaf in leaves[:1]]
    inner, activated = (norm_step(twin, leaves[1].path), leaves[1].input) if len(leaves) == 2 else (None, down.input)
    for order, (kind, module, function) in product(permutations(readers), functions):
        h = torch.cat([reader.output for reader in order], -1)
        gated = h.shape[-1] == 2 * down.input.shape[-1]
        if same_rows(activate(h, function, gated), activated):
            yield Mlp(tuple(reader.path for reader in order), down.path, gated, kind, module, inner)


def _attention(observed: Observed, readers: list[Event], leaves: list[Event], out: Event) -> Iterator[Attention]:
    twin, arguments, trace = observed
    if len(readers) not in (1, 3) or len(leaves) not in (0, 2):
        return
    parent = readers[0].path.rpartition(".")[0]
    module = next((path for path, child in twin.children.items() if child is trace.attentions[0].module), parent)
    plain, x = observed.attention(module, (), out.path), readers[0].input
    across_heads = any(leaf.input.shape[-1] != plain.head_dim for leaf in leaves)
    choices = product(
        permutations(reader.path for reader in readers),
        permutations([norm_step(twin, leaf.path) for leaf in leaves]),
        (None, *ROPE_PAIRS) if twin.form.rope_dim else (None,),
        (False, True) if len(readers) == 1 else (False,),
        dict.fromkeys([1.0, *trace.factors]),
    )
    for qkv, norms, rope, interleaved, factor in choices:
        attention = plain._replace(
            qkv=qkv, qk_norms=norms, across_heads=across_heads, rope=rope, interleaved=interleaved, query_factor=factor
        )
        twin.new_trace()
        with contextlib.suppress(Unfusable):
            body = bind_attention(twin.parts(), attention, twin.form.axes == 2)
            inputs = inputs_for(body, x, arguments, arguments.get(twin.signature.cache))
            if same_rows(body.middle(body.start(body.first.quantize(x), None), inputs).codes, out.input):
                yield attention
