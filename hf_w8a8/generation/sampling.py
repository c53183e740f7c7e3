"""From a step's logits to its tokens. One kernel stands for transformers' usual warpers and its draw."""

import math
from typing import Any

import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hf_w8a8.compat.known_code import is_written_in
from hf_w8a8.ops.dispatch import kernels_for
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
    """It draws the random numbers that `torch.multinomial` would, and so gives its tokens, up to rounding."""

    def __init__(self, processors: Any, samples: bool, shows_scores: bool) -> None:
        self._processors, self._samples = processors, samples
        self._before, self._sampling = _split(processors) if samples and not shows_scores else (processors, None)

    def __call__(self, tokens: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The next tokens, and the scores if they are to be shown."""
        if self._sampling and logits.shape[1] <= _MAX_TOKENS:
            scores = self._before(tokens, logits).contiguous()
            noise = torch.empty_like(scores).exponential_()
            return kernels_for(scores.device).sample(scores, noise, self._sampling), scores
        scores = self._processors(tokens, logits)
        return torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1), scores

    def check(self, tokens: torch.Tensor) -> None:
        """For the last tokens. An earlier one that could not be drawn has failed in the embedding."""
        if self._sampling and (tokens < 0).any():
            raise RuntimeError("No token can be drawn: the logits hold NaN or infinite values.")


def _split(processors: Any) -> tuple[Any, Sampling | None]:
    """The processors ahead of the warpers, and those as the kernel's options."""
    before, options = list(processors), {"temperature": 1.0}
    for name, kind in reversed(_WARPERS.items()):
        if before and type(last := before[-1]) is kind and is_written_in(kind.__call__, kind.__module__):
            if getattr(last, "filter_value", -math.inf) != -math.inf or getattr(last, "min_tokens_to_keep", 1) != 1:
                break
            options[name] = getattr(before.pop(), name)
    if not 0 < options.get("top_k", 0) <= MAX_TOP_K or options.get("top_p", 1) < 1e-4:
        return processors, None
    return LogitsProcessorList(before), Sampling(**options)  # type: ignore[arg-type]
