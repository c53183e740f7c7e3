"""The arithmetic of a quantized layer: its definition, and the backends that run it."""
