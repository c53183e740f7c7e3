"""What rules out the fused layer: code that it would skip, and calls that it does not serve."""

from itertools import repeat
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.hooks import IS_DIVIDED, has_global_hooks, intercepted, is_replica, recorded_outputs
from hf_w8a8.compat.known_code import why_overridden, why_patched
from hf_w8a8.compat.parallel import divided
from hf_w8a8.compat.private import Absent, active_collector
from hf_w8a8.compat.snapshot import LayoutSnapshot
from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.arguments import OddCall
from hf_w8a8.layers import adapters
from hf_w8a8.layers.adapters import LowRankWrapper
from hf_w8a8.layers.experts import W8A8Experts, routers_in
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.shard import W8A8LinearShard
from hf_w8a8.ops.linear import FLOAT_TYPES

TRAINING = "the model is in training mode"
_GRADIENTS = "gradients are on (use torch.no_grad)"
_PLAIN_HOMES = ("torch.nn.", "transformers.", "kernels.", "hf_w8a8.")
_RECORDED_OUTSIDE = {"hidden_states", "router_logits"}  # from modules that the fused layer still calls


def check_input(x: Any) -> None:
    if type(x) is not torch.Tensor or x.dtype not in FLOAT_TYPES or x.ndim not in (2, 3) or not x.numel() or x.is_meta:
        raise OddCall("its input is no plain batch of tokens")
    if torch.is_autocast_enabled(x.device.type):
        raise Unfusable("autocast is on")


def check_recording(is_told: bool) -> None:
    """A decoder's layer `is_told` that attention weights are wanted. Others must ask transformers' collector."""
    if not (is_told and isinstance(active_collector, Absent)):
        for name in recorded_outputs():
            if name not in _RECORDED_OUTSIDE and not name.startswith("_"):
                raise Unfusable(f"output_{name} is set")


def check_mode(layer: nn.Module, arguments: dict[str, Any], cache: Any, config: Any) -> None:
    if arguments.get("output_attentions") or getattr(config, "output_attentions", False):
        raise Unfusable("output_attentions is set")
    if torch.is_grad_enabled():
        # With frozen weights and inputs, gradients may still be wanted for the mask, or for a prefix in the cache.
        states = map(vars, getattr(cache, "layers", ()))
        cached = [each for state in states for each in (*state.values(), *state.get("_buffers", ()))]
        given = [
            each for value in arguments.values() for each in (value if isinstance(value, tuple | list) else [value])
        ]
        if any(torch.is_tensor(each) and each.requires_grad for each in (*given, *cached, *layer.parameters())):
            raise Unfusable(_GRADIENTS)


class Unchanged:
    """Says in a few microseconds that `children_of`, and the checks of their tensors, would find what they did.

    Users add hooks and adapters and move tensors at any time, so it is asked on every call. It does not hold the layer.
    """

    def __init__(self, children: dict[str, Any], homes: tuple[str, ...], called: str | None) -> None:
        layer, self._homes, self._wrappers = children[""], homes, list(wrappers_of(children).values())
        self._setting = adapters.setting_of(self._wrappers)
        inside = [child for path, child in children.items() if path not in ("", called)]
        branches = [half for child in inside if isinstance(child, W8A8Linear) for half in child.children()]
        branches += (part for wrapper in self._wrappers for part in wrapper.modules() if part not in inside)
        self._kinds, self._wrapper_kinds = {type(module) for module in (layer, *inside)}, set(map(type, self._wrappers))
        self._table, self._size = layer._modules, len(vars(layer))
        self._snapshot = LayoutSnapshot((*inside, *branches), layer._modules, layer._parameters, layer._buffers)

    def holds(self, layer: nn.Module) -> bool:
        if layer._modules is not self._table or len(vars(layer)) != self._size or type(layer) not in self._kinds:
            return False
        return (
            self._snapshot.holds()
            and not has_global_hooks()
            and not any(map(why_patched, self._kinds, repeat(self._homes)))
            and not any(map(why_patched, self._wrapper_kinds, repeat(adapters.HOMES)))
            and adapters.setting_of(self._wrappers) == self._setting
        )


def wrappers_of(children: dict[str, Any]) -> dict[str, Any]:
    """By their paths, the adapters' layers around those of the `children_of` a layer."""
    owners = ((f"{path}." if path else "", owner) for path, owner in children.items())
    found = {prefix + name: child for prefix, owner in owners for name, child in owner._modules.items()}
    return {
        path: each
        for path, each in found.items()
        if isinstance(each, LowRankWrapper) and children.get(path) is each.base_layer
    }


def children_of(layer: nn.Module, homes: tuple[str, ...], called: str | None = None) -> dict[str, Any]:
    """By their paths, with the layer itself under "". The child that is `called` may be anything.
    An adapter's layer is passed over, for the one inside it.

    Raises `Unfusable` if calling the layer would do more than their classes' own code.
    """
    if reason := why_patched(type(layer), homes) or why_overridden(layer, homes):
        raise Unfusable(reason)
    if has_global_hooks():
        raise Unfusable("there is a hook on all modules")
    if is_replica(layer):
        raise Unfusable("it is a replica of nn.DataParallel")
    children: dict[str, Any] = {"": layer}
    _collect(layer, "", homes, called, children, set())
    return children


def _collect(
    module: nn.Module, prefix: str, homes: tuple[str, ...], called: str | None, found: dict[str, Any], known: set[type]
) -> None:
    for name, child in module._modules.items():
        if child is None:
            continue
        found[path := prefix + name] = child
        if path == called:
            continue
        if isinstance(child, LowRankWrapper):
            found[path] = child = _base_of(child, path)
        if (reason := intercepted(child)) and not (reason == IS_DIVIDED and _is_divided_plainly(module, name, child)):
            raise Unfusable(f"{path} {reason}")
        if (kind := type(child)) not in known:
            _check_class(kind, path, homes)
            known.add(kind)
        if not isinstance(child, W8A8Linear):
            if reason := why_overridden(child, homes):
                raise Unfusable(f"{path} was patched: {reason}")
            if child.training and (child._modules or kind is nn.Dropout):
                raise Unfusable(TRAINING)
            _collect(child, f"{path}.", homes, called, found, known)


def _is_divided_plainly(owner: nn.Module, name: str, child: nn.Module) -> bool:
    """A fused layer follows a linear layer's style. It calls experts and their router, with whatever is around them."""
    if (wrapper := divided(child)) is None:
        return False
    if isinstance(child, W8A8LinearShard):
        return wrapper.style is not None
    return isinstance(child, W8A8Experts) or ("", name) in routers_in(owner)


def _base_of(wrapper: Any, path: str) -> nn.Module:
    for name, part in wrapper.named_modules(prefix=path):
        if reason := intercepted(part):
            raise Unfusable(f"{name} {reason}")
    if reason := why_patched(type(wrapper), adapters.HOMES) or why_overridden(wrapper, adapters.HOMES):
        raise Unfusable(reason)
    return wrapper.base_layer


def _check_class(kind: type, path: str, homes: tuple[str, ...]) -> None:
    if not kind.__module__.startswith(homes) and not kind.__module__.startswith(_PLAIN_HOMES):
        if kind.__module__.startswith("peft."):
            raise Unfusable(f"{path} has an adapter (merge it to generate faster)")
        raise Unfusable(f"{path} was replaced ({kind.__module__}.{kind.__name__})")
    if reason := why_patched(kind, homes):
        raise Unfusable(reason)
