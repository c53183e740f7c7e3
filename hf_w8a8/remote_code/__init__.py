"""Replacements for remote code that no longer runs on transformers 5."""
