"""How far a model's next-token predictions are from the float model's."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device

_ROWS = 64  # of a vocabulary's width each, in float32 at one time


@dataclass
class Tally:
    """Running sums, so that no logits are kept."""

    tokens: int = 0
    predicted: int = 0
    divergence: float = 0.0
    agreements: int = 0
    surprise: float = 0.0

    def add(self, logits: torch.Tensor, float_logits: torch.Tensor, ids: torch.Tensor) -> None:
        """One window: logits [tokens, vocabulary] for its ids [tokens]."""
        for start in range(0, len(ids), _ROWS):
            actual, expected = (each[start : start + _ROWS].float().log_softmax(-1) for each in (logits, float_logits))
            terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual))
            self.divergence += terms.sum().item()
            self.agreements += int((actual.argmax(-1) == expected.argmax(-1)).sum())
            following = ids[start + 1 : start + 1 + _ROWS].to(actual.device)
            self.surprise += F.nll_loss(actual[: len(following)], following, reduction="sum").item()
        self.tokens += len(ids)
        self.predicted += len(ids) - 1

    @property
    def kl(self) -> float:
        """KL(float || this model) in nats for a token."""
        return self.divergence / self.tokens

    @property
    def top1_agreement(self) -> float:
        return self.agreements / self.tokens

    @property
    def perplexity(self) -> float:
        mean = self.surprise / self.predicted
        return math.inf if mean > 700 else math.exp(mean)


def logits_of(model: Any, window: torch.Tensor) -> torch.Tensor:
    """[1, tokens, vocabulary] for the ids [tokens]."""
    return model(input_ids=placed(model, window), use_cache=False).logits


def placed(model: Any, window: torch.Tensor) -> torch.Tensor:
    """A batch of one. Where the embeddings are offloaded, accelerate's hooks move it."""
    device = model.get_input_embeddings().weight.device
    return window[None].to("cpu" if device.type == "meta" else device)


class FloatRecord:
    """Gives the float model's logits after that model is gone.

    It keeps the output head and what the head read, which is far less than the logits or the model.
    """

    @torch.no_grad()
    def __init__(self, model: Any, windows: Iterable[torch.Tensor]) -> None:
        head, self.tally = model.get_output_embeddings(), Tally()
        self._states: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: self._states.append(inputs[0].to("cpu", copy=True))):
            for count, window in enumerate(windows, 1):
                (logits,) = logits_of(model, window)
                if len(self._states) != count or type(head).forward is not torch.nn.Linear.forward:
                    raise ValueError(f"The logits of {type(model).__name__} do not come from one plain output head.")
                if (logits.isnan() | logits.isposinf()).any():
                    raise ValueError(f"The float model overflows in {model.dtype}. Use bfloat16 or float32.")
                self.tally.add(logits, logits, window)
        with align_module_device(head):
            self._head = [tensor.detach().cpu() for tensor in (head.weight, head.bias) if tensor is not None]

    @torch.no_grad()
    def compare(self, model: Any, windows: Iterable[torch.Tensor]) -> Tally:
        """`windows` are those that were recorded."""
        tally, states = Tally(), iter(self._states)
        with model.get_output_embeddings().register_forward_hook(self._beside(states)):
            for window in windows:
                logits, float_logits = logits_of(model, window)
                tally.add(logits, float_logits, window)
        return tally

    def _beside(self, states: Iterator[torch.Tensor]) -> Any:
        """As a second row of the batch, the float logits get whatever the model does after its head, such as a cap."""

        def hook(head: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            operands = (tensor.to(output.device) for tensor in (next(states), *self._head))
            return torch.cat([output, F.linear(*operands)])

        return hook
