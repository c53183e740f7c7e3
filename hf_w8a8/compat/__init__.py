"""All that depends on the release of transformers or torch."""
