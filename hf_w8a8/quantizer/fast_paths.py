"""Turns the fast paths around the INT8 layers on and off, and describes them for `summary`."""

import warnings
from collections import Counter

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.attention.int8 import Int8Attention
from hf_w8a8.compat.class_swap import mix_in, remove_mixins
from hf_w8a8.config import W8A8Config
from hf_w8a8.fusion import switch
from hf_w8a8.fusion.family import DecoderFamily, MixtureFamily
from hf_w8a8.generation import mixin as generation
from hf_w8a8.generation import stepper
from hf_w8a8.generation.batching import FastBatching
from hf_w8a8.graphs.cache import pool_of
from hf_w8a8.graphs.encoder import GraphedTower
from hf_w8a8.graphs.prefill import GraphedPrompt
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.patch_embedding import PatchProduct, cuts_patches
from hf_w8a8.models import family_of, graph_mixin
from hf_w8a8.ops.dispatch import route_for


def switch_on(model: nn.Module, config: W8A8Config) -> None:
    generators = []
    for module in model.modules():
        if config.fuse and (family := family_of(module)) and _has_int8_layers(module):
            switch.fuse(module, family)
        if config.fuse and (mixin := graph_mixin(module)):
            mix_in(module, mixin)
            if _has_int8_layers(module):  # a tower that is left in float keeps its bits
                for convolution in filter(cuts_patches, module.modules()):
                    mix_in(convolution, PatchProduct)
        if isinstance(module, PreTrainedModel) and module.can_generate() and _has_int8_layers(module):
            generators.append(module)
    for generator in generators:
        generation.enable(generator, config.kv_cache)
        if config.fuse and _attends_plainly(generator):
            mix_in(generator, FastBatching)

    if config.kv_cache and all(reasons := [generation.why_no_cache(generator) for generator in generators]):
        cause = reasons[0] if reasons else "it does not generate"
        warnings.warn(f"kv_cache={config.kv_cache!r} has no effect on {type(model).__name__}: {cause}.", stacklevel=2)


def switch_off(model: nn.Module) -> None:
    for module in model.modules():
        switch.forget(module)
        generation.disable(module)
        # Adapters keep their mixins, which hold what was merged.
        if not isinstance(module, W8A8Experts | Int8Attention) and not type(module).__module__.startswith("peft."):
            remove_mixins(module)


def describe(model: nn.Module) -> dict[str, str]:
    """The fields of a `Summary` that apply to the model."""
    if not _has_int8_layers(model):
        return {}
    fields = {"fusion": _describe_fusion(model)}
    if (generator := next(filter(generation.is_enabled, model.modules()), None)) is not None:
        fields["kv_cache"] = _describe_cache(generator)
        fields["graphs"] = _describe_graphs(generator, stepper.why_not_now(generator))
        if batching := pool_of(generator).batching:
            fields["batching"] = batching
    for part in model.modules():
        if mixin := graph_mixin(part):
            obstacle = _why_no_graphs_of(part) if isinstance(part, mixin) else "fuse=False"
            fields["tower_graphs" if issubclass(mixin, GraphedTower) else "prompt_graphs"] = _describe_graphs(
                part, obstacle
            )
    return fields


def _describe_fusion(model: nn.Module) -> str:
    layers = [(module, family) for module in model.modules() if (family := family_of(module))]
    if not layers:
        return "none (this model family has no fused block)"
    reasons = Counter(switch.why_unfused(*layer) for layer in layers)
    fused = reasons.pop(None, 0)
    causes = "; ".join(f"{count} x {reason}" for reason, count in reasons.items())
    return f"{fused} of {len(layers)}" + (f" ({causes})" if causes else "")


def _describe_cache(model: PreTrainedModel) -> str:
    if any(isinstance(module, Int8Attention) for module in model.modules()):
        return "INT8, at static scales"
    if model._w8a8_kv_cache is None:
        return "float"
    if reason := generation.why_no_cache(model):
        return f"float ({reason})"
    return f"float in the last call ({reason})" if (reason := pool_of(model).cache_obstacle) else "INT8"


def _why_no_graphs_of(part: PreTrainedModel) -> str | None:
    if reason := pool_of(part).look_over(part):
        return reason
    device = next(part.parameters()).device
    return None if route_for(device).cache else f"the kernels do not run on {device}"


def _describe_graphs(model: PreTrainedModel, obstacle: str | None) -> str:
    if obstacle:
        return f"none ({obstacle})"
    pool, use = pool_of(model), "second" if isinstance(model, GraphedPrompt | GraphedTower) else "first"
    state = f"{len(pool.steps)} captured" if pool.steps else f"captured on {use} use"
    return f"none in the last call ({pool.last_obstacle})" if pool.last_obstacle else state


def _attends_plainly(model: PreTrainedModel) -> bool:
    """Of the decoders that we fuse, we know all that they ask of an attention function."""
    config = model.config.get_text_config(decoder=True)
    is_known = any(type(family_of(module)) in (DecoderFamily, MixtureFamily) for module in model.modules())
    return is_known and getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def _has_int8_layers(module: nn.Module) -> bool:
    return any(isinstance(child, W8A8Linear | W8A8Experts) for child in module.modules())
