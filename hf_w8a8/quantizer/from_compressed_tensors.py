"""Loads another tool's INT8 checkpoint in the compressed-tensors format onto our layers, with its codes unchanged."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from transformers import Conv1D, PreTrainedModel

from hf_w8a8.calibration import fold_metadata
from hf_w8a8.checkpoint import headers as contents
from hf_w8a8.checkpoint import identity
from hf_w8a8.checkpoint.compressed_tensors import Scheme, refuse
from hf_w8a8.checkpoint.key_mapping import Stored, match_to_model
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers import lm_head
from hf_w8a8.layers.experts import W8A8Experts, is_transposed, stack_names
from hf_w8a8.layers.linear import FULL_RANGE_SCALE, W8A8Linear
from hf_w8a8.layers.rotated import set_rotation
from hf_w8a8.ops.reference import ROTATION_BLOCK
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.selection import rules
from hf_w8a8.selection.weight_readers import directly_read_layers

# transformers chooses the quantizer by this name. No loaded model keeps it.
IMPORT_METHOD = "w8a8-import"
# Symmetric schemes may store zero points, which are zeros. The others belong to `kv_cache_scheme`.
_UNUSED = r"_zero_point$|\.[kv]_scale$|\.[kv]_proj\.output_scale$"
_PER_TENSOR = ((), (1,))
_OF_ONE_EXPERT = re.compile(r"\.\d+\.\w+$")


class ImportConfig(W8A8Config):
    """Carries a checkpoint's scheme to the quantizer, which keeps a plain copy of the options."""

    def __init__(self, options: W8A8Config, scheme: Scheme) -> None:
        super().__init__(**options._options())
        self.quant_method, self.scheme = IMPORT_METHOD, scheme

    def _fresh_copy(self) -> W8A8Config:
        return W8A8Config(**self._options())


class ImportQuantizer(W8A8Quantizer):
    def __init__(self, quantization_config: ImportConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        self.scheme = quantization_config.scheme
        self.quantization_config.rotate = False  # until the layers are known

    def _agree_with_files(self, files: list[str]) -> None:
        identity.check(files, identity.of_scheme(self.scheme))

    def _prepare_for_saved_layers(self, model: PreTrainedModel, files: list[str] | None) -> None:
        if not files:
            raise ValueError("A quantized model must be loaded from its folder or repository, not from `state_dict=`.")
        headers = contents.read_headers(files)
        stored = match_to_model(model, headers)
        _check_codes(model, stored, headers)
        model.announced_tensors = {key: _as_we_store(key, headers) for key in headers}
        super()._prepare_for_saved_layers(model, None)

        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, W8A8Linear)}
        self._add_static_scales(model, layers, stored, headers)
        self._add_rotations(model, layers, stored, headers)
        self.quantization_config.quantize_lm_head = not lm_head.output_heads(model).isdisjoint(layers.values())
        fold_metadata.restore(model, files, calibrated=False)

        matrices = (rf"\.{re.escape(rotation.name)}_input\.weight$" for rotation in self.scheme.rotations)
        unused = {*(model._keys_to_ignore_on_load_unexpected or ()), _UNUSED, *matrices}
        model._keys_to_ignore_on_load_unexpected = unused
        if self.scheme.quantizes_cache:
            warnings.warn(
                "This checkpoint's kv_cache_scheme is not applied. The cache is float, unless you pass "
                "W8A8Config(kv_cache='int8'), which finds its own scales.",
                stacklevel=2,
            )

    def _add_static_scales(
        self,
        model: PreTrainedModel,
        layers: Mapping[str, W8A8Linear],
        stored: Mapping[str, Stored],
        headers: Mapping[str, torch.Tensor],
    ) -> None:
        """Where groups differ, the tensors tell which layers are static."""
        if "static" not in self.scheme.activations:
            return
        for name, modules in _experts_in_files(model, stored, headers).items():
            if any(f"{module}.input_scale" in headers for module in modules):
                refuse(f"experts with static activations ({name})")
        lacking = [name for name in layers if f"{name}.input_scale" not in stored]
        if lacking and "dynamic" not in self.scheme.activations:
            raise ValueError(f"The checkpoint is incomplete: {lacking[0]}.input_scale is missing.")
        if len(lacking) == len(layers):
            return
        if lacking:
            refuse(f"static activations in some linear layers and dynamic ones in others (such as {lacking[0]})")
        for name, layer in layers.items():
            key, scale, _ = stored[f"{name}.input_scale"]
            if not scale.is_floating_point() or scale.shape not in _PER_TENSOR:
                raise ValueError(f"{key} should be one float, but is {scale.dtype} of shape {tuple(scale.shape)}.")
            layer.register_buffer("input_scale", torch.empty(1, dtype=torch.float32, device="meta"))
        self.quantization_config.activations = "static"

    def _add_rotations(
        self,
        model: PreTrainedModel,
        layers: Mapping[str, W8A8Linear],
        stored: Mapping[str, Stored],
        headers: Mapping[str, torch.Tensor],
    ) -> None:
        if not self.scheme.rotations:
            return
        blocks, experts = _blocks_of_modules(model, self.scheme, stored, headers), {}
        for name, modules in _experts_in_files(model, stored, headers).items():
            experts[name] = {_block_of(model, self.scheme, {module}, ["Linear"], 0) for module in modules}
        for name, block in blocks.items():
            if name not in layers:
                refuse(f"a run-time transform before a float layer ({name})")
            if block < 1 or block & (block - 1) or layers[name].in_features % block:
                refuse(f"a Hadamard transform of size {block} on {layers[name].in_features} inputs ({name})")

        mixtures = {name: module for name, module in model.named_modules() if isinstance(module, W8A8Experts)}
        sizes = {*map(blocks.get, layers), *(size for name in mixtures for size in experts[name])}
        widths = (shape[2] for module in mixtures.values() for shape in module.stack_shapes.values())
        is_our_own = sizes == {ROTATION_BLOCK} and not any(width % ROTATION_BLOCK for width in widths)
        for name in experts:
            if experts[name] != {None} and not (is_our_own and name in mixtures):
                refuse(f"a transform on experts that is not one in blocks of {ROTATION_BLOCK} on every layer ({name})")
        self.quantization_config.rotate = is_our_own
        for module in mixtures.values():
            module.rotate = is_our_own

        is_split = (getattr(getattr(model.config, "distributed_config", None), "tp_size", None) or 1) > 1
        read_directly = directly_read_layers(model)
        for name, block in blocks.items():
            if block != ROTATION_BLOCK and is_split:
                refuse(f"a Hadamard transform in blocks of {block}, under tensor parallelism ({name})")
            if block != ROTATION_BLOCK and (type(layers[name]) is not W8A8Linear or layers[name] in read_directly):
                refuse(f"a Hadamard transform in blocks of {block} before more than a plain product ({name})")
            set_rotation(layers[name], block)

    def param_needs_quantization(self, model: PreTrainedModel, param_name: str, **kwargs: Any) -> bool:
        """For a saved model, this only lets a scale of another shape pass."""
        return param_name.endswith("_scale") and isinstance(
            model.get_submodule(param_name.rpartition(".")[0]), W8A8Linear | W8A8Experts
        )

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> PreTrainedModel:
        for module in model.modules():
            for name, shape in _scale_shapes(module):
                setattr(module, name, _for_each_row(module.get_buffer(name).float(), shape))
        return super()._process_model_after_weight_loading(model, **kwargs)

    def finish(self, model: nn.Module) -> None:
        for layer in model.modules():
            if isinstance(layer, W8A8Linear) and "input_scale" in layer._buffers:
                _use_full_range(layer)
                layer.register_load_state_dict_post_hook(_use_full_range)
        super().finish(model)


def _use_full_range(layer: nn.Module, _: Any = None) -> None:
    """Static scales in this format are made for codes down to -128."""
    if (scale := layer._buffers.get("input_scale")) is not None and not scale.is_meta:
        layer.register_buffer(FULL_RANGE_SCALE, -scale, persistent=False)


def _check_codes(model: PreTrainedModel, stored: Mapping[str, Stored], headers: Mapping[str, torch.Tensor]) -> None:
    """transformers would take codes for floats in any module that we do not convert."""
    plain = {name for name, layer in rules.linear_layers(model).items() if rules.is_plain(layer)}
    experts = rules.expert_modules(model)
    stacks = {f"{name}.{stack}" for name, module in experts.items() for stack in stack_names(module)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name not in stored or stored[name].tensor.dtype != torch.int8 or not parameter.is_floating_point():
            continue
        owner, (key, _, as_is) = name.rpartition(".")[0], stored[name]
        module, scale = model.get_submodule(owner), headers.get(f"{key}_scale")
        if name in stacks:
            if is_transposed(module) and key.endswith(".weight"):
                refuse(f"INT8 experts that {type(module).__name__} keeps transposed ({key})")
        elif owner not in plain or isinstance(module, Conv1D):
            refuse(f"INT8 weights in a module of the class {type(module).__name__} ({key})")
        elif not as_is and scale is not None and scale.shape in _PER_TENSOR:
            refuse(f"one scale for a weight that transformers splits or joins ({key})")


def _as_we_store(key: str, headers: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The header that a tensor would have in a checkpoint of ours."""
    tensor, weight = headers[key], headers.get(key.removesuffix("_scale"))
    if not key.endswith(".weight_scale") or weight is None:
        return tensor
    shape = (*weight.shape[:1], 1)
    if not tensor.is_floating_point() or tensor.shape not in (shape, *_PER_TENSOR):
        raise ValueError(
            f"{key} should be float of shape {shape} or (1,), but is {tensor.dtype} of shape {tuple(tensor.shape)}."
        )
    return torch.empty(shape, dtype=torch.float32, device="meta")


def _experts_in_files(
    model: PreTrainedModel, stored: Mapping[str, Stored], headers: Mapping[str, torch.Tensor]
) -> dict[str, list[str]]:
    """For each module of stacked experts, the names of the linear layers that the files hold in its place."""
    by_parent = defaultdict(list)
    for name in (key.removesuffix(".weight") for key in headers if key.endswith(".weight")):
        by_parent[_OF_ONE_EXPERT.sub("", name)].append(name)
    found = {}
    for name in rules.expert_modules(model):
        key = stored[stack].key.removesuffix(".weight") if (stack := f"{name}.down_proj") in stored else stack
        found[name] = by_parent.get(_OF_ONE_EXPERT.sub("", key), [key])
    return found


def _blocks_of_modules(
    model: PreTrainedModel, scheme: Scheme, stored: Mapping[str, Stored], headers: Mapping[str, torch.Tensor]
) -> dict[str, int]:
    """A writer names modules as its own release of transformers does, which may be as the files do."""
    blocks, known = {}, {key.rpartition(".")[0] for key in headers}
    for name, module in model.named_modules():
        if getattr(module._parameters.get("weight"), "ndim", 0) != 2:
            continue
        names = {name, stored[key].key.removesuffix(".weight")} if (key := f"{name}.weight") in stored else {name}
        classes, width = [kind.__name__ for kind in type(module).__mro__], module.weight.shape[1]
        if (block := _block_of(model, scheme, names, classes, width)) is not None:
            blocks[name] = block
        known |= names
    known = _with_and_without_prefix(model, known)
    for target in (target for rotation in scheme.rotations for target in rotation.targets):
        if "." in target and not target.startswith("re:") and target not in known:
            raise ValueError(f"config.json has a transform for {target}, but the checkpoint has no such layer.")
    return blocks


def _block_of(model: PreTrainedModel, scheme: Scheme, names: set[str], classes: list[str], width: int) -> int | None:
    found = [each for each in scheme.rotations if each.applies_to(_with_and_without_prefix(model, names), classes)]
    if len(found) > 1:
        refuse(f"several run-time transforms on one layer ({min(names)})")
    return (found[0].block or width) if found else None


def _with_and_without_prefix(model: PreTrainedModel, names: set[str]) -> set[str]:
    prefix = f"{model.base_model_prefix}."
    return names | {name.removeprefix(prefix) if name.startswith(prefix) else prefix + name for name in names}


def _scale_shapes(module: nn.Module) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(module, W8A8Linear):
        yield "weight_scale", (module.out_features, 1)
        if "input_scale" in module._buffers:
            yield "input_scale", (1,)
    elif isinstance(module, W8A8Experts):
        yield from ((f"{name}_scale", (E, N, 1)) for name, (E, N, _) in module.stack_shapes.items())


def _for_each_row(scales: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """Spreads the scale of a whole weight over its rows. Experts have one for the gate's half and one for the other."""
    if scales.shape in _PER_TENSOR:
        return scales.expand(shape).contiguous()
    if len(shape) == 3 and scales.ndim == 2:
        return scales.repeat_interleave(shape[1] // scales.shape[1], 1)[..., None]
    return scales
