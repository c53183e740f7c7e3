"""A call's passes after its prompt. They differ only in their tokens, their positions and the length of their mask."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from hf_w8a8.generation.encoder_decoder import own_cache
from hf_w8a8.generation.stepper import Stepper
from hf_w8a8.graphs.passes import KEPT, last_logits


class Steps:
    """`first` makes the inputs of the step for the last of `length` tokens. Logits are float32, in rows."""

    def __init__(self, model: PreTrainedModel, cache: Any, length: int, first: Callable[[], dict[str, Any]]) -> None:
        self.cache, self._model, self._length, self._first = cache, model, length, functools.cache(first)
        self._stepper = Stepper(model, own_cache(cache).watch, follows_up=True)
        self._prefix = "decoder_" if model.config.is_encoder_decoder else ""
        self._early: torch.Tensor | None = None

    @contextlib.contextmanager
    def ahead(self, tokens: torch.Tensor) -> Iterator[None]:
        """Starts the next step before it is known to be needed, and takes it back unless the block asks for it.

        Nothing is sampled from it until then, so a call that stops has drawn no random number too many.
        """
        self._early = self._stepper.follow_up(tokens[:, -1:])
        if self._early is None and (outputs := self._stepper.replay(self._inputs_for(tokens))) is not None:
            self._early = last_logits(outputs)
        try:
            yield
        finally:
            if self._early is not None:
                self._stepper.take_back()

    def logits_after(self, tokens: torch.Tensor, count: int = 1, kept: int = 1) -> torch.Tensor:
        """The last `count` tokens are new to the cache. Several need a lone sequence. The last few are `kept`."""
        if count > 1:
            self._stepper.forget()
            inputs = self._inputs_for(tokens, count)
            return self._model(**inputs | ({KEPT: kept} if KEPT in inputs else {})).logits[0, -kept:].float()
        logits, self._early = self._stepper.follow_up(tokens[:, -1:]) if self._early is None else self._early, None
        if logits is None or not self._stepper.keeps_step():
            logits = last_logits(self._stepper(self._inputs_for(tokens))).to(tokens.device)
        return logits

    def take_back(self, count: int) -> None:
        self._stepper.forget()
        self.cache.crop(-count)

    def _inputs_for(self, tokens: torch.Tensor, count: int = 1) -> dict[str, Any]:
        ids, positions, mask = (self._prefix + name for name in ("input_ids", "position_ids", "attention_mask"))
        inputs: dict[str, Any] = self._first() | {ids: tokens[:, -count:].contiguous(), "return_dict": True}
        later = tokens.shape[1] - self._length
        if inputs.get(positions) is not None:
            offsets = later if count == 1 else torch.arange(later - count + 1, later + 1, device=tokens.device)
            inputs[positions] = inputs[positions] + offsets
        if inputs.get(mask) is not None:
            inputs[mask] = F.pad(inputs[mask], (0, later), value=1)
        return inputs
