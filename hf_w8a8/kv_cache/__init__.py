"""The KV caches, float and INT8."""
