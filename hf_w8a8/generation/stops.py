"""Brings each token to the host, and whether it was the last, while the GPU already runs the next step."""

from typing import Any

import torch


class Stops:
    def __init__(self, streamer: Any, batch: int, device: torch.device) -> None:
        self._streamer, self._device, is_cuda = streamer, device, device.type == "cuda"
        self._goes_on = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=is_cuda)
        self._tokens = torch.zeros(batch, dtype=torch.long, device="cpu", pin_memory=is_cuda)
        self._copied = torch.cuda.Event(blocking=True) if is_cuda else None

    def send(self, running: torch.Tensor, tokens: torch.Tensor) -> None:
        self._goes_on.copy_(running.any(), non_blocking=True)
        if self._streamer is not None:
            self._tokens.copy_(tokens, non_blocking=True)
        if self._copied:
            self._copied.record(torch.cuda.current_stream(self._device))

    def has_ended(self) -> bool:
        """Waits for what was sent, and streams it."""
        if self._copied:
            self._copied.synchronize()
        if self._streamer is not None:
            self._streamer.put(self._tokens.clone())
        return not self._goes_on
