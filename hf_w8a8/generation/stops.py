"""Brings each token to the host, and whether it was the last, while the GPU already runs the next step."""

import math
import time
from typing import Any

import torch
from transformers import EosTokenCriteria, MaxLengthCriteria

from hf_w8a8.compat.known_code import is_plainly

_SHORT_STEP = 1e-3  # in seconds. A thread that slept through such a step would queue the next too late.


class Download:
    """A tensor on its way to the host."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._sent = device, -math.inf
        self._events = [torch.cuda.Event(blocking=sleeps) for sleeps in (False, True) if device.type == "cuda"]
        self._copied: torch.cuda.Event | None = None

    def send(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        if self._events:
            before, self._sent = self._sent, time.perf_counter()
            self._copied = self._events[self._sent - before > _SHORT_STEP]
            self._copied.record(torch.cuda.current_stream(self._device))

    def receive(self, is_urgent: bool = False) -> Any:
        """As numbers. A thread that sleeps wakes late, so one that has given the GPU nothing more to do spins."""
        if self._copied:
            (torch.cuda.current_stream(self._device) if is_urgent else self._copied).synchronize()
        return self._tensor.tolist()


class Stops:
    """The host judges the length, and a lone sequence's last token. Other criteria run on the device."""

    def __init__(self, criteria: Any, pad: torch.Tensor | None, batch: int, device: torch.device) -> None:
        lengths = [each for each in criteria if is_plainly(each, MaxLengthCriteria)]
        ends = [each for each in criteria if batch == 1 and is_plainly(each, EosTokenCriteria)]
        self.limit: Any = min((each.max_length for each in lengths), default=math.inf)
        self.on_device = [each for each in criteria if each not in lengths + ends]
        self.has_ended, self._download = False, Download(device)
        self._warners = [each for each in lengths if each.max_length > (each.max_position_embeddings or math.inf)]
        self._ends = {token for each in ends for token in each.eos_token_id.flatten().tolist()}
        self._pad = pad if batch > 1 and any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._done: Any = torch.zeros(batch, dtype=torch.bool, device=device) if self.on_device else None

    def send(self, tokens: torch.Tensor, chosen: torch.Tensor, scores: list[torch.Tensor] | None) -> torch.Tensor:
        """Gives the `tokens` with the `chosen` ones, or with padding after a sequence's end."""
        if self._pad is not None:
            chosen = self._pad.where(self._done, chosen)
        tokens = torch.cat([tokens, chosen[:, None]], -1)
        for criterion in self.on_device:
            self._done |= criterion(tokens, scores and tuple(scores))
        self._download.send(torch.cat([chosen, self._done]) if self.on_device else chosen)
        self._tokens, self._guesses = tokens, 0
        return tokens

    def send_guessed(self, tokens: torch.Tensor, chosen: torch.Tensor) -> None:
        """The `tokens` end with guesses, and a token was `chosen` in the place of each and after the last."""
        self._guesses = len(chosen) - 1
        self._tokens = tokens[:, : 1 - self._guesses or None]
        self._download.send(torch.cat([chosen, tokens[0, -self._guesses :]]))

    def receive(self, is_urgent: bool = False) -> list[int]:
        """The new token of each sequence. After guesses, the tokens up to the first that was not guessed."""
        numbers, (batch, length) = self._download.receive(is_urgent), self._tokens.shape
        new, rest = numbers[: batch + self._guesses], numbers[batch + self._guesses :]
        if self._guesses:
            right = 0
            while right < self._guesses and new[right] == rest[right] and new[right] not in self._ends:
                right += 1
            new, rest, length = new[: right + 1], [], length + right
        if any(token < 0 and not (self._pad is not None and token == self._pad) for token in new):
            raise RuntimeError("No token can be drawn: the logits hold NaN or infinite values.")
        for criterion in self._warners:
            if length > criterion.max_position_embeddings:
                criterion(self._tokens, None)
        self.has_ended = length >= self.limit or new[-1] in self._ends or (bool(rest) and all(rest))
        return new
