"""Merging into rounded weights. No subtraction undoes it, so the tensors from before are kept, on the CPU."""

import copy
from typing import Any

import torch
from torch import nn

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.integrations.peft.checks import check_merge
from hf_w8a8.integrations.peft.float_weights import exchange, float_layer, updated_tensors
from hf_w8a8.integrations.peft.offloaded_adapters import runs_on
from hf_w8a8.layers.folds import folds_of


class MergesReversibly:
    """A mixin for PEFT's layers."""

    @torch.no_grad()
    def merge(self: Any, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        """Always safe. It starts from the weight without adapters, so that several of them are rounded once."""
        from peft.tuners.tuners_utils import check_adapters_to_merge

        own = getattr(self, self.adapter_layer_names[0])
        added = [name for name in check_adapters_to_merge(self, adapter_names) if name in own]
        if not added:
            return
        check_merge(self, added, "this layer")
        names, unmerged = [*self.merged_adapters, *added], shallow_copy(self.get_base_layer())
        exchange(unmerged, self._unmerged_tensors())
        with torch.autocast(next(unmerged.parameters()).device.type, enabled=False):
            tensors = self._merged_tensors(unmerged, names)
        former = exchange(self.get_base_layer(), tensors) | self._unmerged_tensors()
        self._before_merge = {name: tensor.cpu() for name, tensor in former.items()}
        self.merged_adapters, self._was_smoothed = names, folds_of(unmerged) is not None

    def _float_twin(self: Any, layer: nn.Module) -> Any:
        """A layer of PEFT's own class with the same adapters, none of them merged, around a float copy of `layer`."""
        twin = shallow_copy(self)
        twin.__class__ = original_class(self)
        twin._modules["base_layer"] = float_layer(layer, self.fan_in_fan_out)
        twin.merged_adapters, twin._caches = [], {}
        return twin

    def _merged_tensors(self: Any, layer: nn.Module, names: list[str]) -> dict[str, torch.Tensor]:
        """What `layer` holds with these adapters in."""
        twin = self._float_twin(layer)
        before = copy.deepcopy(twin.base_layer)
        twin.merge(safe_merge=True, adapter_names=names)
        return self._following(layer, before, twin.base_layer)

    @torch.no_grad()
    def _following(self: Any, layer: nn.Module, before: Any, after: Any) -> dict[str, torch.Tensor]:
        """What `layer` must hold to change as its float copy did, which this uses up."""
        update = after.weight.sub_(before.weight)
        bias_update = None if after.bias is None or torch.equal(after.bias, before.bias) else after.bias - before.bias
        return updated_tensors(layer, update.T if self.fan_in_fan_out else update, bias_update)

    def _move_adapter_to_device_of_base_layer(self: Any, adapter_name: str, device: Any = None) -> None:
        """An offloaded layer's own device is the meta device."""
        device = device or runs_on(self.get_base_layer())
        super()._move_adapter_to_device_of_base_layer(adapter_name, device)  # type: ignore[misc]

    def unmerge(self: Any) -> None:
        if not self.merged:
            return super().unmerge()  # type: ignore[misc]
        exchange(self.get_base_layer(), self._unmerged_tensors())
        self._before_merge, self.merged_adapters = {}, []

    def _unmerged_tensors(self: Any) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = vars(self).get("_before_merge", {})
        layer = self.get_base_layer()
        is_unfolded = tensors and vars(self).get("_was_smoothed") and folds_of(layer) is None
        if is_unfolded or not all(hasattr(layer, name) for name in tensors):
            raise ValueError(
                "The model was dequantized with adapters merged, so they cannot be taken out again. "
                "Call unmerge_adapter() before dequantize(), or keep them with merge_and_unload()."
            )
        return tensors


def shallow_copy(module: nn.Module) -> Any:
    """It shares tensors and children, which can be replaced in it alone."""
    twin = copy.copy(module)
    for table in ("_modules", "_parameters", "_buffers"):
        vars(twin)[table] = dict(vars(module)[table])
    return twin
