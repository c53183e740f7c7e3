"""StarCoder2: LayerNorm, and an MLP without a gate."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers, window_of_config

DECODERS = [
    DecoderFamily(
        in_transformers("starcoder2", "Starcoder2DecoderLayer"),
        attention_options=window_of_config,
        up=("mlp.c_fc",),
        gated=False,
        activation="mlp.act",
        down="mlp.c_proj",
    )
]
