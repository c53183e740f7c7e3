"""Turns the fast paths around the INT8 layers on and off, and describes them for `summary`."""

import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.attention.int8_module import Int8Attention
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.class_swap import mix_in, original_class, remove_mixins
from hf_w8a8.config import W8A8Config
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion import switch
from hf_w8a8.fusion.candidates import Candidate, candidates
from hf_w8a8.fusion.description import Attention, Delta, Latent
from hf_w8a8.fusion.family import DecoderFamily
from hf_w8a8.fusion.proof.prover import Findings
from hf_w8a8.generation import mixin as generation
from hf_w8a8.generation.batching import FastBatching
from hf_w8a8.generation.decoder import fusions_of, unsupported_state
from hf_w8a8.generation.text_model import GraphedText
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.encoder import PLAIN_CALLS_ON_CPU, GraphedTower
from hf_w8a8.graphs.text_encoder import GraphedTextEncoder, is_text_encoder, why_none_on_cpu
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
        for part, mixin in _graphed_parts(model):
            mix_in(part, mixin)
            if _has_int8_layers(part):  # a tower that is left in float keeps its bits
                for convolution in filter(cuts_patches, part.modules()):
                    mix_in(convolution, PatchProduct)
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and module.can_generate() and _has_int8_layers(module):
            generators.append(module)
    for generator in generators:
        mixers = _mixers_of(generator) if config.fuse else []
        generation.enable(generator, config.kv_cache, bool(mixers), any(isinstance(each, Latent) for each in mixers))
        if mixers and all(map(_serves_batches, mixers)):
            mix_in(generator, FastBatching)

    if config.kv_cache and all(reasons := [generation.why_no_cache(generator) for generator in generators]):
        cause = reasons[0] if reasons else "it does not generate"
        warnings.warn(f"kv_cache={config.kv_cache!r} has no effect on {type(model).__name__}: {cause}.", stacklevel=2)


def _graphed_parts(module: nn.Module, is_in_decoder: bool = False) -> Iterator[tuple[Any, type]]:
    """With the mixin that gives each its graphs. A decoder's stack serves as a text encoder only without its head."""
    if isinstance(module, PreTrainedModel) and module.can_generate():
        is_in_decoder = not module.config.is_encoder_decoder
    mixin = graph_mixin(module)
    if mixin and (
        mixin is not GraphedTextEncoder or (not is_in_decoder and is_text_encoder(module) and _has_int8_layers(module))
    ):
        yield module, mixin
    for child in module.children():
        yield from _graphed_parts(child, is_in_decoder)


def _fuse_layers(model: nn.Module) -> None:
    findings = Findings()
    for candidate in candidates(model, description_of):
        layer = candidate.layer
        if not (reason := _fuse(candidate, findings)):
            continue
        if not candidate.is_declared:
            switch.forget(layer)
            continue
        _fuse_parts(candidate, findings)
        parts, signature = _fused_parts(layer), vars(layer)[switch.FUSION].signature
        is_expected = description_of(layer) or (signature and signature.cache in signature.names)
        if is_expected and not _are_all_of(layer, parts):
            but_for = f", but for its {' and '.join(parts)}" if parts else ""
            log_once(f"{type(layer).__name__} runs unfused{but_for}: {reason}")


def _fuse(candidate: Candidate, findings: Findings) -> str | None:
    """Gives the reason if no description holds."""
    layer, family = candidate.layer, description_of(candidate.layer)
    if not _has_int8_layers(layer):
        return None
    homes = original_class(layer).__module__, *(family.borrows_from if family else ())
    declared, forms = family if describes_fusion(family) else None, candidate.likely_forms()
    fusion = switch.Fusion(declared, homes, forms[0], candidate.config, findings, candidate.encodes_text)
    return switch.fuse(layer, fusion, forms)


def _fuse_parts(candidate: Candidate, findings: Findings) -> None:
    """A layer that is no sum of branches may still hold an attention or an MLP that we know."""
    for part in candidate.parts():
        if _fuse(part, findings):
            switch.forget(part.layer)
            _fuse_parts(part, findings)


def _fused_parts(layer: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in layer.named_modules() if path and switch.fusion_of(part)}


def _are_all_of(layer: nn.Module, parts: dict[str, nn.Module]) -> bool:
    """Whether no weight lies outside the parts."""
    return bool(parts) and {weight for part in parts.values() for weight in part.parameters()} == set(
        layer.parameters()
    )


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
    generator: Any = next(filter(generation.is_enabled, model.modules()), None)
    if generator is not None:
        fields["kv_cache"] = _describe_cache(generator)
        fields["graphs"] = _describe_graphs(
            generator, obstacle := unsupported_state(generator), "decode", graphs_of(generator).last_obstacle
        )
        if not obstacle:
            is_served = generator._w8a8_mixes_plainly or generator.config.is_encoder_decoder
            unfused = graphs_of(generator).division if is_served else "its attention is not fused in every layer"
            reader = next((part for part in generator.modules() if isinstance(part, GraphedText)), generator)
            fields["prompt_graphs"] = _describe_graphs(reader, unfused, "prefill", graphs_of(reader).prompt_obstacle)
        if batching := graphs_of(generator).batching:
            fields["batching"] = batching
    for part, mixin in _graphed_parts(model):
        obstacle = _why_no_graphs_of(part) if isinstance(part, mixin) else "fuse=False"
        field = "tower" if issubclass(mixin, GraphedTower) else "text" if mixin is GraphedTextEncoder else "prompt"
        kind = "prefill" if field == "prompt" else "encoder"
        fields[f"{field}_graphs"] = _describe_graphs(part, obstacle, kind, graphs_of(part).last_obstacle)
    return fields


def _describe_fusion(model: nn.Module) -> str:
    fused, total, remarks = 0, 0, Counter[str]()
    for candidate in candidates(model, description_of):
        reason: str | None = "fuse=False, or no INT8 layer in it"
        notes: list[str] = []
        if switch.fusion_of(candidate.layer):
            reason, notes = _state_of(candidate.layer)
        elif not candidate.is_declared:
            continue
        fused, total = fused + (reason is None), total + 1
        remarks.update(filter(None, [reason, *notes]))
    if not total:
        return "none (it has no layers of residual branches that we know)"
    causes = "; ".join(f"{count} x {remark}" for remark, count in remarks.items())
    return f"{fused} of {total}" + (f" ({causes})" if causes else "")


def _state_of(layer: nn.Module, prefix: str = "") -> tuple[str | None, list[str]]:
    """Why a layer is not fused whole, and what else to say of it."""
    reason, called = vars(layer)[switch.FUSION].state(layer)
    notes = [f"{prefix}{path} is called as it is" for path in dict.fromkeys(called)]
    states = {path: (part, *_state_of(part, f"{path}.")) for path, part in _fused_parts(layer).items()}
    running = {path: part for path, (part, obstacle, _) in states.items() if not obstacle}
    notes += (note for _, _, of_part in states.values() for note in of_part)
    if _are_all_of(layer, running):
        return None, notes
    return reason, [f"{path} is fused by itself" for path in running] + notes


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
    if isinstance(part, GraphedTextEncoder) and backend_for(device).attend_on_cpu:
        return why_none_on_cpu(part)
    return None if backend_for(device).kernels else f"the kernels do not run on {device}"


def _describe_graphs(model: PreTrainedModel, obstacle: str | None, kind: str, in_last_call: str | None) -> str:
    if obstacle:
        return f"none ({obstacle})"
    if count := graphs_of(model).count(kind):
        state = f"{count} captured"
    elif backend_for(next(model.parameters()).device).kernels is None:
        state = f"captured after {PLAIN_CALLS_ON_CPU} calls of one shape"
    else:
        state = f"captured on {'first' if kind == 'decode' else 'second'} use"
    graphs = (graph for key, graph in list(graphs_of(model).captured.items()) if key.kind == kind)
    if breaks := sorted({name for graph in graphs for name in getattr(graph, "breaks", ())}):
        state += f", with {' and '.join(breaks)} run from Python"
    return f"none in the last call ({in_last_call})" if in_last_call else state


def _mixers_of(model: PreTrainedModel) -> list[Any]:
    """The first body of each of a decoder's layers, if we know all that they do with several tokens. Else nothing."""
    config, mixers = model.config.get_text_config(decoder=True), [_mixer_of(fusion) for fusion, _ in fusions_of(model)]
    is_known = len(mixers) == getattr(config, "num_hidden_layers", None) and all(mixers)
    is_known = is_known and not any(isinstance(module, Int8Attention) for module in model.modules())
    is_causal = getattr(config, "is_causal", True) and getattr(config, "use_bidirectional_attention", None) in (
        None,
        False,
        "vision",
    )
    return mixers if is_known and is_causal and not getattr(config, "attention_chunk_size", None) else []


def _mixer_of(fusion: switch.Fusion) -> Any:
    """A family's file vouches for a layer that could not be probed yet."""
    if (proof := fusion.proofs.get(fusion.form)) is None:
        return fusion.family if isinstance(fusion.family, DecoderFamily) else None
    if proof.description is None or fusion.signature is None or fusion.signature.cache != CACHE:
        return None
    body = proof.description.branches[0].body
    attention = body.attention if isinstance(body, Latent) else body
    is_ours = (
        isinstance(attention, Attention)
        and (attention.is_cached or attention.borrows is not None)
        and attention.keywords.all_but
    )
    return body if is_ours or isinstance(body, Delta) else None


def _serves_batches(mixer: Any) -> bool:
    """Whether our attention for continuous batching, which the engine reaches through keywords, can serve it."""
    return isinstance(mixer, DecoderFamily) or (
        isinstance(mixer, Attention) and not (mixer.sinks or mixer.borrows is not None or mixer.head_dim > 256)
    )


def _has_int8_layers(module: nn.Module) -> bool:
    return any(isinstance(child, W8A8Linear | W8A8Experts) for child in module.modules())
