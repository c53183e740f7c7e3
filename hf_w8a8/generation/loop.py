"""A short loop for greedy and sampling calls, with guesses or without. It gives the tokens of transformers' plain loop.

That one builds each step's inputs anew, which takes the host longer than a small model's step takes the GPU. Here a
step is a graph that has already advanced its positions.
"""

import contextlib
import math
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from hf_w8a8.compat.cache import CACHE, cache_keyword
from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.known_code import is_known, is_written_in
from hf_w8a8.compat.private import prefill, update_model_kwargs, why_missing
from hf_w8a8.fallback import log_once
from hf_w8a8.generation.guessers import Draft, Guesser, Lookup
from hf_w8a8.generation.sampling import Chooser
from hf_w8a8.generation.steps import Steps
from hf_w8a8.generation.stops import Stops
from hf_w8a8.graphs.passes import KEPT, last_logits

_REPLACED = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_OF_SPECULATION = ("assistant_model", "inputs_tensor", "assistant_tokenizer", "tokenizer")
_OF_TEXT = ("attention_mask", "position_ids", "use_cache", "streamer", KEPT, CACHE)
_OTHER_GUESSES = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type")

# These prepare their inputs themselves, but only to drop what belongs to the prompt, or to count its positions.
_PREPARE_THE_PROMPT = {"gemma3", "gemma4", "gemma4_unified", "molmo2", "ovis2_5", "internlmxcomposer2", "whisper"}
# And these only to start again once their RoPE changes.
_START_AGAIN = {"phi3", "phimoe", "phi4_multimodal"}


def can_serve(model: PreTrainedModel, tokens: torch.Tensor, options: GenerationConfig, kwargs: dict[str, Any]) -> bool:
    """A model with its own way from step to step keeps transformers' loop."""
    if options.output_hidden_states or kwargs.get("synced_gpus"):
        return False
    if reason := why_missing(prefill, update_model_kwargs):
        log_once(f"decoding runs in transformers' loop, which is slower: {reason}")
        return False
    own = [name for name in _REPLACED if not is_stock(model, name)]
    if own == ["prepare_inputs_for_generation"] and own[0] not in vars(model):
        own = [] if _prepares_steps_as_usual(model, tokens.shape[1], options.max_length) else own
    return not own and tokens.device == model.device


def is_stock(model: PreTrainedModel, name: str) -> bool:
    return name not in vars(model) and is_written_in(
        getattr(original_class(model), name), "transformers.generation.utils"
    )


def _prepares_steps_as_usual(model: PreTrainedModel, start: int, end: int | None) -> bool:
    kind, name = original_class(model), model.config.model_type
    is_ours = kind.__module__.startswith("hf_w8a8.") and is_known(kind.prepare_inputs_for_generation)
    is_theirs = kind.__module__.startswith("transformers.") and is_written_in(
        kind.prepare_inputs_for_generation, kind.__module__
    )
    limit = getattr(model.config, "original_max_position_embeddings", None) or math.inf
    stays = name in _START_AGAIN and (start > limit or (end or math.inf) <= limit)
    return (is_ours or is_theirs) and (name in _PREPARE_THE_PROMPT or stays)


def guesser_for(
    model: PreTrainedModel, tokens: torch.Tensor, criteria: Any, options: GenerationConfig, kwargs: dict[str, Any]
) -> Guesser | None:
    """None for speculation that stays in transformers' loop. What only that loop reads is taken out of `kwargs`."""
    draft, _, other_tokenizer, _ = (kwargs.pop(name, None) for name in _OF_SPECULATION)
    is_text = all(name in _OF_TEXT or value is None or value is False for name, value in kwargs.items())
    is_usual = is_stock(model, "_assisted_decoding") and is_stock(model, "_get_candidate_generator")
    is_other = any(getattr(options, name, None) is not None for name in _OTHER_GUESSES)
    is_other |= (
        bool(getattr(options, "use_mtp", None)) or other_tokenizer is not None or bool(kwargs[CACHE].state_layers)
    )
    if is_other or not (is_text and is_usual and len(tokens) == 1) or Stops(criteria, None, 1, tokens.device).on_device:
        return None
    if (count := options.prompt_lookup_num_tokens) is not None:
        return Lookup(tokens, options) if min(count, options.max_matching_ngram_size or 2) > 0 else None
    return Draft(draft, tokens) if Draft.serves(draft, model) else None


def decode(
    model: PreTrainedModel,
    tokens: torch.Tensor,
    processors: Any,
    criteria: Any,
    options: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    guesser: Guesser | None = None,
    **model_kwargs: Any,
) -> Any:
    """Takes and returns what `GenerationMixin._sample` does."""
    stops, start = Stops(criteria, options._pad_token_tensor, len(tokens), tokens.device), tokens.shape[1] + 1
    outputs = model._prefill(tokens, options, model_kwargs, is_first_iteration=not options.is_assistant)
    logits = last_logits(outputs).to(tokens.device)
    outputs = type(outputs)(**{**outputs, "logits": logits})  # those of all tokens may be large

    def first_inputs() -> dict[str, Any]:
        updated = model._update_model_kwargs_for_generation(outputs, model_kwargs, model.config.is_encoder_decoder)
        return model.prepare_inputs_for_generation(tokens[:, :start], next_sequence_length=1, **updated)

    steps, is_detailed = Steps(model, model_kwargs[CACHE], start, first_inputs), options.return_dict_in_generate
    records: dict[str, list[torch.Tensor]] = {
        name: [] for name in ("scores", "logits") if is_detailed and getattr(options, f"output_{name}")
    }
    choose, guesses = Chooser(processors, options.do_sample, "scores" in records, guesser is not None), 0
    # A draft stops every few tokens, so a step too many would cost more than the waits.
    stops_often = options.is_assistant and any(type(each).__name__ == "ConfidenceCriteria" for each in criteria)

    with getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)():
        while True:
            chosen, scores = choose(tokens, logits)
            for name, record in records.items():
                record += (scores if name == "scores" else logits).split(len(tokens))
            if guesses:
                stops.send_guessed(tokens, chosen)
            else:
                tokens = stops.send(tokens, chosen, records.get("scores"))
            is_awaited = streamer is not None and tokens.shape[1] == start  # it must not wait for a capture
            may_guess = guesser is not None and guesser.is_keen
            waits = may_guess or is_awaited or stops_often or tokens.shape[1] >= stops.limit
            with contextlib.nullcontext() if waits else steps.ahead(tokens):
                new = stops.receive(is_urgent=waits)
                if guesses:
                    tokens = torch.cat([tokens[:, :-guesses], chosen[None, : len(new)]], 1)
                    steps.take_back(guesses + 1 - len(new))
                    for record in records.values():
                        del record[tokens.shape[1] - start + 1 :]
                if streamer is not None:
                    streamer.put(torch.tensor([new] if guesser else new, device="cpu"))
                if stops.has_ended:
                    break
                length, most = tokens.shape[1], stops.limit - tokens.shape[1] - 1
                if guesser:
                    guesser.note(new, guesses)
                    choose.settle(length)
                    tokens = guesser.extend(tokens, most, choose) if may_guess and guesser.is_keen and most else tokens
                guesses = tokens.shape[1] - length
                logits = steps.logits_after(tokens, guesses + 1, guesses + 1)

    if streamer is not None:
        streamer.end()
    kept = {name: tuple(record) for name, record in records.items()}
    kind = GenerateEncoderDecoderOutput if model.config.is_encoder_decoder else GenerateDecoderOnlyOutput
    return kind(sequences=tokens, **kept, **{cache_keyword(kind): steps.cache}) if is_detailed else tokens
