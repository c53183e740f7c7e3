"""How a fast path gives way to a slower one, and says so."""

import functools
import importlib
import logging
from typing import Any

logger = logging.getLogger("hf_w8a8")


class Fallback(Exception):
    """A fast path cannot serve. The message says why, as the end of a sentence."""


class Unfusable(Fallback):
    """The layer, or this call of it, is not what the fused layer computes."""


class Uncapturable(Fallback):
    """The call does something that a replay of a CUDA graph would not repeat."""


@functools.cache
def log_once(message: str) -> None:
    logger.warning("hf_w8a8: %s.", message)


def describe_error(error: BaseException) -> str:
    """In one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160].rstrip('.')}"


@functools.cache
def import_or_log(name: str, loss: str) -> Any:
    """For a module that builds on the inner parts of transformers' models. None if a release has moved those."""
    try:
        return importlib.import_module(name)
    except (ImportError, AttributeError, TypeError) as error:
        log_once(f"{loss} on this release of transformers ({describe_error(error)})")
        return None
