"""One fused layer: what it is made of, how that is inferred and proved, and how it runs."""
