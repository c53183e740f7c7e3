"""ViT and DINOv2."""

import functools

from hf_w8a8.fusion.family import EncoderFamily, in_transformers
from hf_w8a8.graphs import GraphedTower

_vit = functools.partial(
    EncoderFamily,
    attention="attention",
    scaling="scaling",
    passes_options=True,
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    out="attention.o_proj",
)
_dino = functools.partial(
    _vit,
    in_transformers("dinov2", "Dinov2Layer"),
    attention_norm="norm1",
    mlp_norm="norm2",
    layer_scales=("layer_scale1.lambda1", "layer_scale2.lambda1"),
)
_dino_of_5_17 = functools.partial(
    _dino,
    attention="attention.attention",
    head_size="attention_head_size",
    qkv=("attention.attention.query", "attention.attention.key", "attention.attention.value"),
    out="attention.output.dense",
)

ENCODERS = [
    _vit(in_transformers("vit", "ViTLayer"), attention_norm="layernorm_before", mlp_norm="layernorm_after"),
    _dino(),
    _dino(up=("mlp.gate_proj", "mlp.up_proj"), gated=True, activation="mlp.act_fn", down="mlp.down_proj"),
    _dino_of_5_17(activation="mlp.activation"),
    _dino_of_5_17(up=("mlp.weights_in",), gated=True, activation=None, down="mlp.weights_out"),
]
GRAPHED = dict.fromkeys([in_transformers("vit", "ViTModel"), in_transformers("dinov2", "Dinov2Model")], GraphedTower)
