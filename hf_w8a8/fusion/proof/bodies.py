"""Infers the bodies of a layer's branches from a trace of its own code."""

import contextlib
from collections.abc import Iterator, Mapping
from itertools import permutations, product
from typing import Any, NamedTuple, cast

import torch

from hf_w8a8.attention.problem import SINKS
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.arguments import ANGLES, BOUNDS, MASK, PER_LAYER
from hf_w8a8.fusion.attention import bind_attention
from hf_w8a8.fusion.description import Attention, Called, Delta, Keywords, Latent, Mixture, Mlp, Router, Value
from hf_w8a8.fusion.latent import bind_latent
from hf_w8a8.fusion.proof.leaves import activation_kind, is_bare_rms_norm, norm_step
from hf_w8a8.fusion.proof.routers import router_of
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
        sinks, held = options.get(SINKS), self.twin.children[module]._parameters.items()
        path = next((f"{module}.{name}" for name, each in held if sinks is not None and each is sinks), None)
        if path:
            del options[SINKS]
        seen = call.queries.shape[-1], options, keywords, call.mask is not None, bool(self.trace.cached)
        borrows, lends = next(iter(self.trace.borrowed), None), next(iter(self.trace.lent), None)
        return Attention(module, qkv, out, *seen, borrows=borrows, lends=lends, sinks=path)

    def router(self, path: str, experts: str) -> Router:
        events = {(each.kind, each.path): each for each in self.trace.events}
        if not events.keys() >= {("router", path), ("experts", experts)}:
            raise Unfusable(f"it does not call {path} and INT8 {experts}")
        return router_of(self.twin, self.trace, events["router", path], events["experts", experts])

    def gives(self, body: Any, x: torch.Tensor, expected: torch.Tensor) -> bool:
        """Whether a bound body makes that input of its last projection."""
        self.twin.new_trace()
        given = body.for_call(x, self.arguments, self.arguments.get(self.twin.signature.cache), False)
        return same_rows(body.middle(body.start(body.first.quantize(x), None), given)[0], expected)


class Body(NamedTuple):
    """`description` is None for the body that is called."""

    description: Attention | Latent | Delta | Mlp | Mixture | None
    input: torch.Tensor
    output: torch.Tensor


def split(observed: Observed) -> tuple[list[Body], list[Event]]:
    """The bodies in their order, and the leaves between them.

    A body starts with the linear layers that read one tensor, and ends with the next linear layer. Those of
    more parts are known by their module.
    """
    bodies, leaves = [], []
    inside: list[Event] = []
    for event in _with_whole_bodies(observed):
        if isinstance(event, Body):
            bodies.append(event)
        elif event.kind == "called" and not inside:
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
    is_one_mixer = len(bodies) == len(leaves) == 1  # as Nemotron-H's, whose norm is worth a kernel
    if inside or not (is_one_mixer or any(body.description for body in bodies)):
        raise Unfusable("it has no attention or MLP that we know")
    return bodies, leaves


def _with_whole_bodies(observed: Observed) -> list[Any]:
    """The events, with a `Body` in place of each run that belongs to latent attention, the delta rule or a mixture."""
    events: list[Any] = list(observed.trace.events)
    for path, child in observed.twin.children.items():
        if hasattr(child, "kv_b_proj") or path == observed.twin.signature.delta or "experts" in child._modules:
            prefix, infer = (
                f"{path}.".lstrip("."),
                _latent if hasattr(child, "kv_b_proj") else _mixture if "experts" in child._modules else _delta,
            )
            places = [
                place for place, each in enumerate(events) if isinstance(each, Event) and each.path.startswith(prefix)
            ]
            if places := places if path else _of_a_bare_mixture(events):
                run = slice(places[0], places[-1] + 1)
                events[run] = [infer(observed, path, events[run])]
    return events


def _of_a_bare_mixture(events: list[Any]) -> list[int]:
    """Where the layer itself holds the experts: from the first to read what the router does, to their norm."""
    kinds = {each.kind: each for each in events if isinstance(each, Event)}
    if not kinds.keys() >= {"router", "experts"}:
        return []
    ends = kinds["router"].input, kinds["experts"].output
    return [
        place
        for place, each in enumerate(events)
        if each is kinds["experts"] or any(same_rows(each.input, end) for end in ends)
    ]


def _mixture(observed: Observed, path: str, events: list[Event]) -> Body:
    kinds = {kind: [each for each in events if each.kind == kind] for kind in ("router", "experts", "linear", "leaf")}
    if len(kinds["router"]) != 1 or len(kinds["experts"]) != 1:
        raise Unfusable(f"we do not know how {path or 'it'} chooses its experts")
    (router,), (experts,), linears, leaves = kinds.values()

    def norms_around(first: Event, last: Event) -> tuple[Any, torch.Tensor]:
        before = next((leaf for leaf in leaves if same_rows(leaf.output, first.input)), None)
        after = next((leaf for leaf in leaves if same_rows(leaf.input, last.output)), None)
        leaves[:] = (leaf for leaf in leaves if leaf is not before and leaf is not after)
        steps = tuple(leaf and norm_step(observed.twin, leaf.path) for leaf in (before, after))
        return steps, (after or last).output.flatten(0, -2)

    norms, out = norms_around(experts, experts)
    mixture = Mixture(observed.router(router.path, experts.path), experts.path, norms=norms)
    gate = next((each for each in linears if each.output.shape[-1] == 1), None)
    if linears := [each for each in linears if each is not gate]:
        norms, added = norms_around(linears[0], linears[-1])
        if len(linears) < 2 or (shared := next(_mlp(observed, linears[:-1], leaves, linears[-1]), None)) is None:
            raise Unfusable(f"we do not know what it computes ahead of {linears[-1].path}")
        mixture = mixture._replace(shared=shared, shared_gate=gate and gate.path, shared_norms=norms)
        out = out + (added if gate is None else gate.output.flatten(0, -2).sigmoid() * added)
    return Body(mixture, router.input, out)


def _delta(observed: Observed, path: str, events: list[Event]) -> Body:
    *readers, out = (each for each in events if each.kind == "linear")
    signature = observed.twin.signature
    args = Value("input"), Value("argument", (signature.cache, None)), Value("argument", (MASK, None))
    called = Called(path, None, args, {}, Keywords(frozenset({*signature.names, signature.cache, MASK}), True))
    return Body(Delta(called, tuple(reader.path for reader in readers), out.path), readers[0].input, out.output)


def _latent(observed: Observed, path: str, events: list[Event]) -> Body:
    twin, module, out = observed.twin, observed.twin.children[path], events[-1]
    has_rank, x = module._modules.get("q_b_proj") is not None, events[0].input
    qkv = f"{path}.{'q_a_proj' if has_rank else 'q_proj'}", f"{path}.kv_a_proj_with_mqa"
    query_norm, to_queries = (
        (norm_step(twin, f"{path}.q_a_layernorm"), f"{path}.q_b_proj") if has_rank else (None, None)
    )
    plain = Latent(
        observed.attention(path, qkv, out.path),
        query_norm,
        to_queries,
        norm_step(twin, f"{path}.kv_a_layernorm"),
        f"{path}.kv_b_proj",
    )
    rope = getattr(module.config, "rope_parameters", None) or {}
    growth = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    for pairs, grows in product(("halves", "neighbours_compact"), (False, True) if all(growth) else (False,)):
        latent = plain._replace(
            attention=plain.attention._replace(rope=pairs), growth=cast(Any, growth) if grows else None
        )
        if twin.form.rope_dim and observed.gives(bind_latent(twin.parts(), latent), x, out.input):
            return Body(latent, x, out.output)
    raise Unfusable(f"we do not know what it computes ahead of {out.path}")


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
        mlp, result = (
            Mlp(tuple(reader.path for reader in order), down.path, gated, kind, module, inner),
            activate(h, function, gated),
        )
        if same_rows(result, activated):
            yield mlp
        elif (
            twin.form.per_layer == h.shape[-1]
            and not inner
            and same_rows(result * observed.arguments[PER_LAYER], activated)
        ):
            yield mlp._replace(per_layer=True)


def _attention(observed: Observed, readers: list[Event], leaves: list[Event], out: Event) -> Iterator[Attention]:
    twin, _, trace = observed
    if len(readers) > 3 or len(leaves) > 3:
        return
    parent = readers[0].path.rpartition(".")[0]
    module = next((path for path, child in twin.children.items() if child is trace.attentions[0].module), parent)
    plain, x = observed.attention(module, (), out.path), readers[0].input
    across_heads = any(leaf.input.shape[-1] != plain.head_dim for leaf in leaves)
    value_norm = leaves[2].path if len(leaves) == 3 else None
    if value_norm and not is_bare_rms_norm(twin, value_norm, plain.head_dim):
        return
    is_gated = len(readers) > 1 and any(reader.output.shape[-1] == 2 * out.input.shape[-1] for reader in readers)
    plain = plain._replace(gated=is_gated, value_norm=value_norm)
    choices = product(
        permutations(reader.path for reader in readers),
        permutations([norm_step(twin, leaf.path) for leaf in leaves[:2]]),
        (None, *ROPE_PAIRS) if twin.form.rope_dim else (None,),
        (False, True) if len(readers) == 1 else (False,),
        dict.fromkeys([1.0, *trace.factors]),
    )
    for qkv, norms, rope, interleaved, factor in choices:
        attention = plain._replace(
            qkv=qkv, qk_norms=norms, across_heads=across_heads, rope=rope, interleaved=interleaved, query_factor=factor
        )
        with contextlib.suppress(Unfusable):
            if observed.gives(bind_attention(twin.parts(), attention, twin.form.axes == 2), x, out.input):
                yield attention
