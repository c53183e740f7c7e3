"""Fast `generate`: KV caches that grow in place, CUDA graphs for the decoding step, and their hooks."""
