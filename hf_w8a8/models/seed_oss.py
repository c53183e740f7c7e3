"""Seed-OSS: Llama's layer, with biases on q, k and v."""

from hf_w8a8.fusion.family import DecoderFamily, in_transformers

DECODERS = [DecoderFamily(in_transformers("seed_oss", "SeedOssDecoderLayer"), "SeedOssRMSNorm")]
