"""Attention, RoPE and the writes to the KV cache."""
