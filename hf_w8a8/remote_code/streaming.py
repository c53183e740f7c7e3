"""Turns a `chat` that runs to its end into an iterator over its response so far."""

import queue
import re
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers.generation import BaseStreamer

# An end that later tokens may rewrite: part of a character, or a space that decoding drops before "." or "n't".
_UNSETTLED = re.compile(r"( +(n?'?|'[vr]))?\ufffd*\Z")
_LONGEST_UNSETTLED = 16


class _Abandoned(Exception):
    """Ends `generate` once nobody reads its tokens."""


class _Relay(BaseStreamer):
    """Its queue gets lists of tokens, and at last the whole response or an error."""

    def __init__(self) -> None:
        self.queue: queue.SimpleQueue[list[int] | str | BaseException] = queue.SimpleQueue()
        self.is_abandoned = self._has_prompt = False

    def put(self, value: torch.Tensor) -> None:
        if self.is_abandoned:
            raise _Abandoned
        if self._has_prompt:
            self.queue.put(value.flatten().tolist())
        elif len(value) > 1:
            raise ValueError("stream_chat streams one response, so `num_return_sequences` must be 1.")
        self._has_prompt = True

    def end(self) -> None:
        pass

    def run(self, chat: Callable[..., tuple[str, Any]]) -> None:
        try:
            self.queue.put(chat(streamer=self)[0])
        except BaseException as error:
            self.queue.put(error)


def growing_responses(chat: Callable[..., tuple[str, Any]], decode: Callable[[list[int]], str]) -> Iterator[str]:
    """The first is empty and the last is `chat`'s own. Each begins with the one before."""
    relay, ids, shown = _Relay(), [], ""
    worker = threading.Thread(target=relay.run, args=(chat,), daemon=True)
    worker.start()
    try:
        yield shown
        while isinstance(item := relay.queue.get(), list):
            ids += item
            text = decode(ids)
            settled = text[:-_LONGEST_UNSETTLED] + _UNSETTLED.sub("", text[-_LONGEST_UNSETTLED:])
            if len(settled) > len(shown):
                yield (shown := settled)
        if isinstance(item, BaseException):
            raise item
        if item != shown:
            yield item
    finally:
        relay.is_abandoned = True
        worker.join()
