"""Refuses what PEFT would get wrong on INT8 or smoothed weights, mostly with no error of its own."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any

from torch import nn

from hf_w8a8.integrations.peft.offloaded_adapters import runs_on
from hf_w8a8.layers.folds import folds_of
from hf_w8a8.layers.linear import KeepsScales, is_linear
from hf_w8a8.layers.shard import SPLITS

ON_FLOAT = "Merge the adapter into the float model, and quantize the result."
# The others need the float weight's gradient or its singular values.
_INITIALISERS = (True, False, "gaussian", "orthogonal", "eva", "nora", "olora")


def is_changed(module: nn.Module) -> bool:
    """Whether its own weights differ in kind from the float model's, or are offloaded."""
    holds_codes = isinstance(module, KeepsScales) and next(module.parameters(recurse=False), None) is not None
    return holds_codes or folds_of(module) is not None or runs_on(module) is not None


def is_offloaded(module: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in module.parameters(recurse=False))


def check_lora(config: Any, layer: nn.Module, name: str) -> None:
    """For a linear layer or for experts, where it `is_changed`."""
    if (folds := folds_of(layer)) is not None and not folds.are_known:
        raise NotImplementedError(
            f"{name} takes no adapter: smoothing may have rescaled its channels, and this checkpoint does not say how. "
            "Quantize the float model again, or merge the adapter into it first."
        )
    if SPLITS in vars(layer):
        raise NotImplementedError(f"{name} takes no adapter: it is split between processes. {ON_FLOAT}")
    if config.use_dora and is_offloaded(layer):
        raise NotImplementedError(f"{name} takes no DoRA adapter: it is offloaded. {ON_FLOAT}")
    initialiser = config.init_lora_weights
    kind = initialiser.lower() if isinstance(initialiser, str) else initialiser
    if kind not in _INITIALISERS or (kind == "olora" and (is_offloaded(layer) or not is_linear(layer))):
        raise NotImplementedError(
            f"{name} takes no adapter with init_lora_weights={initialiser!r}, which needs the float weight. Save such "
            f"an adapter as plain LoRA (`path_initial_model_for_weight_conversion`), or: {ON_FLOAT}"
        )
    for field in dataclasses.fields(config):
        if field.metadata.get("is_lora_variant") and field.name != "use_dora" and getattr(config, field.name):
            raise NotImplementedError(f"{name} takes LoRA and DoRA, but not `{field.name}`. {ON_FLOAT}")


def check_stack(config: Any, module: nn.Module, name: str, kind: str) -> None:
    """For a parameter in `target_parameters`, of a module that `is_changed`."""
    if kind not in getattr(module, "stack_shapes", ()):
        raise NotImplementedError(
            f"{name} is INT8, smoothed or offloaded, so `target_parameters` cannot adapt its {kind}. Name a linear "
            f"layer in `target_modules`, or: {ON_FLOAT}"
        )
    check_lora(config, module, name)


def check_other_targets(config: Any, module: nn.Module, name: str) -> None:
    """What a config names besides its `target_modules`."""
    for kind, _ in module.named_parameters(recurse=False) if is_changed(module) else ():
        if is_named(f"{name}.{kind}", getattr(config, "target_parameters", None)):
            check_stack(config, module, name, kind)
        if kind == "bias" and getattr(config, "bias", "none") == "all":
            check_bias(module, name)
    if is_named(name, getattr(config, "modules_to_save", None)):
        check_trained_whole(module, name)


def check_bias(module: nn.Module, name: str) -> None:
    if runs_on(module) and module.bias is not None:
        raise NotImplementedError(f"An adapter cannot replace {name}.bias, which is offloaded. Use bias='none'.")
    folds = folds_of(module)
    if folds is not None and module.bias is not None and (folds.outputs is not None or not folds.are_known):
        raise NotImplementedError(
            f"An adapter cannot replace {name}.bias, which smoothing has rescaled. "
            "Use bias='none', or quantize without a calibration."
        )


def check_trained_whole(module: nn.Module, name: str) -> None:
    for path, part in module.named_modules(prefix=name):
        if folds_of(part) is not None:
            raise NotImplementedError(
                f"`modules_to_save` cannot replace {path}, which smoothing has rescaled. "
                "Leave it out, or quantize without a calibration."
            )
        if runs_on(part):
            raise NotImplementedError(
                f"`modules_to_save` cannot copy {path}, which is offloaded. Give it a device in `device_map`."
            )
        if is_changed(part) and not is_linear(part):
            raise NotImplementedError(
                f"`modules_to_save` cannot train the INT8 experts in {path}. Name them in `modules_to_not_convert`."
            )


def check_unsmoothed(model: nn.Module, method: str) -> None:
    if any(folds_of(module) is not None for module in model.modules()):
        raise NotImplementedError(
            f"{method} does not fit a calibrated model, whose attention works on rescaled channels. "
            "Quantize without a calibration."
        )


def check_merge(wrapper: Any, adapters: Iterable[str], name: str) -> None:
    """For a layer of LoRA, or of one of `other_methods`."""
    layer = wrapper.get_base_layer()
    if is_changed(layer) and is_offloaded(layer):
        raise ValueError(f"Cannot merge into {name}, which is offloaded. Load the model without offload.")
    scalings, biases = vars(wrapper).get("scaling", {}), vars(wrapper).get("lora_bias", {})
    for adapter in adapters:
        tensors = (tensor for key, tensor in wrapper.named_parameters() if adapter in key.split(".")[1:2])
        if not (math.isfinite(scalings.get(adapter, 1)) and all(t.is_meta or t.isfinite().all() for t in tensors)):
            raise ValueError(f"Cannot merge the adapter {adapter!r}: it holds NaN or infinite values in {name}.")
        if biases.get(adapter) and getattr(layer, "bias", None) is None:
            raise ValueError(f"Cannot merge the adapter {adapter!r}: it has `lora_bias`, and {name} has no bias.")


def is_named(name: str, endings: Collection[str] | None) -> bool:
    return any(name == ending or name.endswith(f".{ending}") for ending in endings or ())
