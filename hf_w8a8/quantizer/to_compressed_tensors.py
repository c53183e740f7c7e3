"""`export`: a checkpoint for vLLM and SGLang. It holds our tensors, described as those engines need them."""

import copy
import dataclasses
import json
import os
import re
import warnings
from pathlib import Path
from typing import Any, NoReturn

from torch import nn
from transformers import CONFIG_NAME, Conv1D, PreTrainedModel, WeightConverter

from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.checkpoint.format import write_entry
from hf_w8a8.checkpoint.headers import headers_on_save
from hf_w8a8.checkpoint.key_mapping import conversions_for_saving
from hf_w8a8.checkpoint.staging import staged_folder
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers import experts, lm_head, shard
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.partial_lora import PartialLora
from hf_w8a8.layers.state_dicts import rotation_of
from hf_w8a8.quantizer import saving
from hf_w8a8.quantizer.hf_quantizer import W8A8Quantizer
from hf_w8a8.quantizer.on_save import described, offer_card
from hf_w8a8.selection import rules

# Sibling layers that vLLM joins into one.
_JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
# By `model_type`, the parts whose layers vLLM builds in float, whatever the checkpoint says.
_ALWAYS_FLOAT = {
    "internvl_chat": ("mlp1",),
    **dict.fromkeys(("internvl", "interns1"), ("vision_tower", "multi_modal_projector")),
}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.\w+")
_WITHOUT_ROTATION = "Quantize with rotate=False, and calibrate to make up for it."


def export(model: PreTrainedModel, path: str | os.PathLike[str], *, tokenizer: Any = None) -> None:
    """Write a quantized model in the compressed-tensors format, for vLLM and SGLang.

    What vLLM could not run is refused with the remedy. The folder appears whole or not at all.

    Args:
        model: A model that was quantized or loaded with `W8A8Config`. It stays as it is.
        path: A folder that is new or empty.
        tokenizer: A tokenizer or processor to save beside it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"export() takes a model, not {type(model).__name__}. Load one with from_pretrained.")
    if any(getattr(module, "peft_config", None) for module in model.modules()):
        raise ValueError(
            "This model has PEFT adapters. Merge them, or serve them apart, beside an export with smooth=False."
        )
    if not isinstance(model, PreTrainedModel) or not rules.int8_modules(model):
        raise ValueError(f"This {type(model).__name__} is no transformers model that hf_w8a8 has quantized.")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"`tokenizer` takes a tokenizer or a processor, not {type(tokenizer).__name__}.")
    shard.refuse_if_split(model, "be exported")
    with described(model, for_export=True) as undividing:
        _check(model, model.config.quantization_config)
    if left := undividing.left(model):
        warnings.warn(
            f"vLLM cannot divide the input of {left[0]}, and no earlier module can take its divisor. {len(left)} such "
            "layers are rounded a second time. Quantize with smooth=False, or with rotate=False, to round them once.",
            stacklevel=2,
        )
    with staged_folder(path, model.name_or_path or None) as folder, described(model, for_export=True):
        model.save_pretrained(folder)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        write_config(model, folder)
        offer_card(model, folder, Path(path).name, is_export=True)
        code = (getattr(model.config, "auto_map", None) or {}).get("AutoConfig", "--")
        if "--" not in code and not (folder / f"{code.partition('.')[0]}.py").exists():  # "--" names a repository
            warnings.warn(
                f"vLLM reads this config with the checkpoint's own code, {code}. Copy the original's *.py files "
                "into the export, as `hf-w8a8 quantize` does.",
                stacklevel=2,
            )


def check_plan(model: PreTrainedModel, quantizer: W8A8Quantizer) -> None:
    """`export`'s refusals, for a float model on the meta device that `quantizer` has planned."""
    planned = copy.deepcopy(model)
    for name in quantizer._planned | quantizer._tied_heads:
        layer = planned.get_submodule(name)
        quantizer.recipe.convert(name, layer, layer.get_parameter("weight"))
    for name, _, stack in (each.rpartition(".") for each in quantizer.planned_stacks):
        quantizer.recipe.convert_stack(
            name, planned.get_submodule(name), stack, planned.get_parameter(f"{name}.{stack}")
        )
    quantizer.recipe.finish(planned)
    planned._weight_conversions = conversions_for_saving(planned)
    _check(planned, quantizer.quantization_config)


def write_config(model: PreTrainedModel, folder: Path) -> None:
    """The config.json of an export, for a quantized model, whose weights may be on the meta device."""
    config = model.config.quantization_config
    modules = dict(model.named_modules())
    is_rotated = any(map(rotation_of, modules.values()))
    is_rearranged = any(isinstance(each, WeightConverter) for each in conversions_for_saving(model))
    suits_transformers = not (is_rotated or is_rearranged or rules.stacked_experts(model))
    layout = dataclasses.replace(
        config._layout,
        float_layers=tuple(dict.fromkeys((*config._layout.float_layers, *_float_in_files(model)))),
        readers=frozenset({"vLLM", *["transformers"] * suits_transformers, *["SGLang"] * saving.suits_sglang(model)}),
    )
    entry = write_entry(config._options(), layout)

    model.config.save_pretrained(folder)
    fields = json.loads((folder / CONFIG_NAME).read_bytes()) | {"quantization_config": entry}
    (folder / CONFIG_NAME).write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    if is_rotated:
        warnings.warn(
            "This export is rotated, so only vLLM runs it, on CUDA and without tensor parallelism. SGLang fails to "
            f"load it. A plain export runs everywhere. {_WITHOUT_ROTATION}",
            stacklevel=3,
        )


def _float_in_files(model: PreTrainedModel) -> list[str]:
    """vLLM goes by the names in the files, and takes more for linear layers than transformers does, such as routers."""
    tables = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Embedding)}
    names = (name for name, _ in model.named_parameters(remove_duplicate=False) if name not in tables)
    found = []
    for key, tensor in headers_on_save(model, names).items():
        if tensor.is_floating_point() and tensor.ndim == 2 and key.endswith(".weight"):
            one_expert = _ONE_EXPERT.fullmatch(name := key.removesuffix(".weight"))
            is_stacked = one_expert and name not in model.config.quantization_config._layout.float_layers
            found.append(rf"re:{re.escape(one_expert[1])}\..*" if one_expert and is_stacked else name)
        elif tensor.is_floating_point() and tensor.ndim == 3 and (owner := key.rpartition(".")[0]).endswith("experts"):
            found.append(rf"re:{re.escape(owner)}\..*")
    return found


def _check(model: PreTrainedModel, config: W8A8Config) -> None:
    in_float = _ALWAYS_FLOAT.get(model.config.model_type, ())
    for name, module in model.named_modules():
        if isinstance(module, PartialLora):
            _refuse(f"vLLM has no Partial LoRA, as in {name}", "Run this model with `hf-w8a8 chat`, or in Python.")
        if isinstance(module, Int8Attention):
            _refuse(f"vLLM has no INT8 attention, as in {name}", "Quantize with activations='dynamic'.")
        if isinstance(module, W8A8Linear) and not set(in_float).isdisjoint(name.split(".")):
            _refuse(f"vLLM builds {name} in float", f"Name {' and '.join(in_float)} in modules_to_not_convert.")
        if isinstance(module, W8A8Linear):
            _check_layer(name, module)
        if isinstance(module, experts.W8A8Experts):
            _check_experts(model, name, module, config)
        if "input_divisor" in module._buffers and config.calibration:
            _refuse(
                f"the smoothing of {name} is not folded into an earlier module, and vLLM cannot divide its input",
                "Calibrate with folded_only=True.",
            )
        for group in _JOINED:
            parts = {part: child for part in group if isinstance(child := module._modules.get(part), nn.Linear)}
            if len({isinstance(child, W8A8Linear) for child in parts.values()}) > 1:
                _refuse(
                    f"vLLM joins {' and '.join(parts)} of {name}, and only some of them are INT8",
                    "Name all of them in modules_to_not_convert, or none.",
                )
            if len(set(map(rotation_of, parts.values()))) > 1:
                _refuse(f"vLLM joins {' and '.join(parts)} of {name}, whose rotations differ", _WITHOUT_ROTATION)

    for name, layer in _int8_heads(model).items():
        if getattr(model.config.get_text_config(), "tie_word_embeddings", False) or not name.endswith("lm_head"):
            _refuse(f"vLLM takes an INT8 head only as an untied lm_head, unlike {name}", "Leave out quantize_lm_head.")
        if rotation_of(layer):
            _refuse(f"vLLM does not rotate the input of {name}", f"Leave out quantize_lm_head. Or: {_WITHOUT_ROTATION}")
    has_parts = model.config.get_text_config() is not model.config
    if has_parts and any(map(rotation_of, model.modules())):
        _refuse("vLLM renames a composite model's layers, but not a rotation's list of them", _WITHOUT_ROTATION)


def _check_layer(name: str, layer: W8A8Linear) -> None:
    if issubclass(layer.float_class, Conv1D):
        _refuse(f"vLLM reads no INT8 Conv1D layer, such as {name}", "Serve this model with `hf-w8a8 serve`.")
    if rotation_of(layer) and layer.bias is not None:
        _refuse(f"vLLM rotates only layers without bias, and {name} has one", _WITHOUT_ROTATION)
    if layer.weight.shape[1] != layer.in_features:
        _refuse(f"the rotation pads the {layer.in_features} inputs of {name} to whole blocks", _WITHOUT_ROTATION)


def _check_experts(model: PreTrainedModel, name: str, module: experts.W8A8Experts, config: W8A8Config) -> None:
    if module.rotate:
        _refuse(f"vLLM does not rotate the inputs of experts, such as {name}", _WITHOUT_ROTATION)
    if config._is_static:
        _refuse(f"vLLM runs INT8 experts, such as {name}, only by token", "Quantize with activations='dynamic'.")
    if any(tensor.ndim != 2 for tensor in headers_on_save(model, [f"{name}.down_proj"]).values()):
        _refuse(
            f"vLLM reads INT8 experts one by one, and this checkpoint stores {name} as a stack",
            "Name 'experts' in modules_to_not_convert, or start from a checkpoint that stores them one by one.",
        )


def _int8_heads(model: PreTrainedModel) -> dict[str, nn.Module]:
    heads = lm_head.output_heads(model)
    return {name: layer for name, layer in model.named_modules() if layer in heads and isinstance(layer, W8A8Linear)}


def _refuse(cause: str, remedy: str) -> NoReturn:
    raise ValueError(f"Cannot export: {cause}. {remedy}")
