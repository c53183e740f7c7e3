"""All of a model that its graphs depend on, and what in it rules them out."""

from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.cache import decoder_config
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.hooks import IS_DIVIDED, intercepted
from hf_w8a8.compat.known_code import why_overridden, why_patched
from hf_w8a8.compat.parallel import divided, local
from hf_w8a8.compat.snapshot import LayoutSnapshot
from hf_w8a8.graphs.dynamic_rope import LiftedRope
from hf_w8a8.layers import adapters
from hf_w8a8.ops.dispatch import backend_for

PLAIN = (bool, int, float, str, type(None))
_PLAIN_TYPES, _PLAIN_TENSORS = frozenset(PLAIN), (torch.nn.Parameter, torch.Tensor)
OFFLOADED = "layers are offloaded"
# Of such a model, only the decoding steps get graphs.
DIVISIONS = SPREAD, SPLIT = "the model is on several devices", "the model is split across processes"


def state_of(model: PreTrainedModel, tensors: list[torch.Tensor] | None = None, is_deep: bool = True) -> list[Any]:
    """Of the model itself, and if it `is_deep` of all inside. For speed it reads the modules' own dictionaries."""
    config = decoder_config(model.config)
    # Early exit changes the number of layers back and forth, so that is part of a graph's key.
    entries = vars(config) | {"num_hidden_layers": None, "layer_types": str(vars(config).get("layer_types"))}
    state, modules = [config._attn_implementation, *_settings(entries)], [model]
    for module in modules:
        if module is None:
            continue
        own = vars(module)
        modules += own["_modules"].values() if is_deep else ()
        state += id(module), type(module), id(own.get("forward")), own.get("_compiled_call_impl") is None
        state += *own["_forward_hooks"], *own["_forward_pre_hooks"], own["training"]
        if not isinstance(module, LiftedRope):
            state += _settings(own, with_functions=module is not model)  # libraries wrap its `generate` for a call
            for tensor in (*own["_parameters"].values(), *own["_buffers"].values()):
                if tensor is not None:
                    tensor = tensor if type(tensor) in _PLAIN_TENSORS else local(tensor)
                    state += tensor.data_ptr(), tensor.shape, tensor.dtype
                    if tensors is not None:
                        tensors.append(tensor.data)
    return state


class Unchanged:
    """Says that `state_of` would give what it did, in a third of the time. It does not hold the model."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._own, self._table = state_of(model, is_deep=False), model._modules
        self.inside = LayoutSnapshot(list(model.modules())[1:], model._modules, model._parameters, model._buffers)

    def holds(self, model: PreTrainedModel) -> bool:
        return model._modules is self._table and self.inside.holds() and state_of(model, is_deep=False) == self._own


def _settings(attributes: dict[str, Any], with_functions: bool = False) -> list[Any]:
    return [
        value if type(value) in _PLAIN_TYPES else id(value)
        for name, value in attributes.items()
        if name[0] != "_" and (type(value) in _PLAIN_TYPES or (with_functions and callable(value)))
    ]


def homes_of(model: PreTrainedModel) -> tuple[str, ...]:
    """We know the file of a layer that we fuse, wherever it is."""
    fused = {original_class(module).__module__ for module in model.modules() if "_w8a8_fusion" in vars(module)}
    return *fused, *(adapters.HOMES if any(map(adapters.is_peft, model.modules())) else ())


def division_of(model: PreTrainedModel) -> str | None:
    if any(map(divided, model.modules())):
        return SPLIT
    return SPREAD if len({tensor.device for tensor in model.parameters()}) > 1 else None


def unsupported_modules(model: PreTrainedModel, homes: tuple[str, ...]) -> str | None:
    devices = {tensor.device for tensor in model.parameters()}
    if torch.device("meta") in devices:
        return OFFLOADED
    if len(devices) > 1 and not all(each.type == "cuda" and backend_for(each).kernels for each in devices):
        return SPREAD
    for name, module in model.named_modules():
        if module.training:
            return "the model is in training mode"
        if adapters.is_peft(module) and not adapters.is_known(module):
            return f"{name} has a PEFT adapter of the kind {type(module).__name__}"
        reason = "is compiled" if module._compiled_call_impl else intercepted(module)
        if reason and not (reason == IS_DIVIDED and divided(module)):
            return f"{name or 'the model'} {reason}"
        if not why_patched(type(module), homes) and (reason := why_overridden(module, homes)):
            return f"{name or 'the model'} was patched: {reason}"
    return None
