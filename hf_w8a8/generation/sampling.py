"""From a step's logits to its tokens. One kernel stands for transformers' usual warpers and its draw."""

import math
from typing import Any

import torch
from transformers import (
    MinLengthLogitsProcessor,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_w8a8.compat.known_code import is_plainly
from hf_w8a8.ops.dispatch import backend_for, kernels_for
from hf_w8a8_kernels.operands import Sampling

MAX_TOP_K = 1024  # one block goes through all candidates
_MAX_TOKENS = 2**19
_WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


class Chooser:
    """It draws the random numbers that `torch.multinomial` would, and so gives its tokens, up to rounding.

    One that `shares_noise` keeps each position's numbers. A draft then tends to draw what the model will, and a guess
    that fails changes no later token.
    """

    def __init__(self, processors: Any, samples: bool, shows_scores: bool, shares_noise: bool = False) -> None:
        self._processors, self._samples = _with_one_minimum(processors), samples
        self._before, self._sampling = _split(self._processors) if samples and not shows_scores else ([], None)
        self._noise: dict[int, torch.Tensor] | None = {} if shares_noise else None

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next tokens, and the scores if they are to be shown.

        `logits` has a row for each sequence or, for a lone sequence, for each of its last few tokens.
        """
        lengths = range(tokens.shape[1] + 1)[-(len(logits) // len(tokens)) :]
        sampling = self._sampling if logits.shape[1] <= _MAX_TOKENS else None
        processors = self._before if sampling else self._processors
        if len(lengths) == 1 or not processors:
            scores = _process(processors, tokens, logits)
        else:
            rows = zip(lengths, logits.split(1), strict=True)
            scores = torch.cat([_process(processors, tokens[:, :length], row) for length, row in rows])
        if not self._samples:
            kernels = backend_for(scores.device).kernels if scores.dtype is torch.float32 else None
            return kernels.most_likely(scores.contiguous()) if kernels else scores.argmax(-1), scores
        if sampling:
            noise = self._noise_for(lengths, logits)
            return kernels_for(scores.device).sample(scores.contiguous(), noise, sampling), scores
        if self._noise is None:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0], scores
        best, chosen = (scores.softmax(-1) / self._noise_for(lengths, logits)).max(-1)
        return chosen.masked_fill(best.isnan(), -1), scores

    def settle(self, length: int) -> None:
        """No choice will be made again within the first `length` tokens."""
        if self._noise:
            self._noise = {position: noise for position, noise in self._noise.items() if position >= length}

    def _noise_for(self, positions: range, logits: torch.Tensor) -> torch.Tensor:
        if self._noise is None:
            return logits.new_empty(logits.shape).exponential_()
        for position in positions:
            if position not in self._noise:
                self._noise[position] = logits.new_empty((1, logits.shape[1])).exponential_()
        return torch.cat([self._noise[position] for position in positions])


def _process(processors: list[Any], tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """transformers' list reads each one's signature at every step."""
    for processor in processors:
        scores = processor(tokens, scores)
    return scores


class _Minimum:
    """transformers' two processors for a least length, which take ten launches at every step."""

    def __init__(self, length: int, ends: torch.Tensor) -> None:
        self.length, self.ends = length, ends
        self._is_end: torch.Tensor | None = None

    def __call__(self, tokens: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if tokens.shape[1] >= self.length:
            return scores
        if self._is_end is None:
            self._is_end = (torch.arange(scores.shape[1], device=scores.device) == self.ends.reshape(-1, 1)).any(0)
        return scores.masked_fill(self._is_end, -math.inf)


def _with_one_minimum(processors: Any) -> list[Any]:
    result: list[Any] = []
    for each in processors:
        if is_plainly(each, MinLengthLogitsProcessor):
            each = _Minimum(each.min_length, each.eos_token_id)
        elif is_plainly(each, MinNewTokensLengthLogitsProcessor):
            each = _Minimum(each.prompt_length_to_skip + each.min_new_tokens, each.eos_token_id)
            if result and isinstance(result[-1], _Minimum) and result[-1].ends is each.ends:
                each.length = max(each.length, result.pop().length)
        result.append(each)
    return result


def _split(processors: list[Any]) -> tuple[list[Any], Sampling | None]:
    """The processors ahead of the warpers, and those as the kernel's options."""
    before, options = list(processors), {"temperature": 1.0}
    for name, kind in reversed(_WARPERS.items()):
        if before and is_plainly(last := before[-1], kind):
            if getattr(last, "filter_value", -math.inf) != -math.inf or getattr(last, "min_tokens_to_keep", 1) != 1:
                break
            options[name] = getattr(before.pop(), name)
    if not 0 < options.get("top_k", 0) <= MAX_TOP_K or options.get("top_p", 1) < 1e-4:
        return processors, None
    return before, Sampling(**options)  # type: ignore[arg-type]
