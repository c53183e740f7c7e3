"""Graphs: their capture, their cache, and the kinds of call that they serve."""

from hf_w8a8.graphs.encoder import GraphedTower

__all__ = ["GraphedTower"]
