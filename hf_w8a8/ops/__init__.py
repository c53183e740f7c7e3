"""The arithmetic of a quantized layer: its definition, and the routes that run it."""
