"""Puts the fused layer in place of a layer's `forward`, for each call that a proof covers."""

import contextlib
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.compat.snapshot import holders
from hf_w8a8.fallback import Fallback, Unfusable, log_once
from hf_w8a8.fusion import last_token
from hf_w8a8.fusion.arguments import Form, OddCall, Signature
from hf_w8a8.fusion.checks import (
    TRAINING,
    Unchanged,
    check_input,
    check_mode,
    check_recording,
    children_of,
    wrappers_of,
)
from hf_w8a8.fusion.description import Description
from hf_w8a8.fusion.family import DecoderFamily, Family
from hf_w8a8.fusion.layer import FusedSteps
from hf_w8a8.fusion.parts import Parts
from hf_w8a8.fusion.proof.prover import Findings, Proof, first_that_runs, prove
from hf_w8a8.fusion.settings import Settings
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS
from hf_w8a8.ops.dispatch import Backend, backend_for

FUSION = "_w8a8_fusion"  # the attribute of a layer that holds its `Fusion`


class Unproved(Unfusable):
    """No description of the layer holds."""


class FusedLayer:
    """A mixin. A call that cannot be fused runs the layer's own `forward`, one INT8 layer at a time."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = None
        # The compiler fuses for itself, and a tracer cannot see our launches.
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and (fusion := vars(self).get(FUSION)):
            try:
                if self.training:  # first, since it meets several obstacles whose remedies do not apply to it
                    raise Unfusable(TRAINING)
                call = fusion.admit(self, args, kwargs)
            except Fallback as obstacle:
                fusion.obstacle = str(obstacle) if isinstance(obstacle, OddCall) else None
                log_once(f"{type(self).__name__} runs unfused: {obstacle}")
        return call() if call else super().forward(*args, **kwargs)  # type: ignore[misc]


class Binding(NamedTuple):
    steps: FusedSteps
    unchanged: Unchanged
    settings: Settings


@dataclass(eq=False)
class Fusion:
    """What is known of one layer. `form` is that of its latest call, or before the first a guess.

    `homes` are the modules whose classes may be its children, and `family` is the description to try first.
    `obstacle` is why the proof at load has failed, or why the latest call was of a kind that is not fused.
    """

    family: Family | None
    homes: tuple[str, ...]
    form: Form
    config: Any
    findings: Findings
    encodes_text: bool
    obstacle: str | None = None
    signature: Signature | None = None
    proofs: dict[Form, Proof] = field(default_factory=dict)
    bindings: dict[Hashable, Binding] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy proves itself anew, since its settings are other objects."""
        return vars(self) | {"signature": None, "proofs": {}, "bindings": {}}

    def clear(self) -> None:
        """Lets go of the tensors, which may be about to move."""
        self.bindings = {}

    def admit(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[], Any]:
        signature = self._signature(layer)
        arguments = signature.bind(args, kwargs)
        x: Any = arguments.get(signature.names[0])
        cache, images = arguments.get(signature.cache), arguments.get(IMAGE_TOKENS)
        check_input(x)
        self.form = form = signature.form_of(arguments, self._is_eager())
        self.obstacle = None
        steps = self._steps(layer, form, x.device, images is not None, cache is not None)
        check_mode(layer, arguments, cache, self.config)
        if images is not None and images.span.stop > x.shape[:-1].numel():
            raise Unfusable("its image tokens lie outside its input")
        return steps.for_call(x, arguments, cache, last_token.ends_at(layer))

    def _steps(
        self, layer: nn.Module, form: Form, device: torch.device, with_images: bool = False, with_cache: bool = False
    ) -> FusedSteps:
        check_recording(is_told=isinstance(self.family, DecoderFamily))
        if binding := self.bindings.get(key := (form, device, with_images, with_cache and self.encodes_text)):
            if binding.unchanged.holds(layer) and binding.settings.hold_outside_children(layer):
                return binding.steps
            self.clear()
        description, proof, children = self.proved(layer, form)
        if device.type == "meta":
            raise Unfusable("its weights are on the meta device")
        backend, called = backend_for(device), description.called
        unchanged = Unchanged(children, self.homes, called.module if called else None)
        parts = Parts(
            children,
            backend,
            form.dtype,
            device,
            backend.kernels is not None or (not with_cache and self._takes_cpu_kernels(backend, form)),
            proof.rounded_apart,
            with_images,
            wrappers_of(children),
        )
        steps = FusedSteps(description, parts, form.width, form.axes == 2)
        self.bindings[key] = Binding(steps, unchanged, proof.settings)
        holders.add(self)
        return steps

    def _takes_cpu_kernels(self, backend: Backend, form: Form) -> bool:
        """They round otherwise than torch. `generate` would magnify that into other tokens, so they serve encoders."""
        return backend.attend_on_cpu is not None and form.dtype is torch.float32 and self.encodes_text

    def proved(self, layer: nn.Module, form: Form) -> tuple[Description, Proof, dict[str, Any]]:
        """With the layer's children. Raises `Unfusable`."""
        proof = self.proofs.get(form)
        children = children_of(layer, self.homes, proof.called if proof else None)
        if proof is None or not proof.settings.hold(children):
            found = children_of(layer, self.homes)
            proof = self.proofs[form] = prove(found, self._signature(layer), form, self.family, self.findings)
            children = children_of(layer, self.homes, proof.called) if proof.called else found
        if proof.description is None:
            raise Unproved(proof.reason)
        return proof.description, proof, children

    def cached(self, layer: nn.Module) -> tuple[tuple[int, torch.Size, torch.Size], ...]:
        """That of its `Proof`, or nothing without one."""
        with contextlib.suppress(Fallback):
            return (self.proofs.get(self.form) or self.proved(layer, self.form)[1]).cached
        return ()

    def state(self, layer: nn.Module) -> tuple[str | None, list[str]]:
        """Why a plain call would not be fused, or else the children that it would call as they are."""
        if self.obstacle:
            return self.obstacle, []
        dtype = next((each.dtype for each in layer.parameters() if each.is_floating_point()), self.form.dtype)
        form = self.form._replace(dtype=dtype, is_eager=self._is_eager())
        try:
            return None, self._steps(layer, form, next(layer.parameters()).device).called_as_they_are
        except Fallback as obstacle:
            return str(obstacle), []

    def _is_eager(self) -> bool:
        return getattr(self.config, "_attn_implementation", None) == "eager"

    def _signature(self, layer: nn.Module) -> Signature:
        if self.signature is None:
            self.signature = Signature.of(layer, children_of(layer, self.homes).values())
        return self.signature


def fusion_of(layer: nn.Module) -> Fusion | None:
    return vars(layer).get(FUSION)


def fuse(layer: nn.Module, fusion: Fusion, likely_forms: list[Form]) -> str | None:
    """Gives the reason if no description holds. A layer that has hooks or patches now is proved once they are gone."""
    vars(layer)[FUSION] = fusion
    try:
        fusion.form = first_that_runs(
            children_of(layer, fusion.homes), fusion._signature(layer), likely_forms, fusion.findings
        )
        fusion.proved(layer, fusion.form)
    except Unproved as finding:
        fusion.obstacle = str(finding)
        return fusion.obstacle
    except Fallback:
        pass
    mix_in(layer, FusedLayer)
    return None


def forget(layer: nn.Module) -> None:
    vars(layer).pop(FUSION, None)
