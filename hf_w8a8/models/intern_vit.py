"""InternViT: as transformers' InternVL and Intern-S1 have it, and under its authors' names."""

from hf_w8a8.fusion.family import EncoderFamily, in_transformers
from hf_w8a8.graphs import GraphedTower

_HOME = "hf_w8a8.remote_code.internvl"

ENCODERS = [
    EncoderFamily(
        in_transformers("internvl", "InternVLVisionLayer"),
        "InternVLVisionRMSNorm",
        attention="attention",
        attention_norm="layernorm_before",
        qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
        qk_norms=("attention.q_norm", "attention.k_norm"),
        out="attention.projection_layer",
        mlp_norm="layernorm_after",
        layer_scales=("lambda_1", "lambda_2"),
    ),
    EncoderFamily(
        f"{_HOME}.vision.InternVisionEncoderLayer",
        "InternVLVisionRMSNorm",
        borrows_from=("transformers.models.internvl.",),
        attention="attn",
        attention_norm="norm1",
        qkv=("attn.qkv",),
        qk_norms=("attn.q_norm", "attn.k_norm"),
        out="attn.proj",
        mlp_norm="norm2",
        layer_scales=("ls1", "ls2"),
    ),
]
GRAPHED = dict.fromkeys(
    [
        in_transformers("internvl", "InternVLVisionModel"),
        f"{_HOME}.vision.InternVisionModel",
        f"{_HOME}.intern_s1.InternS1VisionModel",
    ],
    GraphedTower,
)
