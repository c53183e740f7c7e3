"""How every kind of fused layer decides, call by call, between its fused steps and its class's own `forward`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.hooks import recorded_outputs
from hf_w8a8.fallback import Fallback, Unfusable, log_once
from hf_w8a8.fusion import trial
from hf_w8a8.fusion.family import FAMILY
from hf_w8a8.fusion.parts import TRAINING, Projection

ODD_CALL = "it was not called as its model calls it"


def fused_or_own(
    layer: nn.Module, admit: trial.Admit, own: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`admit(layer, args, kwargs)` gives the fused call, or raises if the layer's `own` forward must run."""
    # The compiler fuses for itself, and a tracer cannot see our launches.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or FAMILY not in vars(layer):
        return own(*args, **kwargs)
    try:
        run = admit(layer, args, kwargs)
        if trial.is_due(layer):
            run = trial.both_ways(layer, admit, own, args, kwargs)
    except Fallback as obstacle:
        # Training meets several obstacles, and their remedies do not apply to it.
        log_once(f"{type(layer).__name__} runs unfused: {TRAINING if layer.training else obstacle}")
        run = None
    return run() if run else own(*args, **kwargs)


def is_decoder_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The hidden states come alone by position, and a cache under no keyword but the one that we read."""
    return len(args) == 1 and not any(isinstance(kwargs[name], Cache) for name in kwargs if name != CACHE)


def check_untracked(kwargs: dict[str, Any], *others: torch.Tensor) -> None:
    """With frozen weights and inputs, gradients may still be wanted for the mask, or for a prefix in the cache."""
    if torch.is_grad_enabled():
        layers = map(vars, getattr(kwargs.get(CACHE), "layers", ()))
        cached = (each for layer in layers for each in (*layer.values(), *layer.get("_buffers", ())))
        if any(torch.is_tensor(each) and each.requires_grad for each in (*others, *kwargs.values(), *cached)):
            raise Unfusable("gradients are on (use torch.no_grad)")


def check_call(x: torch.Tensor, qkv: Projection) -> None:
    if "attentions" in recorded_outputs():
        raise Unfusable("output_attentions is set")
    if x.shape[-1] != qkv.inputs:
        raise Unfusable("its input has another width")
