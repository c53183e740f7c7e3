"""Reads checkpoints in the layout of `mit-han-lab/opt-*-smoothquant` into the all-INT8 OPT decoder.

They store only ratios of scales. So the codes that norms, `v_proj` and `fc1` write are given the scale 1, queries and
keys share their product evenly, and the other scales follow. Weights keep their codes.
"""

import math
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.calibration import fold_metadata
from hf_w8a8.calibration.recipe import Recipe
from hf_w8a8.checkpoint import headers
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers.linear import W8A8Linear, adopt_codes, features
from hf_w8a8.models import opt
from hf_w8a8.selection.rules import PUBLISHED_OPT, linear_layers

_RATIO = r"\.(q_proj|k_proj|v_proj|out_proj|fc1|fc2|qk_bmm|pv_bmm)\.[ab]$"


def config_for(passed: W8A8Config) -> W8A8Config:
    if passed.modules_to_not_convert or passed.quantize_lm_head or passed.calibration:
        raise ValueError(
            f"This {PUBLISHED_OPT} checkpoint is already quantized, so it takes no `modules_to_not_convert`, "
            "`quantize_lm_head` or `calibration`. Pass W8A8Config()."
        )
    return W8A8Config(rotate=False, activations="static", calibration=True)._with_run_time_options_of(passed)


class PublishedRecipe(Recipe):
    """transformers hands over the codes as floats, which hold them exactly."""

    def __init__(self, model: PreTrainedModel, files: list[str] | None) -> None:
        if not files:
            raise ValueError("A quantized model must be loaded from its folder or repository, not from `state_dict=`.")
        if model.config.model_type != "opt" or not model.config.do_layer_norm_before:
            raise ValueError(f"A checkpoint of {PUBLISHED_OPT} must have the config of an OPT whose norms come first.")
        self._stored = headers.read_contents(model, files)
        self._ratios = self._read_ratios(files)
        # For each layer, the scales of its input, of its weight and of its bias.
        self.layers: dict[str, tuple[float, float, float]] = {}
        tensors, head_size = {}, model.config.hidden_size // model.config.num_attention_heads
        for name in opt.attentions(model, linear_layers(model)):
            block = name.rpartition(".")[0]
            # The stored product includes the attention's scaling, which we apply ourselves.
            of_keys = math.sqrt(self._ratio(f"{name}.qk_bmm.a") * math.sqrt(head_size))
            for part, scale, value in zip(opt.PROJECTIONS, SCALES, (of_keys, of_keys, 1.0), strict=True):
                self._add(model, f"{name}.{part}", 1.0, value)
                tensors[f"{name}.{scale}"] = torch.tensor([value], dtype=torch.float32, device="cpu")
            self._add(model, f"{name}.out_proj", 1 / (127 * self._ratio(f"{name}.pv_bmm.a")), None)
            self._add(model, f"{block}.fc1", 1.0, 1.0)
            self._add(model, f"{block}.fc2", 1.0, None)
        super().__init__(False, tensors)
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _RATIO}

    def _read_ratios(self, files: list[str]) -> dict[str, torch.Tensor]:
        """By their names from `decoder.` on, since the loader knows of no such tensors to add or strip a prefix for."""
        keys = {item.key for item in self._stored.values() if item.key.endswith((".a", ".b"))}
        tensors = {key: tensor for file in files for key, tensor in headers.read_tensors(file, keys).items()}
        return {key.removeprefix("model."): tensor for key, tensor in tensors.items()}

    def _ratio(self, name: str) -> float:
        if (tensor := self._ratios.get(name.removeprefix("model."))) is None:
            raise ValueError(f"The checkpoint is incomplete: {name} is missing.")
        # A bias of zeros has the scale 0.
        if tensor.numel() != 1 or not (0 < float(tensor) < math.inf or (float(tensor) == 0 and name.endswith(".b"))):
            raise ValueError(f"{name} should be one positive number, but is {tensor.flatten()[:4].tolist()}.")
        return float(tensor)

    def _add(self, model: nn.Module, name: str, of_input: float, of_output: float | None) -> None:
        """`of_output` is None for a layer that writes floats."""
        N, K = features(model.get_submodule(name))
        for kind, shapes in (("weight", [(N, K)]), ("bias", [(N,), (1, N)])):
            if (stored := self._stored.get(f"{name}.{kind}")) is None:
                raise ValueError(f"The checkpoint is incomplete: {name}.{kind} is missing.")
            holds_codes, tensor = kind == "weight" or of_output is not None, stored.tensor
            if tensor.shape not in shapes or not (
                tensor.dtype == torch.int8 if holds_codes else tensor.is_floating_point()
            ):
                raise ValueError(
                    f"{stored.key} should be {'int8' if holds_codes else 'float'} of shape {shapes[0]} in a checkpoint "
                    f"of {PUBLISHED_OPT}, but is {tensor.dtype} of shape {tuple(tensor.shape)}."
                )
        of_bias = 1.0 if of_output is None else self._ratio(f"{name}.b") * of_output
        self.layers[name] = of_input, self._ratio(f"{name}.a") * (of_output or 1.0) / of_input, of_bias

    def changes(self, parameter: str) -> bool:
        return parameter.endswith(".bias") and parameter.removesuffix(".bias") in self.layers

    def _rescaled(self, model: nn.Module, parameter: str, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.flatten() * self.layers[parameter.removesuffix(".bias")][2]

    def convert(self, name: str, layer: nn.Module, weight: torch.Tensor) -> W8A8Linear:
        of_input, of_weight, _ = self.layers[name]
        scales = weight.new_full((len(weight), 1), of_weight, dtype=torch.float32)
        converted = adopt_codes(layer, weight.to(torch.int8, memory_format=torch.contiguous_format), scales, False)
        converted.register_buffer("input_scale", scales.new_full((1,), of_input))
        return converted

    def finish(self, model: Any) -> None:
        super().finish(model)
        fold_metadata.restore(model, files=())  # its authors folded divisors, and kept no record
        model.config.architectures = [type(model).__name__]
