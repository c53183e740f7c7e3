"""How every kind of fused layer decides, call by call, between its fused steps and its class's own `forward`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from hf_w8a8.fusion.family import FAMILY
from hf_w8a8.fusion.parts import TRAINING, Projection, Unfusable
from hf_w8a8.interception import recorded_outputs
from hf_w8a8.logs import log_once
from hf_w8a8.versions import CACHE

Admitted = TypeVar("Admitted")
ODD_CALL = "it was not called as its model calls it"


def admitted(layer: nn.Module, admit: Callable[..., Admitted], *call: Any) -> Admitted | None:
    """`admit(layer, *call)`, or None if the call must run unfused."""
    # The compiler fuses for itself, and a tracer cannot see our launches.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or FAMILY not in vars(layer):
        return None
    try:
        return admit(layer, *call)
    except Unfusable as obstacle:
        # Training meets several obstacles, and their remedies do not apply to it.
        log_once(f"{type(layer).__name__} runs unfused: {TRAINING if layer.training else obstacle}")
        return None


def is_decoder_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The hidden states come alone by position, and a cache under this release's keyword."""
    return len(args) == 1 and (CACHE == "past_key_values" or "past_key_values" not in kwargs)


def check_call(x: torch.Tensor, qkv: Projection) -> None:
    if "attentions" in recorded_outputs():
        raise Unfusable("output_attentions is set")
    if x.shape[-1] != qkv.inputs:
        raise Unfusable("its input has another width")
