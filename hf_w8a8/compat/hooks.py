"""Whether calling a module does more than its class's `forward`. A fast path that skips the call must know."""

import functools
from typing import Any

from torch import nn

from hf_w8a8.compat.parallel import divided, is_wrapper
from hf_w8a8.compat.private import (
    GLOBAL_BACKWARD_HOOKS,
    GLOBAL_BACKWARD_PRE_HOOKS,
    GLOBAL_FORWARD_HOOKS,
    GLOBAL_FORWARD_PRE_HOOKS,
    Absent,
    active_collector,
    why_missing,
)

IS_DIVIDED = "is split across processes"


def has_global_hooks() -> bool:
    return bool(GLOBAL_FORWARD_HOOKS or GLOBAL_FORWARD_PRE_HOOKS)


def is_replica(module: nn.Module) -> bool:
    """`nn.DataParallel` makes these for each call, and keeps their weights outside their parameters."""
    return "_is_replica" in vars(module)


def has_hooks(module: nn.Module) -> bool:
    state = vars(module)
    before, after = state["_forward_pre_hooks"].values(), state["_forward_hooks"].values()
    return not (all(map(_adds_up_gradients, before)) and all(map(_is_harmless, after)))


def are_only_called(*modules: nn.Module) -> bool:
    """Whether no hook would run in their forward or backward pass. False also where that cannot be known."""
    on_all = GLOBAL_FORWARD_HOOKS, GLOBAL_FORWARD_PRE_HOOKS, GLOBAL_BACKWARD_HOOKS, GLOBAL_BACKWARD_PRE_HOOKS
    if Absent in map(type, on_all) or any(on_all):
        return False
    return not any(each._backward_hooks or each._backward_pre_hooks or intercepted(each) for each in modules)


def intercepted(module: nn.Module) -> str | None:
    """What else a call would run, as the end of a sentence about the module."""
    state = vars(module)
    if (state["_forward_pre_hooks"] or state["_forward_hooks"]) and has_hooks(module):
        return "has a hook"
    # A kernel from the Hub stands in for the same arithmetic.
    if "forward" not in state or ("_kernel_repo" in state and "_hf_hook" not in state):
        return None
    forward = state["forward"]
    if divided(module) or is_wrapper(forward):
        return IS_DIVIDED
    if (placement := state.get("_hf_hook")) is not None:
        if getattr(placement, "offload", False):
            return "is offloaded"
        # This hook only moves inputs to the module's device, and fast paths check devices themselves.
        if type(placement).__name__ == "AlignDevicesHook" and isinstance(forward, functools.partial):
            forward = state["_old_forward"]
            if "_kernel_repo" in state:
                return None
    return None if getattr(forward, "__func__", None) is type(module).forward else "has a replaced forward"


def _is_harmless(hook: Any) -> bool:
    return _records_outputs(hook) or _asks_for_gradients(hook)


def _adds_up_gradients(hook: Any) -> bool:
    """Tensor parallelism leaves this on the norms of heads. It acts only where their weights get gradients."""
    return is_wrapper(hook) and getattr(hook, "__qualname__", "").startswith("ReplicatedWithGradAllReduce.")


def _asks_for_gradients(hook: Any) -> bool:
    """Gradient checkpointing leaves this on the embeddings. It changes no value."""
    return getattr(hook, "__qualname__", "").startswith("PreTrainedModel.enable_input_require_grads.")


def _records_outputs(hook: Any) -> bool:
    """transformers leaves these in place once `output_hidden_states` was used. They act only when asked to."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def recorded_outputs() -> dict[str, Any]:
    """What those hooks collect in the running call, by name. Not every model tells its layers."""
    return active_collector.get() or {}


def may_record(name: str) -> bool:
    """True also where that cannot be known."""
    return bool(why_missing(active_collector)) or name in recorded_outputs()
