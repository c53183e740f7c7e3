"""Llama and Mistral."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers, window_of_config

DECODERS = [
    DecoderFamily(in_transformers("llama", "LlamaDecoderLayer"), "LlamaRMSNorm"),
    DecoderFamily(
        in_transformers("mistral", "MistralDecoderLayer"), "MistralRMSNorm", attention_options=window_of_config
    ),
]
