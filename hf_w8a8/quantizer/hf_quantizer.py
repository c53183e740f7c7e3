"""The `HfQuantizer` that transformers calls while it loads, saves and dequantizes a model."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any, cast

import torch
from torch import nn
from transformers import ConversionOps, PreTrainedModel
from transformers.quantizers import HfQuantizer

from hf_w8a8.calibration import fold_metadata, folding
from hf_w8a8.calibration.recipe import Recipe, first_accelerator, recipe_for, smoothed, smoother_for
from hf_w8a8.calibration.smoothing import NO_TOKENS, Smoother, reads_tokens
from hf_w8a8.calibration.streaming import Reader
from hf_w8a8.checkpoint import block_floats, float_view, headers, identity
from hf_w8a8.checkpoint.experts import stored_as_int8
from hf_w8a8.checkpoint.float_weights import FloatWeights, in_files
from hf_w8a8.checkpoint.format import is_folded, is_imported, is_ours
from hf_w8a8.checkpoint.key_mapping import Stored, with_rules_for_scales
from hf_w8a8.compat import hub_kernels
from hf_w8a8.compat.private import get_hf_quantizer, load_tensors, why_missing
from hf_w8a8.config import W8A8Config, checked_config
from hf_w8a8.integrations import disk_offload, tensor_parallel, trainers
from hf_w8a8.integrations.peft import offloaded_adapters
from hf_w8a8.layers import experts, lm_head, shard, state_dicts
from hf_w8a8.layers.linear import W8A8Linear, convert, features, is_linear, restore
from hf_w8a8.layers.rotated import rotate_in_blocks
from hf_w8a8.models import opt
from hf_w8a8.ops.linear import FLOAT_TYPES
from hf_w8a8.ops.reference import stored_width
from hf_w8a8.quantizer import calibrated, fast_paths, from_smoothquant, loading, saving, summary
from hf_w8a8.selection import rules

_OF_WEIGHTS = ("rotate", "activations", "calibration")


class W8A8Quantizer(HfQuantizer):
    quantization_config: W8A8Config
    pre_quantized: bool

    def __init__(self, quantization_config: W8A8Config, **kwargs: Any) -> None:
        super().__init__(checked_config(quantization_config, "from_pretrained")._fresh_copy(), **kwargs)
        self.recipe = Recipe(self.quantization_config.rotate)
        self._planned: set[str] = set()
        self.planned_stacks: set[str] = set()
        self._tied_heads: set[str] = set()
        self._float_reasons: dict[str, str] = {}
        self._placeholders: dict[str, torch.Tensor] = {}
        self._smoother: Smoother | None = None
        self._is_folded = False
        self._coded_files: list[str] = []  # those that need a `float_view`
        self._flaws: list[str] = []
        self._map_with_disk: dict[str, Any] | None = None
        self._wants_hub_kernels = hub_kernels.were_asked_for()

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through INT8 layers to adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        if not self.pre_quantized and isinstance(device_map, dict) and "disk" in device_map.values():
            self._map_with_disk = device_map

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype not in FLOAT_TYPES:
            raise ValueError(f"W8A8 models run in bfloat16, float16 or float32, not {dtype}.")
        return dtype

    def plan(self, model: nn.Module) -> set[str]:
        """Choose the layers of a float model that become INT8, and its `planned_stacks` of experts."""
        rules.warn_of_unmatched_names(model, self.quantization_config.modules_to_not_convert)
        self._float_reasons = rules.float_reasons(model, self.quantization_config)
        self._float_reasons |= rules.expert_reasons(model, self.quantization_config)
        rules.refuse_if_nothing_is_left(model, self._float_reasons)
        modules = (item for item in rules.expert_modules(model).items() if item[0] not in self._float_reasons)
        self.planned_stacks = {f"{name}.{stack}" for name, module in modules for stack in experts.stack_names(module)}
        self._planned = rules.linear_layers(model).keys() - self._float_reasons.keys()
        return self._planned

    @property
    def planned_modules(self) -> set[str]:
        return self._planned | self._tied_heads | {stack.rpartition(".")[0] for stack in self.planned_stacks}

    def _process_model_before_weight_loading(
        self, model: PreTrainedModel, checkpoint_files: list[str] | None = None, folded: bool = False, **kwargs: Any
    ) -> None:
        """The converter asks for `folded` divisors where saving would fold them."""
        tensor_parallel.check_options(model)
        if not self._wants_hub_kernels:
            hub_kernels.skip_on_load(model)
        if checkpoint_files:
            self._agree_with_files(checkpoint_files)
        if self.pre_quantized:
            self._prepare_for_saved_layers(model, checkpoint_files)
        elif rules.is_published_opt(model):
            self.quantization_config = from_smoothquant.config_for(self.quantization_config)
            self.recipe = recipe = from_smoothquant.PublishedRecipe(model, checkpoint_files)
            self._planned = set(recipe.layers)
            self._float_reasons = dict.fromkeys(rules.linear_layers(model), "float in the checkpoint")
        else:
            if checkpoint_files:
                stored = headers.read_contents(model, checkpoint_files)
                headers.check_float_checkpoint(checkpoint_files, stored, rules.linear_layers(model))
                self._coded_files = checkpoint_files if float_view.entry_beside(checkpoint_files) else []
            if self._coded_files and self._map_with_disk:  # offloaded layers would read the codes from the files
                raise ValueError(
                    "A checkpoint in FP8 or MXFP4, or with adapters in it, cannot be offloaded to disk. "
                    "Run hf-w8a8 quantize first."
                )
            # A tied head has no weight until transformers has loaded the embedding.
            self._tied_heads = {name for name in self.plan(model) if lm_head.is_tied(model, name)}
            read = _reading_ahead(model, checkpoint_files or [])
            with torch.device("cpu"):  # transformers builds the model on the meta device
                self.recipe = recipe_for(model, self.quantization_config, self._planned, read)
                self._smoother = smoother_for(model, self.quantization_config, self.planned_modules, folded)
            self._planned -= self._tied_heads
        tensor_parallel.prepare(model, checkpoint_files)
        self._placeholders = model.state_dict()

    def as_floats(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """The tensors that transformers is about to load."""
        if self._coded_files:
            return dict(float_view.as_floats(stored, float_view.entry_beside(self._coded_files)))
        if not self.pre_quantized and (coded := block_floats.coded_keys(stored)):
            headers.refuse_other_method(f"{min(coded)} has scales")
        return stored

    def smooth(
        self,
        model: PreTrainedModel,
        stored: Mapping[str, Any],
        places: Iterable[Any],
        conversions: list[Any] | None = None,
        in_fp32: Iterable[str] = (),
    ) -> None:
        """Just before the `stored` tensors are loaded. `places` are the values of the device map."""
        smoother, self._smoother, places = self._smoother, None, list(places)
        if smoother is None:
            return
        tensors = {}
        if places and all(str(place) == "meta" for place in places):
            smoother.obstacle = "its weights are on the meta device"
        else:
            tensors = smoother.run(FloatWeights(model, stored, conversions), first_accelerator(places), in_fp32)
        tensors = tensor_parallel.of_first_process(model, tensors)
        self.recipe = smoothed(smoother, self.quantization_config.rotate, tensors)

    def _agree_with_files(self, files: list[str]) -> None:
        """The caller may have passed a config of the float model, or of another checkpoint."""
        entry, passed = identity.entry_beside(files[0]), self.quantization_config
        if is_ours(entry) and not is_imported(entry):
            stored = W8A8Config.from_dict(entry)
            if not self.pre_quantized or any(getattr(stored, name) != getattr(passed, name) for name in _OF_WEIGHTS):
                self.quantization_config, self.pre_quantized = stored._with_run_time_options_of(passed), True
                self._map_with_disk = None
        if self.pre_quantized:
            identity.check(files, identity.of_options(self.quantization_config._options()))

    def _prepare_for_saved_layers(self, model: PreTrainedModel, files: list[str] | None) -> None:
        stored = headers.read_contents(model, files) if files else headers.announced_contents(model)
        if stored is None:
            raise ValueError("A quantized model must be loaded from its folder or repository, not from `state_dict=`.")
        layers = rules.linear_layers(model)
        tied = model.all_tied_weights_keys
        has_bias = {name: layer.bias is not None and f"{name}.bias" not in tied for name, layer in layers.items()}
        int8 = headers.stored_int8_layers(stored, has_bias)

        reasons = rules.float_reasons(model, self.quantization_config)
        for name in layers.keys() - int8 - reasons.keys():
            if f"{name}.weight" in stored:
                reasons[name] = "float in the checkpoint"
            # Another class may add a layer of its own, such as a pooler. The class that was saved cannot.
            elif type(model).__name__ in (model.config.architectures or ()):
                raise ValueError(f"The checkpoint is incomplete: {name}.weight is missing.")
        self._float_reasons = reasons

        for name in int8:
            layer = layers[name]
            loading.mark_initialized(convert(layer, layer.get_parameter("weight"), self.quantization_config.rotate))
        self._prepare_for_saved_experts(model, stored)
        self._is_folded = bool(files) and is_folded(identity.entry_beside(cast("list[str]", files)[0]))
        fold_metadata.restore(model, files or (), self._is_folded or bool(self.quantization_config.calibration))
        calibrated.add_placeholders(model, self.quantization_config, stored, files)
        lm_head.detach_int8_heads(model)
        unconverted = ((name, item.tensor) for name, item in stored.items() if item.as_is)
        loading.check_shapes((item for item in unconverted if item[0].rpartition(".")[0] in int8), model.state_dict())

    def _prepare_for_saved_experts(self, model: PreTrainedModel, stored: dict[str, Stored]) -> None:
        reasons = rules.expert_reasons(model, self.quantization_config)
        for name, module in rules.expert_modules(model).items():
            if stored_as_int8(stored, name, experts.stack_names(module)):
                experts.convert(module, self.quantization_config.rotate)
                loading.mark_initialized(module)
            else:
                self._float_reasons[name] = reasons.get(name, "float in the checkpoint")

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        # Of the parts that transformers splits one stored tensor into, it asks about the first alone.
        is_calibrating = (self.recipe.folds or bool(self.quantization_config.calibration)) and bool(self._planned)
        may_be_a_part = is_calibrating and is_linear(model.get_submodule(param_name.rpartition(".")[0]))
        return self._becomes_int8(param_name) or self.recipe.changes(param_name) or may_be_a_part

    def _becomes_int8(self, param_name: str) -> bool:
        is_planned = param_name.endswith(".weight") and param_name.removesuffix(".weight") in self._planned
        return is_planned or param_name in self.planned_stacks

    def param_element_size(self, model: PreTrainedModel, param_name: str, param: torch.Tensor) -> float:
        """What `device_map="auto"` budgets for a float placeholder: its codes, their padding, scales and divisors."""
        if not self._becomes_int8(param_name):
            return param.element_size()
        owner, _, name = param_name.rpartition(".")
        module = model.get_submodule(owner)
        K = (features(module) if name == "weight" else experts.stack_shapes(module)[name])[-1]
        will_divide = self._smoother is not None and not self._smoother.obstacle
        divides = name != "down_proj" and (will_divide or f"{owner}.input_divisor" in self.recipe._tensors)
        return (stored_width(K, self.quantization_config.rotate) + 4) / K + divides * 4 * K / param.numel()

    def update_weight_conversions(self, weight_conversions: list[Any], *args: Any, **kwargs: Any) -> list[Any]:
        # The further arguments differ between releases of transformers.
        return with_rules_for_scales(super().update_weight_conversions(weight_conversions, *args, **kwargs))

    def get_quantize_ops(self) -> ConversionOps:
        operation = loading.QuantizeOnLoad(self._planned, self.recipe, self.planned_stacks, self._flaws)
        if self._map_with_disk:
            return disk_offload.ToOffloadFolder(operation, self._map_with_disk)
        return tensor_parallel.OnWholeTensors(operation)

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        if self._flaws:
            raise ValueError(self._flaws[0])
        if self._map_with_disk:
            disk_offload.restore_names(model)
        layers = rules.linear_layers(model)
        converted = {f"{name}.weight" for name in self._planned if isinstance(layers[name], W8A8Linear)}
        converted |= {name for name in self.planned_stacks if model.get_parameter(name).dtype == torch.int8}
        expected = {name: tensor for name, tensor in self._placeholders.items() if name not in converted}
        loading.check_shapes(model.named_parameters(), expected)
        if self.pre_quantized:
            loading.cast_as_requested(model, expected)
        loading.check_finite(model)
        for name in self._tied_heads:
            if layers[name].get_parameter("weight").is_meta:
                self._float_reasons[name] = "tied to an offloaded embedding"
            else:
                tensor_parallel.convert_tied(layers[name], functools.partial(self.recipe.convert, name))
        if self._is_folded:
            folding.unfold(model)
        tensor_parallel.finish(model)
        loading.check_experts(model)
        if self.pre_quantized:
            loading.restore_read_layers(model)
        self.recipe.check_weights()
        self.recipe.check_all_adjusted(model)
        loading.check_static_scales(model)
        loading.copy_out_of_file(model, only_unaligned=self.pre_quantized)
        self.finish(model)
        if files := self._coded_files:
            before, after = sum(map(os.path.getsize, files)), model.get_memory_footprint()
            float_view.warn_if_larger(float_view.entry_beside(files), before, after)
        return model

    def finish(self, model: nn.Module) -> None:
        """Record what became of each layer, for `summary` and for config.json, and turn on the fast paths."""
        hub_kernels.allow(model)
        layers = rules.linear_layers(model)
        modules = layers | rules.expert_modules(model)
        in_float = (name for name, item in modules.items() if not isinstance(item, W8A8Linear | experts.W8A8Experts))
        reasons = {name: self._float_reasons.get(name, "not in the checkpoint") for name in in_float}
        if not self.pre_quantized:
            rules.refuse_if_nothing_is_left(model, reasons)
        summary.record_reasons(model, reasons)
        self.recipe.finish(model)
        summary.record_smoothing(model, self._why_unsmoothed(model))
        if self.quantization_config.calibration:
            self.quantization_config.calibration = True  # the model holds all of it that matters
        self._planned, self._tied_heads, self._placeholders, self._smoother = set(), set(), {}, None
        self.planned_stacks, self.recipe = set(), Recipe(self.quantization_config.rotate)

        if self.quantization_config.quantize_lm_head and not self.pre_quantized:
            lm_head.warn_if_float(model, reasons)
        lm_head.detach_int8_heads(model)
        fast_paths.switch_on(model, self.quantization_config)
        rules.warn_of_float_experts(model, reasons)
        trainers.prepare(model)
        offloaded_adapters.prepare(model)

        if isinstance(model, PreTrainedModel):
            saving.describe_in_configs(model, self.quantization_config)
        else:
            state_dicts.check_for(model)

    def _why_unsmoothed(self, model: nn.Module) -> str | None:
        if self.quantization_config.calibration:
            return summary.CALIBRATED
        if self._smoother:  # it was never run
            return self._smoother.obstacle or why_missing(load_tensors, get_hf_quantizer)
        if not self.quantization_config.smooth:
            return summary.SWITCHED_OFF
        return (
            NO_TOKENS
            if self.pre_quantized and not reads_tokens(model, rules.int8_modules(model))
            else self.recipe.why_unsmoothed
        )

    def dequantize(self, model: PreTrainedModel, dtype: torch.dtype | None = None) -> PreTrainedModel:
        # The default of transformers is the dtype at load time, which `.to()` may have changed since.
        return super().dequantize(model, dtype or model.dtype)

    def _dequantize(self, model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
        self.update_dtype(dtype)
        if any(tensor.is_meta for tensor in model.parameters()):
            raise ValueError("A model with offloaded layers cannot be dequantized. Load it without offload.")
        shard.refuse_if_split(model, "be dequantized")
        fold_metadata.check_known(model)
        opt.restore_attentions(model)
        cast_all = dtype != model.dtype
        for module in model.modules():
            if isinstance(module, W8A8Linear):
                block = vars(module).pop("rotation_block", None)
                restore(module, torch.float32)
                module.weight.data = rotate_in_blocks(module.weight.data, block) if block else module.weight.data
                fold_metadata.unfold(module)
                module.weight.data = module.weight.data.to(dtype)
            elif isinstance(module, experts.W8A8Experts):
                experts.restore(module, dtype)
            else:
                fold_metadata.unfold(module)
        if cast_all:
            for parameter in model.parameters():
                parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        fast_paths.switch_off(model)
        trainers.undo(model)
        summary.record_reasons(model, {})
        summary.record_smoothing(model, None)
        saving.clear_configs(model)
        return model


def _reading_ahead(model: PreTrainedModel, files: list[str]) -> Reader:
    weights = FloatWeights(model, in_files(files))

    def read(name: str, index: int | None = None) -> torch.Tensor:
        try:
            return weights(name, index)
        except KeyError:
            raise ValueError(f"{name} is in no file of a checkpoint. Load the float model and quantize() it.") from None

    return read
