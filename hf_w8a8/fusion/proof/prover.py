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

from hf_w8a8.attention.stock import eager_function
from hf_w8a8.compat.private import disable_current_modes, why_missing
from hf_w8a8.fallback import Fallback, Unfusable, describe_error
from hf_w8a8.fusion.arguments import ANGLES, Form, Signature
from hf_w8a8.fusion.description import Attention, Description, Mixture, Mlp, NormStep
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
_HANDED_ON = {"position_ids", "use_cache", ANGLES, MARKER}
_RAISES = "a probe of it raises"
_ARITIES = (3, 2, None, 1)  # the longest first, which shows whether a layer hands on all that its body returns


class Proof(NamedTuple):
    """Without a `description`, `reason` says why there is none. `rounded_apart` is that of `Parts`."""

    description: Description | None
    reason: str
    settings: Settings
    rounded_apart: frozenset[str] = frozenset()

    @property
    def called(self) -> str | None:
        return self.description.called.module if self.description and self.description.called else None


class Findings(dict[Hashable, Description | str]):
    """What the proofs of a model's layers have found, so that their like need not search again."""

    def __reduce__(self) -> Any:
        return Findings, ()


def prove(
    children: dict[str, Any], signature: Signature, form: Form, family: Family | None, findings: Findings
) -> Proof:
    """It may be needed in the middle of any call, so nothing of that call's context reaches the probe."""
    unwatched = contextlib.nullcontext if why_missing(disable_current_modes) else disable_current_modes
    with unwatched(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        return contextvars.Context().run(_Prover(children, signature, form, family).prove, findings)


class _Prover:
    def __init__(self, children: dict[str, Any], signature: Signature, form: Form, family: Family | None) -> None:
        self._children, self._form, self._family, self._settings = children, form, family, Settings(children)
        self._twin = functools.partial(Twin, children[""], signature, form, self._settings)

    def prove(self, findings: Findings) -> Proof:
        key = self._settings.key(), self._form
        found = findings.get(key)
        if found is None or (isinstance(found, Description) and _failure(self._check, found, False)):
            found = findings[key] = self._search()
        if isinstance(found, str):
            return Proof(None, found, self._settings)
        proof = Proof(found, "", self._settings, frozenset(_rounded_apart(self._children, found)))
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
        calls = [twin.arguments(), *((twin.arguments(is_bare=True), twin.arguments(tokens=1)) if is_new else ())]
        for arguments in calls:
            own, fused = twin.run_own(arguments), twin.run_fused(description, arguments)
            if not same(fused.cached, own.cached):
                raise Unfusable("its own forward caches something else")
            if not same(*([call.meaning() for call in trace.attentions] for trace in (fused, own))):
                raise Unfusable("its own forward asks for another attention")
            if not same(fused.result, own.result) or not same(fused.called, own.called):
                raise Unfusable("its own forward computes something else")
            for path in sorted(own.opaque.keys() - set(_leaves_of(description))):
                raise Unfusable(f"{path or 'its own forward'} uses {own.opaque[path]}, which no probe can vouch for")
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
    unknown = options.keys() - _OPTIONS - _HANDED_ON - {twin.signature.cache}
    if unknown or not all(isinstance(options[name], float | int) for name in options.keys() & _OPTIONS):
        raise Unfusable(f"its attention takes {min(unknown, default='a tensor as an option')}")
    if not twin.form.is_eager:
        return
    factor = next(each.query_factor for each in _bodies(description, Attention))
    scaling, cap, group = call.scaling * factor, options.get("softcap"), call.queries.shape[1] // call.keys.shape[1]
    # Scores large enough for any cap, of which the mask takes all but a little away.
    queries, (keys, values) = (
        100 * call.queries,
        (each.repeat_interleave(group, 1) for each in (call.keys, call.values)),
    )
    scores = queries @ keys.mT * scaling
    scores = torch.tanh(scores / cap) * cap if cap else scores
    mask = twin.noise(*scores.shape) - scores
    expected = ((scores + mask).softmax(-1) @ values).transpose(1, 2)
    actual = eager_function(call.module)(
        call.module, queries, call.keys, call.values, mask, **call.options | {"scaling": scaling}
    )[0]
    if not (actual - expected).norm() <= 0.01 * expected.norm():
        raise Unfusable("its eager attention computes something else")


def _may_be_body(child: nn.Module) -> bool:
    return not is_linear(child) and any(parameter.ndim > 1 for parameter in child.parameters())


def _bodies(description: Description, kind: Any) -> list[Any]:
    return [branch.body for branch in description.branches if isinstance(branch.body, kind)]


def _norms_of(description: Description) -> list[NormStep]:
    steps = [step for branch in description.branches for step in (branch.before, branch.after)]
    steps += [description.last_norm, *(step for each in _bodies(description, Attention) for step in each.qk_norms)]
    return [step for step in (*steps, *(each.inner for each in _bodies(description, Mlp))) if step]


def _leaves_of(description: Description) -> list[str]:
    """Those that are checked by themselves, or called as they are."""
    others = [each.module for each in _bodies(description, Mlp)] + [
        each.router for each in _bodies(description, Mixture)
    ]
    return [step.path for step in _norms_of(description)] + others


def _rounded_apart(children: dict[str, Any], description: Description) -> Iterator[str]:
    """Merged layers share one rounded input. Checked here alone, since comparing values would stall every call."""
    groups = [each.qkv for each in _bodies(description, Attention)] + [each.up for each in _bodies(description, Mlp)]
    for first, second in (pair for group in groups for pair in itertools.pairwise(group)):
        for kind in CALIBRATED:
            pair = [children[path]._buffers.get(kind) for path in (first, second)]
            if all(each is not None and not each.is_meta for each in pair) and not torch.equal(
                pair[0].cpu(), pair[1].cpu()
            ):
                yield second
