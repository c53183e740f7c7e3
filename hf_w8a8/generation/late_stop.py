"""transformers' deferred stop check runs one step too many. It mends its results, and this mends the rest."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

from hf_w8a8.kv_cache.cache import GrowingCache

_before_each_step: ContextVar[Callable[[Any], None] | None] = ContextVar("before_each_step", default=None)


def note_step(cache: Any) -> None:
    if note := _before_each_step.get():
        note(cache)


@contextlib.contextmanager
def undoing(cache: GrowingCache, prompt: torch.Tensor, samples: bool) -> Iterator[Callable[[Any], None]]:
    """Around that loop. It gives a function for the loop's result."""
    is_late, steps, offset, length = cache.defers_stop_check, 0, 0, 0
    generator = torch.cuda.default_generators[prompt.device.index] if is_late and samples else None

    def note(stepped: Any) -> None:
        nonlocal steps, offset, length
        if stepped is cache:
            steps, offset, length = steps + 1, generator.get_offset() if generator else 0, cache.get_seq_length()

    def finish(result: Any) -> None:
        # The prompt's logits give one token, and each step that counted another.
        if generator and steps == getattr(result, "sequences", result).shape[-1] - prompt.shape[-1]:
            generator.set_offset(offset)

    token = _before_each_step.set(note)
    try:
        yield finish
    except BaseException:
        if is_late and steps:  # a token has entered the cache before it was streamed
            with contextlib.suppress(RuntimeError):
                for layer in cache.key_layers:
                    layer.crop(length - layer.get_seq_length())
                    layer.record_past = False
        raise
    finally:
        _before_each_step.reset(token)
