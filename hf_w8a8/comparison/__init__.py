"""Measures of an INT8 language model against its float original."""
