"""Finds the description under which the fused layer does what a layer's own code does.

Both run on a twin of the layer. They must give the same result, cache the same keys and values, and ask the same of the
attention function, so that a window or a soft cap counts however short the probe is.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.attention.problem import BIAS, SINKS
from hf_w8a8.attention.stock import eager_function
from hf_w8a8.compat.private import disable_current_modes, why_missing
from hf_w8a8.fallback import Fallback, Unfusable, describe_error
from hf_w8a8.fusion.arguments import ANGLES, POSITIONS, Form, Signature
from hf_w8a8.fusion.description import Attention, Delta, Description, Latent, Mixture, Mlp, NormStep
from hf_w8a8.fusion.family import Family
from hf_w8a8.fusion.proof.bodies import Observed
from hf_w8a8.fusion.proof.declared import declared
from hf_w8a8.fusion.proof.inference import infer
from hf_w8a8.fusion.proof.leaves import norm_step
from hf_w8a8.fusion.proof.trace import AttentionCall, same
from hf_w8a8.fusion.proof.twin import MARKER, Twin
from hf_w8a8.fusion.settings import Settings
from hf_w8a8.layers.linear import CALIBRATED, is_linear

# What our attention kernels follow, and what no attention function reads but flash attention.
_OPTIONS = {"sliding_window", "softcap"}
_HANDED_ON = {POSITIONS, "use_cache", ANGLES, MARKER}
# Smooth functions, and those that only move values or make constants.
_OF_DELTA_RULE = frozenset(
    """conv1d softplus exp rsqrt pow mean sum cumsum matmul linalg_solve_triangular pad tensor_split setitem zeros
    zeros_like ones triu masked_fill""".split()  # noqa: SIM905
)
_OF_GROWTH = frozenset({"floor", "log"})
_RAISES = "a probe of it raises"
_ARITIES = (3, 2, None, 1)  # the longest first, which shows whether a layer hands on all that its body returns


class Proof(NamedTuple):
    """Without a `description`, `reason` says why there is none. `rounded_apart` is that of `Parts`.

    `cached` has the index of each layer of the cache that it writes, and the shapes of one sequence's two tensors.
    """

    description: Description | None
    reason: str
    settings: Settings
    rounded_apart: frozenset[str] = frozenset()
    cached: tuple[tuple[int, torch.Size, torch.Size], ...] = ()

    @property
    def called(self) -> str | None:
        return self.description.called.module if self.description and self.description.called else None


class Findings(dict[Hashable, Description | str]):
    """What the proofs of a model's layers have found, so that their like need not search again."""

    def __init__(self) -> None:
        self.forms: dict[Hashable, Form] = {}

    def __reduce__(self) -> Any:
        return Findings, ()


def prove(
    children: dict[str, Any], signature: Signature, form: Form, family: Family | None, findings: Findings
) -> Proof:
    return _apart(lambda: _Prover(children, signature, form, family).prove(findings))


def first_that_runs(children: dict[str, Any], signature: Signature, forms: list[Form], findings: Findings) -> Form:
    """Of the forms that a layer may be called in. If its code raises for all of them, the first."""

    def run(form: Form) -> None:
        twin = Twin(children[""], signature, form, Settings(children), False, None, None)
        twin.run_own(twin.arguments(tokens=1))

    if len(forms) > 1 and (key := (Settings(children).key(), *forms)) not in findings.forms:
        findings.forms[key] = _apart(lambda: next((form for form in forms if not _failure(run, form)), forms[0]))
    return findings.forms[key] if len(forms) > 1 else forms[0]


def _apart(probe: Callable[[], Any]) -> Any:
    """A proof may be needed in the middle of any call, so nothing of that call's context reaches the probe."""
    unwatched = contextlib.nullcontext if why_missing(disable_current_modes) else disable_current_modes
    with unwatched(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return contextvars.Context().run(probe)


class _Prover:
    def __init__(self, children: dict[str, Any], signature: Signature, form: Form, family: Family | None) -> None:
        self._children, self._form, self._family, self._settings = children, form, family, Settings(children)
        self._twin = functools.partial(Twin, children[""], signature, form, self._settings)
        self._cached: Any = ()

    def prove(self, findings: Findings) -> Proof:
        key = self._settings.key(), self._form
        found = findings.get(key)
        if found is None or (isinstance(found, Description) and _failure(self._check, found, False)):
            found = findings[key] = self._search()
        if isinstance(found, str):
            return Proof(None, found, self._settings)
        proof = Proof(found, "", self._settings, frozenset(_rounded_apart(self._children, found)), self._cached)
        self._settings.leave_out(proof.called)
        return proof

    def _search(self) -> Description | str:
        """The description that fuses the most, or why the whole layer has none."""
        found: list[Description] = []

        def attempt(describe: Callable[[Observed], Description], called: str | None, arity: int | None) -> None:
            arguments = (twin := self._twin(True, called, arity)).arguments()
            description = describe(Observed(twin, arguments, twin.run_own(arguments)))
            self._check(description, True)
            found.append(description)

        bodies = [path for path, child in self._children[""].named_children() if _may_be_body(child)]
        attempts: list[Any] = [(functools.partial(declared, self._family), None, None)] if self._family else []
        attempts += [(infer, None, None), *((infer, body, arity) for body in bodies for arity in _ARITIES)]
        reasons = []
        for each in attempts:
            reasons.append(_failure(attempt, *each))
            if found:
                return found[0]
        # A layer of another build altogether just stumbles over the probe.
        return reasons[0] if self._family or not reasons[0].startswith(_RAISES) else "we do not know how it is built"

    def _check(self, description: Description, is_new: bool) -> None:
        """One that `is_new` is also tried on other kinds of call, and has its norms compared."""
        called = description.called
        twin = self._twin(False, called and called.module, called and called.arity)
        calls = [twin.arguments(tokens=1 if _bodies(description, Delta) and not is_new else 3)]  # its chunks take long
        calls += (twin.arguments(is_bare=True), twin.arguments(tokens=1)) if is_new else ()
        for arguments in calls:
            own, fused = twin.run_own(arguments), twin.run_fused(description, arguments)
            if not same((fused.cached, fused.borrowed, fused.lent), (own.cached, own.borrowed, own.lent)):
                raise Unfusable("its own forward caches something else")
            if not same(*([call.meaning() for call in trace.attentions] for trace in (fused, own))):
                raise Unfusable("its own forward asks for another attention")
            if not same(fused.result, own.result) or not same(fused.called, own.called):
                raise Unfusable("its own forward computes something else")
            for path in sorted(own.opaque.keys() - set(_leaves_of(description))):
                for name in sorted(own.opaque[path] - _expected_of(description)):
                    raise Unfusable(f"{path or 'its own forward'} uses {name}, which no probe can vouch for")
            self._cached = (
                tuple((index, first.shape[1:], second.shape[1:]) for first, second, index in own.cached) or self._cached
            )
            for call in fused.attentions[:1]:
                _check_attention(twin, call, description)
        for step in _norms_of(description) if is_new else ():
            if step.kind and norm_step(twin, step.path) != step:
                raise Unfusable(f"{step.path} computes another norm")


def _failure(function: Callable[..., None], *args: Any) -> str:
    try:
        function(*args)
    except Fallback as obstacle:
        return str(obstacle)
    except Exception as error:  # the probe is no call that the layer's authors had in mind
        return f"{_RAISES} {describe_error(error)}"
    return ""


def _check_attention(twin: Twin, call: AttentionCall, description: Description) -> None:
    """Our kernels take the place of the attention function, so they must know all that it is asked and does."""
    options = call.meaning()[-1]
    (attention, *_), sinks = _attentions(description), options.get(SINKS)
    unknown = options.keys() - _OPTIONS - _HANDED_ON - {twin.signature.cache, attention.sinks and SINKS}
    if BIAS in twin.form.others and not getattr(call.module, "is_causal", True):  # an encoder's backends know it
        unknown -= {BIAS}
    if unknown or not all(isinstance(options[name], float | int) for name in options.keys() & _OPTIONS):
        raise Unfusable(f"its attention takes {min(unknown, default='a tensor as an option')}")
    if not twin.form.is_eager:
        return
    scaling, cap, group = (
        call.scaling * attention.query_factor,
        options.get("softcap"),
        call.queries.shape[1] // call.keys.shape[1],
    )
    # Scores large enough for any cap, of which the mask takes all but a little away.
    queries, (keys, values) = (
        100 * call.queries,
        (each.repeat_interleave(group, 1) for each in (call.keys, call.values)),
    )
    scores = queries @ keys.mT * scaling
    scores = torch.tanh(scores / cap) * cap if cap else scores
    mask = twin.noise(*scores.shape) - scores
    scores = scores + mask
    scores = scores if sinks is None else torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], -1)
    expected = (scores.softmax(-1)[..., : keys.shape[2]] @ values).transpose(1, 2)
    actual = eager_function(call.module)(
        call.module, queries, call.keys, call.values, mask, **call.options | {"scaling": scaling, BIAS: None}
    )[0]
    if not (actual - expected).norm() <= 0.01 * expected.norm():
        raise Unfusable("its eager attention computes something else")


def _may_be_body(child: nn.Module) -> bool:
    return not is_linear(child) and any(parameter.ndim > 1 for parameter in child.parameters())


def _bodies(description: Description, kind: Any) -> list[Any]:
    return [branch.body for branch in description.branches if isinstance(branch.body, kind)]


def _attentions(description: Description) -> list[Attention]:
    return _bodies(description, Attention) + [each.attention for each in _bodies(description, Latent)]


def _mlps(description: Description) -> list[Mlp]:
    return _bodies(description, Mlp) + [each.shared for each in _bodies(description, Mixture) if each.shared]


def _norms_of(description: Description) -> list[NormStep]:
    steps = [description.last_norm, *(each.inner for each in _mlps(description))]
    steps += (step for branch in description.branches for step in (branch.before, branch.after))
    steps += (step for each in _attentions(description) for step in each.qk_norms)
    steps += (step for each in _bodies(description, Latent) for step in (each.query_norm, each.latent_norm))
    steps += (step for each in _bodies(description, Mixture) for step in (*each.norms, *each.shared_norms))
    return [step for step in steps if step]


def _leaves_of(description: Description) -> list[str | None]:
    """Those that are checked by themselves, or called as they are."""
    paths = [each.module for each in _mlps(description)] + [each.value_norm for each in _attentions(description)]
    return [
        *paths,
        *(step.path for step in _norms_of(description)),
        *(each.router.module for each in _bodies(description, Mixture)),
    ]


def _expected_of(description: Description) -> frozenset[str]:
    """The operations that its bodies account for, besides the transparent ones."""
    grows = any(each.growth for each in _bodies(description, Latent))
    return frozenset().union(_OF_GROWTH if grows else (), _OF_DELTA_RULE if _bodies(description, Delta) else ())


def _rounded_apart(children: dict[str, Any], description: Description) -> Iterator[str]:
    """Merged layers share one rounded input. Checked here alone, since comparing values would stall every call."""
    groups = [each.qkv for each in _attentions(description)] + [each.up for each in _mlps(description)]
    groups += (each.inputs for each in _bodies(description, Delta))
    for first, second in (pair for group in groups for pair in itertools.pairwise(group)):
        for kind in CALIBRATED:
            pair = [children[path]._buffers.get(kind) for path in (first, second)]
            if all(each is not None and not each.is_meta for each in pair) and not torch.equal(
                pair[0].cpu(), pair[1].cpu()
            ):
                yield second
