"""Puts the fused layer in place of a layer's `forward`, for each call that a proof covers."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.fallback import Fallback, Unfusable, log_once
from hf_w8a8.fusion import last_token
from hf_w8a8.fusion.arguments import ANGLES, BOUNDS, Form, OddCall, Signature
from hf_w8a8.fusion.checks import TRAINING, check_input, check_mode, check_recording, children_of
from hf_w8a8.fusion.description import Description
from hf_w8a8.fusion.family import DecoderFamily, Family
from hf_w8a8.fusion.layer import FusedCall
from hf_w8a8.fusion.parts import Parts
from hf_w8a8.fusion.proof.prover import Findings, Proof, prove
from hf_w8a8.layers.partial_lora import IMAGE_TOKENS
from hf_w8a8.ops.dispatch import backend_for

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
                call = fusion.admit(self, args, kwargs)
            except Fallback as obstacle:
                fusion.odd_call = str(obstacle) if isinstance(obstacle, OddCall) else None
                # Training meets several obstacles, and their remedies do not apply to it.
                log_once(f"{type(self).__name__} runs unfused: {TRAINING if self.training else obstacle}")
        return call() if call else super().forward(*args, **kwargs)  # type: ignore[misc]


@dataclass
class Fusion:
    """What is known of one layer. `form` is that of its latest call, or before the first a guess.

    `homes` are the modules whose classes may be its children, and `family` is the description to try first.
    """

    family: Family | None
    homes: tuple[str, ...]
    form: Form
    config: Any
    findings: Findings
    odd_call: str | None = None
    signature: Signature | None = None
    proofs: dict[Form, Proof] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        """A copy proves itself anew, since its settings are other objects."""
        return vars(self) | {"signature": None, "proofs": {}}

    def admit(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> FusedCall:
        signature = self._signature(layer)
        arguments = signature.bind(args, kwargs)
        x: Any = arguments.get(signature.names[0])
        cache, images = arguments.get(signature.cache), arguments.get(IMAGE_TOKENS)
        check_input(x)
        self.form, self.odd_call = signature.form_of(arguments, self._is_eager()), None
        description, parts = self.prepare(layer, x.dtype, x.device)
        check_mode(layer, arguments, cache, self.config)
        if images is not None and images.span.stop > x.shape[:-1].numel():
            raise Unfusable("its image tokens lie outside its input")
        parts.images = images
        return FusedCall(description, parts, x, arguments, cache, last_token.ends_at(layer))

    def prepare(self, layer: nn.Module, dtype: torch.dtype, device: torch.device) -> tuple[Description, Parts]:
        description, proof, children = self.proved(layer)
        if device.type == "meta":
            raise Unfusable("its weights are on the meta device")
        check_recording(is_told=isinstance(self.family, DecoderFamily))
        backend = backend_for(device)
        return description, Parts(children, backend, dtype, device, backend.kernels is not None, proof.rounded_apart)

    def proved(self, layer: nn.Module) -> tuple[Description, Proof, dict[str, Any]]:
        """For the latest form of call, with the layer's children. Raises `Unfusable`."""
        proof = self.proofs.get(self.form)
        called = proof.description.called if proof and proof.description else None
        children = children_of(layer, self.homes, called.module if called else None)
        if proof is None or not proof.settings.hold(children):
            children = children_of(layer, self.homes) if called else children
            proof = prove(children, self._signature(layer), self.form, self.family, self.findings)
            self.proofs[self.form] = proof
        if proof.description is None:
            raise Unproved(proof.reason)
        return proof.description, proof, children

    def state(self, layer: nn.Module) -> tuple[str | None, list[str]]:
        """Why a plain call would not be fused, or else the children that it would call as they are."""
        if self.odd_call:
            return self.odd_call, []
        dtype = next((each.dtype for each in layer.parameters() if each.is_floating_point()), self.form.dtype)
        self.form = form = self.form._replace(dtype=dtype, is_eager=self._is_eager())
        try:
            description, parts = self.prepare(layer, dtype, next(layer.parameters()).device)
            leading = (1,) * (form.axes - 1)
            x, angles = (
                torch.empty((*leading, size), dtype=dtype, device=parts.device) for size in (form.width, form.rope_dim)
            )
            FusedCall(description, parts, x, {ANGLES: (angles, angles), BOUNDS: torch.empty(2, device="cpu")}, None)
        except Fallback as obstacle:
            return str(obstacle), []
        return None, parts.notes

    def _is_eager(self) -> bool:
        return getattr(self.config, "_attn_implementation", None) == "eager"

    def _signature(self, layer: nn.Module) -> Signature:
        if self.signature is None:
            self.signature = Signature.of(layer, children_of(layer, self.homes).values())
        return self.signature


def fusion_of(layer: nn.Module) -> Fusion | None:
    return vars(layer).get(FUSION)


def fuse(layer: nn.Module, fusion: Fusion) -> str | None:
    """Gives the reason if no description holds. A layer that has hooks or patches now is proved once they are gone."""
    vars(layer)[FUSION] = fusion
    try:
        fusion.proved(layer)
    except Unproved as finding:
        return str(finding)
    except Fallback:
        pass
    mix_in(layer, FusedLayer)
    return None


def forget(layer: nn.Module) -> None:
    vars(layer).pop(FUSION, None)
