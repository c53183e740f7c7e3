"""Turns the fast paths around the INT8 layers on and off, and describes them for `summary`."""

import warnings
from collections import Counter

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import mix_in, original_class, remove_mixins
from hf_w8a8.config import W8A8Config
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion import switch
from hf_w8a8.fusion.candidates import candidates
from hf_w8a8.fusion.description import Attention
from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.fusion.proof.prover import Findings
from hf_w8a8.generation import mixin as generation
from hf_w8a8.generation.batching import FastBatching
from hf_w8a8.generation.decoder import unsupported_state
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.encoder import GraphedTower
from hf_w8a8.layers.adapters import is_peft
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.layers.patch_embedding import PatchProduct, cuts_patches
from hf_w8a8.models import describes_fusion, description_of, graph_mixin
from hf_w8a8.ops.dispatch import backend_for


def switch_on(model: nn.Module, config: W8A8Config) -> None:
    generators = []
    if config.fuse:
        _fuse_layers(model)
    for module in model.modules():
        if config.fuse and (mixin := graph_mixin(module)):
            mix_in(module, mixin)
            if _has_int8_layers(module):  # a tower that is left in float keeps its bits
                for convolution in filter(cuts_patches, module.modules()):
                    mix_in(convolution, PatchProduct)
        if isinstance(module, PreTrainedModel) and module.can_generate() and _has_int8_layers(module):
            generators.append(module)
    for generator in generators:
        generation.enable(generator, config.kv_cache, attends_plainly := config.fuse and _attends_plainly(generator))
        if attends_plainly:
            mix_in(generator, FastBatching)

    if config.kv_cache and all(reasons := [generation.why_no_cache(generator) for generator in generators]):
        cause = reasons[0] if reasons else "it does not generate"
        warnings.warn(f"kv_cache={config.kv_cache!r} has no effect on {type(model).__name__}: {cause}.", stacklevel=2)


def _fuse_layers(model: nn.Module) -> None:
    findings = Findings()
    for candidate in candidates(model, description_of):
        layer, family = candidate.layer, description_of(candidate.layer)
        if not _has_int8_layers(layer):
            continue
        homes = original_class(layer).__module__, *(family.borrows_from if family else ())
        declared = family if describes_fusion(family) else None
        fusion = switch.Fusion(declared, homes, candidate.likely_form(), candidate.config, findings)
        if reason := switch.fuse(layer, fusion):
            if not candidate.is_declared:
                switch.forget(layer)
            elif family or (fusion.signature and fusion.signature.cache in fusion.signature.names):
                log_once(f"{type(layer).__name__} runs unfused: {reason}")


def switch_off(model: nn.Module) -> None:
    for module in model.modules():
        switch.forget(module)
        generation.disable(module)
        # Adapters keep their mixins, which hold what was merged.
        if not isinstance(module, W8A8Experts | Int8Attention) and not is_peft(module):
            remove_mixins(module)


def describe(model: nn.Module) -> dict[str, str]:
    """The fields of a `Summary` that apply to the model."""
    if not _has_int8_layers(model):
        return {}
    fields = {"fusion": _describe_fusion(model)}
    if (generator := next(filter(generation.is_enabled, model.modules()), None)) is not None:
        fields["kv_cache"] = _describe_cache(generator)
        fields["graphs"] = _describe_graphs(
            generator, obstacle := unsupported_state(generator), "decode", graphs_of(generator).last_obstacle
        )
        if not obstacle:
            unfused = None if generator._w8a8_attends_plainly else "its attention is not fused in every layer"
            fields["prompt_graphs"] = _describe_graphs(
                generator, unfused, "prefill", graphs_of(generator).prompt_obstacle
            )
        if batching := graphs_of(generator).batching:
            fields["batching"] = batching
    for part in model.modules():
        if mixin := graph_mixin(part):
            obstacle = _why_no_graphs_of(part) if isinstance(part, mixin) else "fuse=False"
            field, kind = (
                ("tower_graphs", "encoder") if issubclass(mixin, GraphedTower) else ("prompt_graphs", "prefill")
            )
            fields[field] = _describe_graphs(part, obstacle, kind, graphs_of(part).last_obstacle)
    return fields


def _describe_fusion(model: nn.Module) -> str:
    fused, total, remarks = 0, 0, Counter[str]()
    for candidate in candidates(model, description_of):
        reason: str | None = "fuse=False, or no INT8 layer in it"
        called: list[str] = []
        if fusion := switch.fusion_of(candidate.layer):
            reason, called = fusion.state(candidate.layer)
        elif not candidate.is_declared:
            continue
        fused, total = fused + (reason is None), total + 1
        remarks.update([reason] if reason else [f"{path} is called as it is" for path in dict.fromkeys(called)])
    if not total:
        return "none (it has no layers of residual branches that we know)"
    causes = "; ".join(f"{count} x {remark}" for remark, count in remarks.items())
    return f"{fused} of {total}" + (f" ({causes})" if causes else "")


def _describe_cache(model: PreTrainedModel) -> str:
    if any(isinstance(module, Int8Attention) for module in model.modules()):
        return "INT8, at static scales"
    if model._w8a8_kv_cache is None:
        return "float"
    if reason := generation.why_no_cache(model):
        return f"float ({reason})"
    return f"float in the last call ({reason})" if (reason := graphs_of(model).cache_obstacle) else "INT8"


def _why_no_graphs_of(part: PreTrainedModel) -> str | None:
    if reason := graphs_of(part).look_over(part):
        return reason
    device = next(part.parameters()).device
    return None if backend_for(device).kernels else f"the kernels do not run on {device}"


def _describe_graphs(model: PreTrainedModel, obstacle: str | None, kind: str, in_last_call: str | None) -> str:
    if obstacle:
        return f"none ({obstacle})"
    count, use = graphs_of(model).count(kind), "first" if kind == "decode" else "second"
    state = f"{count} captured" if count else f"captured on {use} use"
    return f"none in the last call ({in_last_call})" if in_last_call else state


def _attends_plainly(model: PreTrainedModel) -> bool:
    """Where a decoder's attention is fused in every layer, we know all that it asks of an attention function."""
    config = model.config.get_text_config(decoder=True)
    fusions = [fusion for module in model.modules() if (fusion := switch.fusion_of(module)) and fusion.config is config]
    is_known = len(fusions) == getattr(config, "num_hidden_layers", None) and all(map(_hands_on_its_options, fusions))
    is_known = is_known and not any(isinstance(module, Int8Attention) for module in model.modules())
    return is_known and getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)


def _hands_on_its_options(fusion: switch.Fusion) -> bool:
    """The engine describes its batch in keywords. A family's file vouches for a layer that could not be probed yet."""
    if (proof := fusion.proofs.get(fusion.form)) is None:
        return isinstance(fusion.family, DecoderFamily)
    body = proof.description.branches[0].body if proof.description else None
    takes_cache = fusion.signature is not None and fusion.signature.cache == CACHE
    return isinstance(body, Attention) and takes_cache and body.is_cached and body.keywords.all_but


def _has_int8_layers(module: nn.Module) -> bool:
    return any(isinstance(child, W8A8Linear | W8A8Experts) for child in module.modules())
