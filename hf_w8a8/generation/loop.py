"""A short loop for plain greedy and sampling calls, with the same tokens as transformers' own.

That one builds each step's inputs anew, which takes the host longer than a small model's step takes the GPU. Here a
step is a graph that has already advanced its positions.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from hf_w8a8.compat.cache import CACHE, cache_keyword
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.known_code import is_known, is_written_in
from hf_w8a8.compat.private import prefill, update_model_kwargs, why_missing
from hf_w8a8.fallback import log_once
from hf_w8a8.generation.sampling import Chooser
from hf_w8a8.generation.stepper import Stepper
from hf_w8a8.generation.stops import Stops
from hf_w8a8.graphs.passes import last_logits

_REPLACED = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


# These prepare their inputs themselves, but only to drop what belongs to the prompt.
_PREPARE_THE_PROMPT = {"gemma3", "gemma4", "gemma4_unified", "molmo2", "ovis2_5", "internlmxcomposer2"}
# And these only to start again once their RoPE changes.
_START_AGAIN = {"phi3", "phimoe", "phi4_multimodal"}


def can_serve(model: PreTrainedModel, tokens: torch.Tensor, options: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """A model with its own way from step to step keeps transformers' loop."""
    if options.output_hidden_states or kwargs.get("synced_gpus"):
        return False
    if reason := why_missing(prefill, update_model_kwargs):
        log_once(f"decoding runs in transformers' loop, which is slower: {reason}")
        return False
    home, kind = "transformers.generation.utils", original_class(model)
    own = [name for name in _REPLACED if name in vars(model) or not is_written_in(getattr(kind, name), home)]
    if own == ["prepare_inputs_for_generation"] and own[0] not in vars(model):
        own = [] if _prepares_steps_as_usual(model, tokens.shape[1], options.max_length) else own
    return not own and tokens.device == model.device


def _prepares_steps_as_usual(model: PreTrainedModel, start: int, end: int | None) -> bool:
    kind, name = original_class(model), model.config.model_type
    is_ours = kind.__module__.startswith("hf_w8a8.") and is_known(kind.prepare_inputs_for_generation)
    is_theirs = kind.__module__.startswith("transformers.") and is_written_in(
        kind.prepare_inputs_for_generation, kind.__module__
    )
    limit = getattr(model.config, "original_max_position_embeddings", None) or math.inf
    stays = name in _START_AGAIN and (start > limit or (end or math.inf) <= limit)
    return (is_ours or is_theirs) and (name in _PREPARE_THE_PROMPT or stays)


def decode(
    model: PreTrainedModel,
    tokens: torch.Tensor,
    processors: Any,
    criteria: Any,
    options: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Takes and returns what `GenerationMixin._sample` does."""
    outputs = model._prefill(tokens, options, model_kwargs, is_first_iteration=not options.is_assistant)
    logits = last_logits(outputs).to(tokens.device)
    steps = _Steps(model, model._update_model_kwargs_for_generation(outputs, model_kwargs))
    del outputs

    cache, is_detailed = steps.cache, options.return_dict_in_generate
    stops, limit = Stops(streamer, len(tokens), tokens.device), criteria.max_length
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    running = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
    records: dict[str, list[torch.Tensor]] = {
        name: [] for name in ("scores", "logits") if is_detailed and getattr(options, f"output_{name}")
    }
    choose = Chooser(processors, options.do_sample, "scores" in records)
    # A draft stops every few tokens, so a step too many would cost more than the waits.
    stops_often = options.is_assistant and any(type(each).__name__ == "ConfidenceCriteria" for each in criteria)

    with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        while True:
            chosen, scores = choose(tokens, logits)
            for name, record in records.items():
                record.append(scores if name == "scores" else logits)
            if pads:
                chosen = chosen.where(running, options._pad_token_tensor)
            tokens = torch.cat([tokens, chosen[:, None]], -1)
            running &= ~criteria(tokens, tuple(records["scores"]) if "scores" in records else None)
            stops.send(running, chosen)
            is_last = limit is not None and tokens.shape[1] >= limit
            is_awaited = streamer is not None and not steps.taken  # the first token must not wait for a capture
            with contextlib.nullcontext() if is_last or is_awaited or stops_often else steps.ahead(tokens):
                if stops.has_ended():
                    break
                logits = steps.logits_after(tokens)

    choose.check(chosen)
    if streamer is not None:
        streamer.end()
    kept = {name: tuple(record) for name, record in records.items()}
    of_cache = {cache_keyword(GenerateDecoderOnlyOutput): cache}
    return GenerateDecoderOnlyOutput(sequences=tokens, **kept, **of_cache) if is_detailed else tokens


class _Steps:
    """The model prepares the first step's inputs. In later ones only the tokens, the positions and the mask differ."""

    def __init__(self, model: PreTrainedModel, model_kwargs: dict[str, Any]) -> None:
        self.cache, self._model, self._kwargs = model_kwargs[CACHE], model, model_kwargs
        self._stepper = Stepper(model, self.cache.watch, follows_up=True)
        self._first: dict[str, Any] = {}
        self._early: torch.Tensor | None = None
        self.taken = 0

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

    def logits_after(self, tokens: torch.Tensor) -> torch.Tensor:
        logits, self._early = self._stepper.follow_up(tokens[:, -1:]) if self._early is None else self._early, None
        if logits is None or not self._stepper.keeps_step():
            logits = last_logits(self._stepper(self._inputs_for(tokens))).to(tokens.device)
        self.taken += 1
        return logits

    def _inputs_for(self, tokens: torch.Tensor) -> dict[str, Any]:
        if not self._first:
            self._first = self._model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **self._kwargs)
        inputs: dict[str, Any] = self._first | {"input_ids": tokens[:, -1:].contiguous(), "return_dict": True}
        if inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"] + self.taken
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, self.taken), value=1)
        return inputs
