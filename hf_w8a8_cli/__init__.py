"""The `hf-w8a8` command.

This stands outside `hf_w8a8`, whose import loads torch and transformers, so that help and usage errors come at once.
"""

__version__ = "0.2.0"
