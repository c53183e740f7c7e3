"""PEFT's LoRA layer around an INT8 or a smoothed layer.

A plain adapter on an INT8 layer only calls it. For all that reads the weight, PEFT's own code is shown a float copy.
"""

from typing import Any, cast

import torch
from torch import nn

from hf_w8a8.compat.hooks import are_only_called
from hf_w8a8.compat.known_code import why_patched
from hf_w8a8.integrations.peft.checks import check_lora
from hf_w8a8.integrations.peft.float_weights import divisors_of, exchange, float_layer
from hf_w8a8.integrations.peft.merging import MergesReversibly
from hf_w8a8.layers.adapters import HOMES, LowRankWrapper, mixed_batch
from hf_w8a8.layers.folds import Folds, folds_of
from hf_w8a8.layers.linear import Operands, W8A8Linear
from hf_w8a8.ops.linear import is_eager, linear_with_branch
from hf_w8a8_kernels.operands import LowRank

_OF_AN_ADAPTER = ("lora_A", "lora_B", "lora_dropout")


class Int8Lora(MergesReversibly, LowRankWrapper):
    """Mixed into PEFT's LoRA layer when its base layer is INT8 or smoothed."""

    def update_layer(self: Any, adapter_name: str, r: int, lora_alpha: int, config: Any, **kwargs: Any) -> None:
        layer = self.base_layer
        check_lora(config, layer, kwargs.get("target_name") or "This layer")
        initialiser = str(config.init_lora_weights).lower()
        if config.use_dora or initialiser in ("orthogonal", "olora"):  # they read the weight, or its dtype
            self._modules["base_layer"] = float_layer(layer, self.fan_in_fan_out)
        try:
            super().update_layer(adapter_name, r, lora_alpha, config, **kwargs)  # type: ignore[misc]
            if initialiser == "olora":  # it takes its first product out of the weight
                exchange(layer, self._following(layer, float_layer(layer, self.fan_in_fan_out), self.base_layer))
        finally:
            self._modules["base_layer"] = layer
        if config.use_dora or folds_of(layer):
            self.lora_variant[adapter_name] = OnFloatChannels(self.lora_variant.get(adapter_name))

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (mixed := mixed_batch.get()):
            kwargs["adapter_names"] = mixed.names
        if self.training and len(args) == 1 and not kwargs and is_eager(args[0]):
            out = self._as_one_operation(args[0])
            if out is not None:
                return out
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _as_one_operation(self: Any, x: torch.Tensor) -> torch.Tensor | None:
        """PEFT casts the input twice, and scales and adds in passes of their own. That takes as long as the GEMMs.

        None unless one plain adapter acts, in the layer's dtype, and all code that this skips is known.
        """
        names, parts = self.active_adapters, self._modules  # a module's attributes are slow to find
        if len(names) != 1 or (name := names[0]) not in parts["lora_A"] or self.disable_adapters or self.merged:
            return None
        base, (down, up, dropout) = parts["base_layer"], (parts[each][name] for each in _OF_AN_ADAPTER)
        if type(base) is not W8A8Linear or not (self._is_plain(name) and are_only_called(base, down, up, dropout)):
            return None
        if why_patched(type(self), HOMES) or why_patched(W8A8Linear) or why_patched(nn.Linear):
            return None
        branch, device_type = (
            LowRank(down.weight, up.weight, self.scaling[name]),
            "cuda" if x.is_cuda else x.device.type,
        )
        if torch.is_autocast_enabled(device_type):
            x = x.to(torch.get_autocast_dtype(device_type))
        elif not x.dtype is branch.down.dtype is branch.up.dtype:
            return None
        if not x.numel() or x.shape[-1:] != (base.in_features,):
            return None
        weights, rounding, *_ = cast(Operands, base.operands())
        return linear_with_branch(x, weights, rounding, branch, None if _keeps_all(dropout) else dropout(x))

    def low_ranks(self: Any) -> dict[str, LowRank] | None:
        mixed = mixed_batch.get()
        if self.merged and (self.disable_adapters or mixed):  # PEFT then unmerges, or refuses
            return None
        asked = () if self.disable_adapters or self.merged else mixed.adapters if mixed else self.active_adapters
        names = [name for name in asked if name in self.lora_A]
        if len(set(names)) < len(names) or not all(
            self._is_plain(name) and _keeps_all(self.lora_dropout[name]) for name in names
        ):
            return None
        return {name: LowRank(self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name]) for name in names}

    def _is_plain(self: Any, name: str) -> bool:
        down, up, dropout = (self._modules[each][name] for each in _OF_AN_ADAPTER)
        are_products = type(down) is type(up) is nn.Linear and down.bias is up.bias is None
        is_usual = type(dropout) in (nn.Identity, nn.Dropout) and name not in self.lora_variant
        return are_products and is_usual and isinstance(self.scaling[name], int | float)

    def _float_twin(self: Any, layer: nn.Module) -> Any:
        twin = super()._float_twin(layer)
        twin.lora_variant = {name: each.dora for name, each in self.lora_variant.items() if each.dora is not None}
        return twin


def _keeps_all(dropout: nn.Module) -> bool:
    return type(dropout) is nn.Identity or not dropout.training


class OnFloatChannels:
    """A LoRA variant, in PEFT's terms: it gives plain LoRA, or `dora`, the channels and weight of the float model."""

    def __init__(self, dora: Any) -> None:
        self.dora = dora
        self._divisors: list[torch.Tensor] = []
        self._folds: Folds | None = None

    def supports_lora_conversion(self) -> bool:
        return self.dora is None or self.dora.supports_lora_conversion()

    def forward(self, module: Any, active_adapter: str, x: torch.Tensor, result: torch.Tensor, **kwargs: Any) -> Any:
        folds = folds_of(module.base_layer)  # `dequantize` takes them out
        if not self._divisors or self._divisors[0].device != x.device or folds is not self._folds:
            with torch.inference_mode(False):  # training may follow
                self._divisors, self._folds = divisors_of(module.base_layer, x.device), folds
        inputs, outputs = self._divisors
        x = (x * inputs).to(x.dtype)
        if self.dora is None:
            middle = module.lora_A[active_adapter](module.lora_dropout[active_adapter](x))
            return result + module.lora_B[active_adapter](middle) * module.scaling[active_adapter] / outputs
        twin = module._float_twin(module.base_layer)
        return self.dora.forward(twin, active_adapter, x, (result * outputs).to(x.dtype), **kwargs) / outputs
