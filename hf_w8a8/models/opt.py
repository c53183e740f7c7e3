"""OPT, which static scales without rotation make INT8 throughout."""

from collections.abc import Container, Sequence

import torch
from torch import nn

from hf_w8a8.attention.int8_module import SCALES, Int8Attention
from hf_w8a8.compat.class_swap import class_path, mix_in, remove_mixins
from hf_w8a8.fusion.family import DecoderFamily, in_transformers

PROJECTIONS = ("q_proj", "k_proj", "v_proj")
_ATTENTION = in_transformers("opt", "OPTAttention")
UNFUSED = [
    DecoderFamily(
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


def attentions(model: nn.Module, int8_layers: Container[str]) -> dict[str, nn.Module]:
    """OPT's float attention modules whose three projections are among the named layers."""
    floats = ((name, module) for name, module in model.named_modules() if not isinstance(module, Int8Attention))
    found = {name: module for name, module in floats if class_path(module) == _ATTENTION}
    return {name: found[name] for name in found if all(f"{name}.{part}" in int8_layers for part in PROJECTIONS)}


def convert_attention(attention: nn.Module, scales: Sequence[torch.Tensor]) -> None:
    mix_in(attention, Int8Attention)
    for name, scale in zip(SCALES, scales, strict=True):
        attention.register_buffer(name, scale)


def restore_attentions(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Int8Attention):
            remove_mixins(module)
            for name in SCALES:
                delattr(module, name)
