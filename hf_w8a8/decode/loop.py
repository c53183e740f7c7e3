"""A short loop for plain greedy and sampling calls, with the same tokens as transformers' own.

That one builds each step's inputs anew, which takes the host longer than a small model's step takes the GPU. Here a
step is a graph that has already advanced its positions.
"""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from hf_w8a8.compat.cache import CACHE, cache_keyword
from hf_w8a8.compat.private import DeferredStopCheck, StopCheck, prefill, update_model_kwargs, why_missing
from hf_w8a8.decode.graphs import Stepper
from hf_w8a8.decode.step import last_logits
from hf_w8a8.fallback import log_once
from hf_w8a8.interception import is_defined_in
from hf_w8a8.subclassing import original_class

_REPLACED = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def can_serve(model: PreTrainedModel, tokens: torch.Tensor, options: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """A model with its own way from step to step keeps transformers' loop."""
    if options.output_hidden_states or options.is_assistant or kwargs.get("synced_gpus"):
        return False
    if reason := why_missing(StopCheck, DeferredStopCheck, prefill, update_model_kwargs):
        log_once(f"decoding runs in transformers' loop, which is slower: {reason}")
        return False
    home, kind = ("transformers.generation.utils",), original_class(model)
    is_stock = all(name not in vars(model) and is_defined_in(getattr(kind, name), home) for name in _REPLACED)
    return is_stock and tokens.device == model.device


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
    outputs = model._prefill(tokens, options, model_kwargs, is_first_iteration=True)
    logits = last_logits(outputs).to(tokens.device)
    steps = _Steps(model, model._update_model_kwargs_for_generation(outputs, model_kwargs))
    del outputs

    cache, is_detailed = steps.cache, options.return_dict_in_generate
    stops = StopCheck(streamer)
    if tokens.is_cuda:
        is_returned = is_detailed or getattr(cache, "_is_user_defined", False)
        stops = DeferredStopCheck(tokens, criteria.max_length, cache, is_returned, streamer)
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    running = torch.ones(len(tokens), dtype=torch.bool, device=tokens.device)
    records: dict[str, list[torch.Tensor]] = {
        name: [] for name in ("scores", "logits") if is_detailed and getattr(options, f"output_{name}")
    }

    with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        while True:
            scores = processors(tokens, logits)
            for name, record in records.items():
                record.append(scores if name == "scores" else logits)
            chosen = torch.multinomial(scores.softmax(-1), 1)[:, 0] if options.do_sample else scores.argmax(-1)
            if pads:
                chosen = chosen.where(running, options._pad_token_tensor)
            tokens = torch.cat([tokens, chosen[:, None]], -1)
            running &= ~criteria(tokens, tuple(records["scores"]) if "scores" in records else None)
            if stops(running, chosen, tokens.shape[1]):
                break
            logits = steps.logits_after(tokens)

    too_many = stops.finish()  # a deferred check stops one step late
    tokens = tokens[:, : tokens.shape[1] - too_many]
    if streamer is not None:
        streamer.end()
    kept = {name: tuple(record[: len(record) - too_many]) for name, record in records.items()}
    of_cache = {cache_keyword(GenerateDecoderOnlyOutput): cache}
    return GenerateDecoderOnlyOutput(sequences=tokens, **kept, **of_cache) if is_detailed else tokens


class _Steps:
    """The model prepares the first step's inputs. In later ones only the tokens, the positions and the mask differ."""

    def __init__(self, model: PreTrainedModel, model_kwargs: dict[str, Any]) -> None:
        self.cache, self._model, self._kwargs = model_kwargs[CACHE], model, model_kwargs
        self._stepper = Stepper(model, follows_up=True)
        self._first: dict[str, Any] = {}
        self._taken = 0

    def logits_after(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self._stepper.follow_up(tokens[:, -1:])
        if logits is None:
            logits = last_logits(self._stepper(self._inputs_for(tokens))).to(tokens.device)
        self._taken += 1
        return logits

    def _inputs_for(self, tokens: torch.Tensor) -> dict[str, Any]:
        if not self._first:
            self._first = self._model.prepare_inputs_for_generation(tokens, next_sequence_length=1, **self._kwargs)
        inputs: dict[str, Any] = self._first | {"input_ids": tokens[:, -1:].contiguous(), "return_dict": True}
        if inputs.get("position_ids") is not None:
            inputs["position_ids"] = inputs["position_ids"] + self._taken
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = F.pad(inputs["attention_mask"], (0, self._taken), value=1)
        return inputs
