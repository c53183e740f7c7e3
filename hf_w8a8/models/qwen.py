"""Qwen2 and Qwen3, and the text side of their vision models, whose three-axis positions arrive as plain angles."""

import functools

from hf_w8a8.fusion.family import HEAD_NORMS, DecoderFamily, in_transformers, window_of_layer

_windowed = functools.partial(DecoderFamily, attention_options=window_of_layer)

DECODERS = [
    _windowed(in_transformers("qwen2", "Qwen2DecoderLayer"), "Qwen2RMSNorm"),
    _windowed(in_transformers("qwen2_vl", "Qwen2VLDecoderLayer"), "Qwen2VLRMSNorm"),
    _windowed(in_transformers("qwen2_5_vl", "Qwen2_5_VLDecoderLayer"), "Qwen2_5_VLRMSNorm"),
    _windowed(in_transformers("qwen3", "Qwen3DecoderLayer"), "Qwen3RMSNorm", head_norms=HEAD_NORMS),
    DecoderFamily(in_transformers("qwen3_vl", "Qwen3VLTextDecoderLayer"), "Qwen3VLTextRMSNorm", head_norms=HEAD_NORMS),
]
