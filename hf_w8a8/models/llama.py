"""Llama, Mistral and Ministral."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers, window_of_config, window_of_layer

DECODERS = [
    DecoderFamily(in_transformers("llama", "LlamaDecoderLayer"), "LlamaRMSNorm"),
    DecoderFamily(
        in_transformers("mistral", "MistralDecoderLayer"), "MistralRMSNorm", attention_options=window_of_config
    ),
    DecoderFamily(
        in_transformers("ministral", "MinistralDecoderLayer"), "MinistralRMSNorm", attention_options=window_of_layer
    ),
]
