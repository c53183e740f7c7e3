"""The package's logger."""

import functools
import logging

logger = logging.getLogger("hf_w8a8")


@functools.cache
def log_once(message: str) -> None:
    logger.warning("hf_w8a8: %s.", message)


def describe_error(error: BaseException) -> str:
    """In one short line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:160].rstrip('.')}"
