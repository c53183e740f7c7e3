"""Finds a layer's description, and proves it against the layer's own code."""
