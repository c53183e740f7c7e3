"""Steps into PEFT's objects as they adopt a module of ours. PEFT has no registry for quantizers outside it."""

import contextlib
from typing import Any

from torch import nn

from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.integrations.peft import checks as checks
from hf_w8a8.integrations.peft import offloaded_adapters, other_methods
from hf_w8a8.integrations.peft.expert_lora import Int8ExpertLora
from hf_w8a8.integrations.peft.lora import Int8Lora
from hf_w8a8.integrations.peft.merging import MergesReversibly
from hf_w8a8.integrations.peft.offloaded_adapters import runs_on
from hf_w8a8.integrations.peft.partial_lora import ShowsPartialLora
from hf_w8a8.integrations.peft.trained_modules import TrainsInFloat, int8_layers, note_dtype
from hf_w8a8.layers.adapters import MixedBatch, is_peft, mixing
from hf_w8a8.layers.linear import is_linear
from hf_w8a8.layers.partial_lora import PartialLora

_LORA_LAYERS = "peft.tuners.lora.layer"
# They make keys and values, or inputs for the layers that do, outside any adapter layer.
_WRITE_TO_ATTENTION = ("PREFIX_TUNING", "CARTRIDGE", "ADAPTION_PROMPT", "XLORA")


def guard_adapter(owner: Any, name: str, child: nn.Module | None) -> None:
    """A module-registration hook. It runs at the start of the owner's `__init__`."""
    kind = type(owner)
    if child is None or not kind.__module__.startswith("peft."):
        return
    if name == "base_layer" and isinstance(child, PartialLora):
        mix_in(owner, ShowsPartialLora)
    if name == "base_layer" and checks.is_changed(layer := _unwrapped(child)):
        of_experts = vars(owner).get("parameter_name") in getattr(layer, "stack_shapes", ())
        if (kind.__module__, kind.__name__) == (_LORA_LAYERS, "ParamWrapper" if of_experts else "Linear"):
            mix_in(owner, Int8ExpertLora if of_experts else Int8Lora)
        elif (kind.__module__, kind.__name__) in other_methods.LAYERS.values():
            other_methods.check_layer(layer, kind.__module__, type(layer).__name__)
            mix_in(owner, MergesReversibly)
        else:
            _refuse_method(f"{kind.__module__}.{kind.__name__}", type(layer).__name__)
    elif name == "original_module" and kind.__name__ == "ModulesToSaveWrapper":
        checks.check_trained_whole(child, type(child).__name__)
        if int8_layers(child):
            mix_in(owner, TrainsInFloat)
    elif name == "model" and hasattr(kind, "inject_adapter") and any(map(checks.is_changed, child.modules())):
        offloaded_adapters.prepare(child)  # the caller may have offloaded it since it was quantized
        mix_in(owner, ChecksFirst)
    elif name == "base_model" and vars(owner).get("peft_type") in _WRITE_TO_ATTENTION:
        checks.check_unsmoothed(child, owner.peft_type.value)


class ChecksFirst:
    """A mixin for PEFT's tuners, which work layer by layer. A refusal must come before the first of them changes."""

    def inject_adapter(self: Any, model: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        try:
            super().inject_adapter(model, adapter_name, *args, **kwargs)  # type: ignore[misc]
        except NotImplementedError:
            # transformers notes an adapter before it is in, and would save the model as one.
            if vars(model).get("_hf_peft_config_loaded"):
                vars(model).get("peft_config", {}).pop(adapter_name, None)
                model._hf_peft_config_loaded = bool(vars(model).get("peft_config"))
            raise

    def _check_target_module_exists(self: Any, config: Any, key: str) -> Any:
        """PEFT asks this of every module first."""
        is_target = super()._check_target_module_exists(config, key)  # type: ignore[misc]
        try:
            module = self.model.get_submodule(key)
        except AttributeError:  # older releases also ask of the children of a layer that they have just wrapped
            return is_target
        layer = _unwrapped(module)
        checks.check_other_targets(config, layer, key)
        if checks.is_named(key, getattr(config, "modules_to_save", None)):
            dtype = next(tensor.dtype for tensor in self.model.parameters() if tensor.is_floating_point())
            note_dtype(getattr(module, "original_module", module), dtype)
        if is_target and checks.is_changed(layer):
            if (method := config.peft_type.value) not in ("LORA", *other_methods.LAYERS) or not is_linear(layer):
                _refuse_method(method, key)
            if method == "LORA":
                checks.check_lora(config, layer, key)
            else:
                other_methods.check_layer(layer, method, key)
            if getattr(config, "bias", "none") != "none":
                checks.check_bias(layer, key)
        return is_target

    def _replace_module(self: Any, parent: nn.Module, child_name: str, new_module: nn.Module, child: Any) -> None:
        if runs_on(_unwrapped(child)):  # PEFT would move the adapter to the meta device, where the weight is
            setattr(parent, child_name, new_module)
        else:
            super()._replace_module(parent, child_name, new_module, child)  # type: ignore[misc]

    def _enable_peft_forward_hooks(self: Any, *args: Any, **kwargs: Any) -> Any:
        """PEFT hands `adapter_names` on through a hook on each layer, which would rule out fusion and graphs."""
        if (own := getattr(super(), "_enable_peft_forward_hooks", None)) is None:  # only LoRA's tuners have it
            return contextlib.nullcontext()
        batch = _mixed_batch(self, kwargs)
        return own(*args, **kwargs) if batch is None else mixing(batch)

    def merge_adapter(self: Any, adapter_names: list[str] | None = None, *args: Any, **kwargs: Any) -> None:
        _check_merges(self.model, adapter_names)
        super().merge_adapter(adapter_names, *args, **kwargs)  # type: ignore[misc]

    def merge_and_unload(
        self: Any, progressbar: bool = False, safe_merge: bool = False, adapter_names: list[str] | None = None
    ) -> Any:
        _check_merges(self.model, adapter_names)
        return super().merge_and_unload(progressbar, safe_merge, adapter_names)  # type: ignore[misc]


def _mixed_batch(tuner: Any, kwargs: dict[str, Any]) -> MixedBatch | None:
    """None leaves the call to PEFT, which also refuses what is wrong with it."""
    names = kwargs.get("adapter_names")
    if not isinstance(names, list | tuple) or not names or tuner.training:
        return None
    layers = list(filter(is_peft, tuner.model.modules()))
    has_encoder = getattr(getattr(tuner.model, "config", None), "is_encoder_decoder", True)
    if has_encoder or kwargs.get("alora_offsets") is not None or not all(isinstance(each, Int8Lora) for each in layers):
        return None
    if not {"__base__"}.union(*(each.lora_A for each in layers)).issuperset(names):
        return None
    beams = kwargs.get("num_beams")
    return MixedBatch(
        [name for name in names for _ in range(beams if isinstance(beams, int) else 1)], tuner.model.device
    )


def _unwrapped(module: Any) -> nn.Module:
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def _check_merges(model: nn.Module, adapters: list[str] | None) -> None:
    for name, module in model.named_modules():
        if "lora_bias" in vars(module) or isinstance(module, MergesReversibly):
            checks.check_merge(module, module.active_adapters if adapters is None else adapters, name)


def _refuse_method(method: str, target: str) -> None:
    raise NotImplementedError(
        f"INT8 linear layers take LoRA, AdaLoRA, IA3, OFT and VeRA, so {method} cannot adapt {target}. "
        f"{checks.ON_FLOAT}"
    )
