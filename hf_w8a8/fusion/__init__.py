"""Fused blocks: one implementation, a description for each family, and the guard that decides each call."""
