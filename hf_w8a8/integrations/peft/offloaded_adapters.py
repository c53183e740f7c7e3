"""Adapters on a model with offloaded layers. They stay in memory, on the device where their layer runs.

PEFT would dispatch the model again, which loses the tensors that we made on load, and may write over the checkpoint.
"""

from typing import Any

import torch
from accelerate.utils import has_offloaded_params
from torch import nn

from hf_w8a8.compat.callers import reader
from hf_w8a8.compat.class_swap import mix_in

_RUNS_ON = "_w8a8_runs_on"


def prepare(model: nn.Module) -> None:
    offloaded = [module for module in model.modules() if has_offloaded_params(module)]
    for module in offloaded:
        vars(module)[_RUNS_ON] = torch.device(module._hf_hook.execution_device)  # type: ignore[union-attr, arg-type]
    if offloaded and "hf_device_map" in vars(model):
        mix_in(model, HidesOffload)


def runs_on(module: nn.Module) -> torch.device | None:
    """Of a module of a quantized model whose own weights are offloaded. Else None."""
    return vars(module).get(_RUNS_ON) if has_offloaded_params(module) else None


class HidesOffload:
    """A mixin for the model."""

    @property
    def hf_device_map(self: Any) -> dict[str, Any]:
        places, name = vars(self)["hf_device_map"], reader()
        if name.startswith(("peft.peft_model.", "peft.mixed_model.")):
            raise AttributeError("hf_device_map")
        if name == "transformers.integrations.peft.load_adapter":
            device = next(filter(None, map(runs_on, self.modules())), None)
            return {key: device if device and place in ("cpu", "disk") else place for key, place in places.items()}
        return places

    @hf_device_map.setter
    def hf_device_map(self, places: dict[str, Any]) -> None:
        vars(self)["hf_device_map"] = places
