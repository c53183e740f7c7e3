"""Which linear layers and experts of a model become INT8, and why the others do not."""

import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from transformers import Conv1D, PreTrainedModel

from hf_w8a8.checkpoint.key_mapping import weights_that_cannot_be_saved
from hf_w8a8.config import METHOD, W8A8Config
from hf_w8a8.layers.experts import W8A8Experts, is_experts, routers_in, stack_names, stack_shapes
from hf_w8a8.layers.linear import W8A8Linear, features, is_linear
from hf_w8a8.layers.lm_head import output_heads
from hf_w8a8.layers.partial_lora import PartialLora, PartialLoraLinear
from hf_w8a8.ops.reference import MAX_WIDTH
from hf_w8a8.selection.weight_readers import directly_read_layers

# Subclasses whose own `forward` is known to compute the plain product.
_PLAIN_SUBCLASSES = {"FalconLinear"}
ASKED_FOR = "in modules_to_not_convert"
_REARRANGED = "the checkpoint stores it in another arrangement"
LOW_RANK = "low-rank branch"
PUBLISHED_OPT = "Int8OPTForCausalLM"


def is_published_opt(model: nn.Module) -> bool:
    """Whether its checkpoint is one of SmoothQuant's, which hold INT8 codes under a plain OPT config."""
    return PUBLISHED_OPT in (getattr(getattr(model, "config", None), "architectures", None) or ())


def check_is_float(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, W8A8Linear | W8A8Experts) or getattr(module, "hf_quantizer", None) is not None:
            method = getattr(module, "quantization_method", METHOD)
            raise ValueError(f"This model is already quantized ({getattr(method, 'value', method)}).")
        if is_published_opt(module):
            raise ValueError("This model holds INT8 codes that were read as floats. Import hf_w8a8 before loading it.")
        if getattr(module, "peft_config", None):
            raise ValueError("This model has PEFT adapters. Merge them first, or add them after quantizing.")


def linear_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if is_linear(module)}


def int8_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, W8A8Linear | W8A8Experts)}


def expert_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that have an INT8 form, or are in it."""
    return {name: module for name, module in model.named_modules() if is_experts(module)}


def stacked_experts(model: nn.Module) -> dict[str, torch.Tensor]:
    """Float or INT8, and also in modules that we do not know."""
    return {
        name: tensor
        for name, tensor in model.named_parameters()
        if tensor.ndim == 3
        and ("expert" in name or type(model.get_submodule(name.rpartition(".")[0])).__name__.endswith("Experts"))
    }


def matches_fp32_pattern(parameter_name: str, patterns: Iterable[str]) -> bool:
    """As transformers reads a model's keep-in-float32 lists: globs that may match anywhere in the name."""
    return any(re.search(pattern.replace("*", ".*"), parameter_name) for pattern in patterns)


def float_reasons(model: nn.Module, config: W8A8Config) -> dict[str, str]:
    """The linear layers of a float model that stay float, each with the first reason that applies."""
    layers = linear_layers(model)
    reasons: dict[str, str] = {}
    for name, reason in _all_reasons(model, layers, config):
        reasons.setdefault(name, reason)
    return reasons


def expert_reasons(model: nn.Module, config: W8A8Config) -> dict[str, str]:
    """The same for `expert_modules`. Both stacks of a module stay float if one must."""
    modules, reasons = expert_modules(model), {}
    stacks = {name: [f"{name}.{stack}" for stack in stack_names(module)] for name, module in modules.items()}
    unsavable = _unsavable(model, (stack for own in stacks.values() for stack in own)) if modules else set()
    in_fp32, tied = _kept_in_fp32(model), _tied_weights(model)
    for name, module in modules.items():
        others = {own for own, _ in module.named_parameters() if own.removesuffix("_bias") not in stack_names(module)}
        if any(_names_module(pattern, stack) for pattern in config.modules_to_not_convert for stack in stacks[name]):
            reasons[name] = ASKED_FOR
        elif any(matches_fp32_pattern(stack, in_fp32) for stack in stacks[name]):
            reasons[name] = "the model keeps it in float32"
        elif tied.intersection(stacks[name]):
            reasons[name] = "tied weight"
        elif others or getattr(module, "has_post_expert_norm", False):
            reasons[name] = f"{type(module).__name__} is more than two products and a gate"
        elif any(0 in shape or shape[2] > MAX_WIDTH for shape in stack_shapes(module).values()):
            reasons[name] = f"empty, or wider than {MAX_WIDTH} inputs"
        elif unsavable.intersection(stacks[name]):
            reasons[name] = _REARRANGED
    return reasons


def warn_of_float_experts(model: nn.Module, reasons: dict[str, str]) -> None:
    """They hold most of a model's weights, so nobody should have to find out from its size."""
    stacks = (item for item in stacked_experts(model).items() if reasons.get(item[0].rpartition(".")[0]) != ASKED_FOR)
    if size := sum(tensor.nbytes for _, tensor in stacks if tensor.is_floating_point()):
        share = size / sum(parameter.nbytes for parameter in model.parameters())
        message = f"Stacked expert weights stay float. They are {share:.0%} of the model's bytes; summary() says why."
        warnings.warn(message, stacklevel=2)


def warn_of_unmatched_names(model: nn.Module, modules_to_not_convert: list[str]) -> None:
    names = [name for name, _ in model.named_modules(remove_duplicate=False)] + list(stacked_experts(model))
    for pattern in modules_to_not_convert:
        if not any(_names_module(pattern, name) for name in names):
            message = f"{pattern!r} in `modules_to_not_convert` matches no module of {type(model).__name__}."
            warnings.warn(message, stacklevel=2)


def refuse_if_nothing_is_left(model: nn.Module, reasons: dict[str, str]) -> None:
    if reasons.keys() >= {*linear_layers(model), *expert_modules(model)}:
        counts = "; ".join(f"{count} x {reason}" for reason, count in Counter(reasons.values()).items())
        cause = f"all its linear layers stay float ({counts})" if reasons else "it has no nn.Linear or Conv1D layer"
        raise ValueError(f"{type(model).__name__} has nothing to quantize: {cause}.")


def _all_reasons(model: nn.Module, layers: dict[str, nn.Module], config: W8A8Config) -> Iterator[tuple[str, str]]:
    heads, tied, readers = _heads(model), _tied_weights(model), directly_read_layers(model)
    in_fp32 = _kept_in_fp32(model)
    routers, asked_for = _routers(model), output_heads(model) if config.quantize_lm_head else set()
    unsavable = _unsavable(model, (f"{name}.weight" for name in layers))
    low_rank = {half for layer in layers.values() if isinstance(layer, PartialLora) for half in layer.children()}

    for name, layer in layers.items():
        if layer in low_rank:
            yield name, LOW_RANK
        if layer in heads and layer not in asked_for:
            yield name, "output head"
        if f"{name}.weight" in tied and layer not in asked_for:
            yield name, "tied weight"
        if matches_fp32_pattern(f"{name}.weight", in_fp32):
            yield name, "the model keeps it in float32"
        if any(_names_module(pattern, name) for pattern in config.modules_to_not_convert):
            yield name, ASKED_FOR
        if layer in routers:
            yield name, "router of a mixture of experts"
        if layer in readers:
            yield name, f"{readers[layer]} reads its weight directly"
        if not is_plain(layer):
            yield name, f"{type(layer).__name__} is more than a plain product"
        elif 0 in features(layer) or features(layer)[1] > MAX_WIDTH:
            yield name, f"empty, or wider than {MAX_WIDTH} inputs"
        if f"{name}.weight" in unsavable:
            yield name, _REARRANGED


def _unsavable(model: nn.Module, weights: Iterable[str]) -> set[str]:
    return weights_that_cannot_be_saved(model, weights) if isinstance(model, PreTrainedModel) else set()


def _names_module(pattern: str, name: str) -> bool:
    """As in transformers, a pattern may match a name's end; it may also match whole parts anywhere in it."""
    if pattern.startswith("re:"):  # llm-compressor's patterns match from a name's start
        parts = name.split(".")
        return any(re.match(pattern[3:], ".".join(parts[: end + 1])) for end in range(len(parts)))
    pattern = pattern.removesuffix(".weight").rstrip(".")
    return re.search(rf"(^|\.)(?:{pattern})(\.|$)|(?:{pattern})$", name, re.IGNORECASE) is not None


def is_plain(layer: nn.Module) -> bool:
    """Whether we know all that a module computes from its weight."""
    if not is_linear(layer) or type(layer) is PartialLoraLinear:
        return is_linear(layer)
    own = dict(layer.named_parameters())
    forward_is_plain = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
    return (forward_is_plain or type(layer).__name__ in _PLAIN_SUBCLASSES) and own.keys() - {"bias"} == {"weight"}


def _heads(model: nn.Module) -> set[nn.Module]:
    """Output embeddings, and what follows the last backbone: classifiers, span scorers, projections."""
    heads = {module for head in output_heads(model) for module in head.modules()}
    after_backbone: list[nn.Module] = []
    for child in reversed(list(model.children())):
        if any(isinstance(module, PreTrainedModel) for module in child.modules()):
            return heads.union(after_backbone)
        # A numbered block with layers inside it belongs to a stack, which is no head.
        after_backbone += [module for name, module in child.named_modules() if not re.search(r"(^|\.)\d+\.", name)]
    return heads


def _tied_weights(model: nn.Module) -> set[str]:
    """Those that transformers will tie after loading, and those that are shared already."""
    declared = getattr(model, "all_tied_weights_keys", {})
    parameters = list(model.named_parameters(remove_duplicate=False))
    uses = Counter(id(parameter) for _, parameter in parameters)
    return {*declared, *declared.values(), *(name for name, parameter in parameters if uses[id(parameter)] > 1)}


def _kept_in_fp32(model: nn.Module) -> set[str]:
    lists = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
    return {pattern for attribute in lists for pattern in getattr(model, attribute, None) or ()}


def _routers(model: nn.Module) -> set[nn.Module]:
    """Rounding their logits would send tokens to other experts, and they are tiny."""
    routers = (model.get_submodule(path).get_submodule(name) for path, name in routers_in(model))
    return {module for router in routers for module in router.modules()}
