"""Where guessed tokens come from: the text so far, or a draft model. A guess can only change how fast a token comes."""

from array import array
from typing import Any, Protocol

import torch
from transformers import GenerationConfig, PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.generation.decoder import Decoder, unsupported_state
from hf_w8a8.generation.sampling import Chooser
from hf_w8a8.generation.steps import Steps
from hf_w8a8.generation.stops import Download
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.passes import KEPT
from hf_w8a8.kv_cache.cache import of_kinds
from hf_w8a8.kv_cache.table import on_device


class Guesser(Protocol):
    is_keen: bool  # to guess next

    def note(self, new: list[int], guesses: int) -> None:
        """The tokens that a pass with so many `guesses` has given."""

    def extend(self, tokens: torch.Tensor, most: int, choose: Chooser) -> torch.Tensor:
        """The tokens, and at least one guess."""


class Lookup:
    """Guesses that the text goes on as it did after its last few tokens came before.

    A pass with guesses is slower than a step, so it waits until such a guess would have been right.
    """

    def __init__(self, tokens: torch.Tensor, options: GenerationConfig) -> None:
        self._count, self._longest = options.prompt_lookup_num_tokens, options.max_matching_ngram_size or 2
        self._text, self.is_keen = array("q", tokens[0].tolist()), False
        self._source = self._search()  # of the next guess

    def note(self, new: list[int], guesses: int) -> None:
        for token in new:
            self.is_keen = bool(self._source) and self._text[self._source] == token
            self._text.append(token)
            self._source = self._source + 1 if self.is_keen else self._search()

    def extend(self, tokens: torch.Tensor, most: int, choose: Chooser) -> torch.Tensor:
        period = len(self._text) - self._source
        guesses = [self._text[self._source + index % period] for index in range(min(self._count, most))]
        return torch.cat([tokens, on_device([guesses], tokens.device)], 1)

    def _search(self) -> int:
        """The place after the first match of the longest ending. 0 if there is none."""
        text, width = self._text.tobytes(), self._text.itemsize
        for size in range(min(self._longest, len(self._text) - 1) * width, 0, -width):
            found = text.find(text[-size:], 0, -width)
            while found > 0 and found % width:
                found = text.find(text[-size:], found + 1, -width)
            if found >= 0:
                return (found + size) // width
        return 0


class Draft:
    """Follows the draft's `generation_config`, with transformers' defaults. It is not shown the prompt's mask."""

    is_keen = True

    def __init__(self, draft: PreTrainedModel, tokens: torch.Tensor) -> None:
        self._options: Any = draft.generation_config
        self._count, threshold = (
            int(self._options.num_assistant_tokens or 20),
            self._options.assistant_confidence_threshold,
        )
        self._threshold, self._confidence = 0.4 if threshold is None else threshold, Download(tokens.device)
        (cache := of_kinds(Decoder.of(draft).kinds)).activate_past_recording()
        first = {CACHE: cache, "use_cache": True, "position_ids": tokens.new_zeros((1, 1)), KEPT: 1}
        self._steps = Steps(draft, cache, 1, lambda: first)

    @staticmethod
    def serves(draft: Any, model: PreTrainedModel) -> bool:
        if not getattr(draft, "_w8a8_mixes_plainly", False) or unsupported_state(draft) or graphs_of(draft).division:
            return False
        decoder, vocabulary = Decoder.of(draft), model.config.get_text_config(decoder=True).vocab_size
        is_alike = (decoder.device, decoder.vocabulary) == (model.device, vocabulary)
        return (
            is_alike
            and not any(kind.states for kind in decoder.kinds)
            and not decoder.is_composite
            and draft._supports_logits_to_keep()
        )

    def note(self, new: list[int], guesses: int) -> None:
        if guesses and (schedule := self._options.num_assistant_tokens_schedule) in (
            "heuristic",
            "heuristic_transient",
        ):
            self._count = self._count + 2 if len(new) > guesses else max(self._count - 1, 1)
            if schedule == "heuristic":
                self._options.num_assistant_tokens = self._count

    def extend(self, tokens: torch.Tensor, most: int, choose: Chooser) -> torch.Tensor:
        """A token's confidence is read a step late, so that the GPU never waits for the host."""
        held, length, count = self._steps.cache.get_seq_length(), tokens.shape[1], min(self._count, most)
        self._steps.take_back(max(held - length + 1, 0))
        logits = self._steps.logits_after(tokens, max(length - held, 1))
        for index in range(count):
            chosen, scores = choose(tokens, logits)
            tokens = torch.cat([tokens, chosen[:, None].clamp_min(0)], 1)  # a draft's NaN must not end the call
            if index == count - 1 or (index and self._threshold and self._confidence.receive()[0] < self._threshold):
                break
            if self._threshold and index < count - 2:
                self._confidence.send(scores.softmax(-1)[0, chosen])
            logits = self._steps.logits_after(tokens)
        return tokens
