"""All that hooks into `generate` and continuous batching."""
