"""Completes a model's plan for tensor parallelism: it gains the image towers, and loses what cannot be divided."""

import re
from collections.abc import Container, Iterator, Mapping

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.fusion.family import EncoderFamily
from hf_w8a8.models import description_of

_GATHERED, _SCATTERED = "colwise_gather_output", "rowwise_split_input"


def complete_plan(model: PreTrainedModel, processes: int, rearranged: Container[nn.Module]) -> None:
    """`rearranged` are the layers whose rows the files hold in another order, or together with those of others."""
    plan = model._tp_plan
    for name, layer in model.named_modules():
        if isinstance(family := description_of(layer), EncoderFamily) and not _rules_under(plan, name):
            for styles in _encoder_styles(layer, family, processes):
                if not any(layer.get_submodule(child) in rearranged for child in styles):
                    plan |= {_rule(f"{name}.{child}"): style for child, style in styles.items()}
    for name in list(_attentions_with_cut_heads(model, plan, processes)):
        for rule in _rules_under(plan, name):
            del plan[rule]
    _keep_odd_vocabulary_whole(model, plan, processes)


def check_heads(model: PreTrainedModel, processes: int) -> None:
    """The user's own rules come in after `complete_plan`."""
    for name in _attentions_with_cut_heads(model, model.tp_plan, processes):
        raise ValueError(
            f"The heads of {name} cannot be divided among {processes} processes. "
            "Leave its layers out of `tp_plan`, so that it stays whole."
        )


def _encoder_styles(layer: nn.Module, family: EncoderFamily, processes: int) -> Iterator[dict[str, str]]:
    """Those of the MLP, and those of the attention."""
    children = dict(layer.named_modules())
    if not all(
        isinstance(children.get(name), nn.Linear) for name in (*family.qkv, family.out, *family.up, family.down)
    ):
        return
    if not family.gated or len(family.up) == 2:
        yield dict.fromkeys(family.up, "colwise") | {family.down: "rowwise"}
    else:  # the layer's own code cuts one output into gate and value
        yield {family.up[0]: _GATHERED, family.down: _SCATTERED}
    # These attentions count on seeing all heads, and some normalize across them. So only their weights are divided.
    if children[family.out].in_features // getattr(children[family.attention], family.head_size) % processes == 0:
        yield dict.fromkeys(family.qkv, _GATHERED) | {family.out: _SCATTERED}


def _attentions_with_cut_heads(model: nn.Module, plan: Mapping[str, str], processes: int) -> Iterator[str]:
    for name, module in model.named_modules():
        if not type(module).__name__.endswith("Attention"):
            continue
        split = [child for path, child in module.named_children() if plan.get(_rule(f"{name}.{path}")) == "colwise"]
        config, size = getattr(module, "config", None), getattr(module, "head_dim", None)
        counts = [getattr(config, field, None) for field in ("num_attention_heads", "num_key_value_heads")]
        counts += [child.out_features // size for child in split if size and isinstance(child, nn.Linear)]
        if split and any(isinstance(count, int) and count % processes for count in counts):
            yield name


def _keep_odd_vocabulary_whole(model: PreTrainedModel, plan: dict[str, str], processes: int) -> None:
    """transformers 5.17 cannot gather parts of unequal size. The embedding may be tied to the head."""
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and head.out_features % processes:
        for name, module in model.named_modules():
            if module is head or isinstance(module, nn.Embedding):
                plan.pop(_rule(name), None)


def _rules_under(plan: Mapping[str, str], name: str) -> list[str]:
    return [rule for rule in plan if rule.startswith(f"{_rule(name)}.")]


def _rule(name: str) -> str:
    """A plan has one rule for all the layers of a stack."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name)
