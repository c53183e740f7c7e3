"""Mixtral and Qwen3-MoE, whose layers may also have a plain MLP."""

from hf_w8a8.fusion.family import (
    HEAD_NORMS,
    DecoderFamily,
    MixtureFamily,
    in_transformers,
    window_of_config,
    window_of_layer,
)

DECODERS = [
    MixtureFamily(
        in_transformers("mixtral", "MixtralDecoderLayer"), "MixtralRMSNorm", attention_options=window_of_config
    ),
    *(
        kind(
            in_transformers("qwen3_moe", "Qwen3MoeDecoderLayer"),
            "Qwen3MoeRMSNorm",
            attention_options=window_of_layer,
            head_norms=HEAD_NORMS,
        )
        for kind in (MixtureFamily, DecoderFamily)
    ),
]
