"""Phi-3 and Phi-4, whose checkpoints already hold merged projections."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers, window_of_config

DECODERS = [
    DecoderFamily(
        in_transformers("phi3", "Phi3DecoderLayer"),
        "Phi3RMSNorm",
        attention_options=window_of_config,
        qkv=("self_attn.qkv_proj",),
        up=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    )
]
