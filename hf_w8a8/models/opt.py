"""OPT, which static scales without rotation make INT8 throughout."""

from collections.abc import Container, Sequence

import torch
from torch import nn
from transformers.models.opt.modeling_opt import OPTAttention

from hf_w8a8.fusion.family import Int8DecoderFamily, in_transformers
from hf_w8a8.fusion.int8_attention import SCALES, Int8Attention
from hf_w8a8.subclassing import change_class

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
DECODERS = [
    Int8DecoderFamily(
        in_transformers("opt", "OPTDecoderLayer"),
        attention_norm="self_attn_layer_norm",
        out="self_attn.out_proj",
        mlp_norm="final_layer_norm",
        up=("fc1",),
        gated=False,
        activation="activation_fn",
        down="fc2",
    )
]


class Int8OPTAttention(Int8Attention, OPTAttention):
    pass


def attentions(model: nn.Module, int8_layers: Container[str]) -> dict[str, nn.Module]:
    """OPT's float attention modules whose three projections are among the named layers."""
    found = {name: module for name, module in model.named_modules() if type(module) is OPTAttention}
    return {name: found[name] for name in found if all(f"{name}.{part}" in int8_layers for part in PROJECTIONS)}


def convert_attention(attention: nn.Module, scales: Sequence[torch.Tensor]) -> None:
    change_class(attention, Int8OPTAttention)
    for name, scale in zip(SCALES, scales, strict=True):
        attention.register_buffer(name, scale)


def restore_attentions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Int8OPTAttention):
            change_class(module, OPTAttention)
            for name in SCALES:
                delattr(module, name)
