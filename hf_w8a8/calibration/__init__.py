"""SmoothQuant: from samples to divisors and static scales, and from those to a model's tensors."""
