"""When a captured step can serve a call of `generate`."""

import contextlib
import functools
import time
from collections.abc import Hashable
from typing import Any, cast

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.compat.snapshot import Outline
from hf_w8a8.fallback import Fallback, Uncapturable
from hf_w8a8.generation.decoder import Decoder, own_forward, plainly, unsupported_state, with_one_token
from hf_w8a8.generation.encoder_decoder import as_a_decoders, traits_of
from hf_w8a8.generation.spans import with_span
from hf_w8a8.graphs.cache import SECONDS_BETWEEN_LOOKS, graph_lock, graphs_of, report
from hf_w8a8.graphs.model_state import DIVISIONS
from hf_w8a8.graphs.passes import CapturedPass

_AHEAD = 256  # the most follow-ups on one step
_MAX_CHANGES = 2  # each costs a capture


class Stepper:
    """The decoding steps of one call of `generate`: `model(**inputs)`, from a graph where one can serve.

    The model is looked over while the GPU works: on the prompt, and then on a step, which is taken back if the model
    has changed. A call that runs a user's code between its steps names a `watch`, which is asked at every step. Else
    only another thread could change the model.
    With `follows_up`, a step's mask is made long enough for those that follow.
    """

    def __init__(self, model: PreTrainedModel, watch: type[Outline] | None, follows_up: bool = False) -> None:
        self._model, self._gave_up, self._ahead = model, False, _AHEAD if follows_up else 0
        self._watch, self._next_look = watch, 0.0
        self._snapshot: Outline | None = None
        self._keys: set[Hashable] = set()
        self._held: list[torch.Tensor] = []  # a step may run before it is known that its weights were replaced
        self._room = self._changes = self._prompts = 0

    def __call__(self, inputs: dict[str, Any]) -> Any:
        while (outputs := self.replay(inputs)) is not None:
            if self.keeps_step():
                return outputs
        with plainly() if self._gave_up else contextlib.nullcontext():
            return self._model(**inputs)

    def replay(self, inputs: dict[str, Any]) -> Any:
        """None where no graph serves. The outputs count only if `keeps_step` says so."""
        if self._model._w8a8_is_split:  # no process may take a step back, so `forward` looks first and then replays
            return None
        if traits := traits_of(self._model):
            inputs = as_a_decoders(inputs, traits)
        tokens, self._room = inputs.get("input_ids"), 0
        is_prompt = tokens is None or tokens.shape[1] != 1 or not inputs[CACHE].get_seq_length()
        self._prompts = self._prompts + 1 if is_prompt else 0
        if self._prompts > 2:  # Phi-3 reads its prompt again once, which may be tried ahead too
            report(self._model, "decoding", "each step reads the whole sequence")
        if not (is_prompt or self._gave_up):
            try:
                return self._replay(dict(inputs))
            except Fallback as obstacle:
                report(self._model, "decoding", str(obstacle))
                self._gave_up, self._held = True, []
        return None

    def follow_up(self, tokens: torch.Tensor) -> torch.Tensor | None:
        """The float32 logits of the step after the last one. None where that takes a `replay` with all inputs."""
        if not self._room:
            return None
        self._room -= 1
        with graph_lock:
            return self._next(tokens)

    def keeps_step(self) -> bool:
        """Whether the model is still the one that the last step was captured from. If not, that is taken back."""
        graphs, is_due = graphs_of(self._model), time.monotonic() >= self._next_look
        if not is_due and self._watch is None:
            return True
        if is_due or self._snapshot is None or not self._snapshot.holds():
            self._next_look = time.monotonic() + SECONDS_BETWEEN_LOOKS
            obstacle = graphs.look_over(self._model, serves=DIVISIONS)
            if self._watch and not (is_due and self._snapshot and self._snapshot.holds()):
                config = self._model.config.get_text_config(decoder=True)
                self._snapshot = self._watch(self._model.modules(), vars(config))
        else:
            obstacle = graphs.unsupported_code() if graphs.captured is self._graphs else None
        if not obstacle and graphs.captured is self._graphs and graphs.adapters() == self._adapters:
            return True
        self.take_back()
        self._keys, self._changes = set(), self._changes + 1
        return False

    def forget(self) -> None:
        """The cache changes in another way, so the next step cannot follow up on the last."""
        self._room = 0

    def take_back(self) -> None:
        self.forget()
        self._last.take_back()

    def _replay(self, inputs: dict[str, Any]) -> Any:
        model = self._model
        cache, mask = inputs.pop(CACHE), inputs.pop("attention_mask", None)
        if not self._keys:
            if self._changes > _MAX_CHANGES:
                raise Uncapturable("the model keeps changing during the call")
            self._held, self._next_look = [], time.monotonic() + SECONDS_BETWEEN_LOOKS
            if reason := unsupported_state(model, self._held):
                raise Uncapturable(reason)
            self._graphs = graphs_of(model).captured  # a change of the model replaces them all
            self._decoder, self._adapters = Decoder.of(model), graphs_of(model).adapters()
        call = with_span(model, self._decoder.pass_on(cache, len(inputs["input_ids"]), mask, with_one_token(inputs)))
        if call.mask is not None:
            call = call._replace(mask=F.pad(call.mask, (0, self._ahead), value=True).contiguous())  # the graph reads on
        key = self._decoder.key_of(call, graphs_of(model).adapters(), repeats=True)
        # Other code may have run since the last look, and a capture would record it.
        if self._keys and key not in graphs_of(model).captured and (reason := unsupported_state(model, self._held)):
            raise Uncapturable(reason)
        self._keys.add(cast(tuple[Hashable, ...], key.form)[:-2])
        if len(self._keys) > 2:
            raise Uncapturable("the step's inputs change from token to token")
        capture = functools.partial(CapturedPass, model, functools.partial(own_forward, model), call)
        is_short = call.is_short
        with graph_lock:
            outputs = graphs_of(model).replay(key, capture, call)
            report(model, "decoding", None)
            step: Any = graphs_of(model).captured[key]
            self._next, self._last = (
                functools.partial(step.follow_up, step.lend(), call.layers, list(cache.state_layers.values())),
                call,
            )
        if self._ahead:
            self._room = min(self._ahead, *(layer.room for layer in call.layers))
            self._room = min(self._room, max(call.span - 1 - cache.get_seq_length(), 0)) if call.span else self._room
            self._room = min(self._room, call.layers[0].short_steps) if is_short else self._room
        return outputs
