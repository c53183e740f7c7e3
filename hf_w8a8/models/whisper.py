"""Whisper's encoder, which gets graphs as an image tower does. Its fused layers are inferred."""

from hf_w8a8.fusion.family import in_transformers
from hf_w8a8.graphs import GraphedTower

GRAPHED = {in_transformers("whisper", "WhisperEncoder"): GraphedTower}
