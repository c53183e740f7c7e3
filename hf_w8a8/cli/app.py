"""The `hf-w8a8` command, where scripts that an earlier release installed look for it."""

from hf_w8a8_cli.app import app

__all__ = ["app"]
