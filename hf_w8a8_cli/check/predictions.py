"""How far a model's next-token predictions are from the float model's."""

import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from transformers import BatchFeature

from hf_w8a8_cli.check.verdict import Estimate, estimate

_ROWS = 64  # of a vocabulary's width each, in float32 at one time


class Sample(NamedTuple):
    """`ids` [tokens], with a processor's `others`. The predictions count from the token at `first` on."""

    ids: torch.Tensor
    others: Mapping[str, Any] = MappingProxyType({})
    first: int = 0

    def inputs(self, model: Any) -> dict[str, Any]:
        ids = placed(model, self.ids)
        return {"input_ids": ids, **BatchFeature(dict(self.others)).to(ids.device, model.dtype)}


@dataclass
class Tally:
    """Sums for each block of tokens, so that no logits are kept."""

    counts: list[int] = field(default_factory=list)
    divergences: list[float] = field(default_factory=list)
    agreements: list[float] = field(default_factory=list)
    predicted: list[int] = field(default_factory=list)
    surprises: list[float] = field(default_factory=list)

    def add(self, logits: torch.Tensor, float_logits: torch.Tensor, sample: Sample) -> None:
        """Logits are [tokens, vocabulary]."""
        for start in range(sample.first, len(sample.ids), _ROWS):
            actual, expected = (each[start : start + _ROWS].float().log_softmax(-1) for each in (logits, float_logits))
            terms = torch.where(expected.isneginf(), 0, expected.exp() * (expected - actual))
            following = sample.ids[start + 1 : start + 1 + _ROWS].to(actual.device)
            self.counts.append(len(actual))
            self.divergences.append(terms.sum().item())
            self.agreements.append(int((actual.argmax(-1) == expected.argmax(-1)).sum()))
            self.predicted.append(len(following))
            self.surprises.append(F.nll_loss(actual[: len(following)], following, reduction="sum").item())

    @property
    def tokens(self) -> int:
        return sum(self.counts)

    @property
    def kl(self) -> Estimate:
        """KL(float || this model) in nats for a token."""
        return estimate(self.divergences, self.counts)

    @property
    def top1_agreement(self) -> Estimate:
        return estimate(self.agreements, self.counts)

    def perplexity(self, of_float: "Tally") -> Estimate:
        """The error is that of its distance from the float model's, which is far smaller than that of either."""
        mean = sum(self.surprises) / sum(self.predicted)
        value = math.inf if mean > 700 else math.exp(mean)
        error = estimate(list(map(operator.sub, self.surprises, of_float.surprises)), self.predicted).error
        return Estimate(value, error and error * value)

    def is_closer_than(self, other: "Tally") -> bool:
        """Beyond chance, on the same tokens."""
        return estimate(list(map(operator.sub, other.divergences, self.divergences)), self.counts).bounds[0] > 0


def logits_of(model: Any, sample: Sample) -> torch.Tensor:
    """[1, tokens, vocabulary]."""
    return model(**sample.inputs(model), use_cache=False).logits


def placed(model: Any, window: torch.Tensor) -> torch.Tensor:
    """A batch of one. Where the embeddings are offloaded, accelerate's hooks move it."""
    device = model.get_input_embeddings().weight.device
    return window[None].to("cpu" if device.type == "meta" else device)


class FloatRecord:
    """Gives the float model's logits after that model is gone.

    It keeps the output head and what the head read, which is far less than the logits or the model.
    """

    @torch.no_grad()
    def __init__(self, model: Any, samples: Iterable[Sample]) -> None:
        head, self.tally = model.get_output_embeddings(), Tally()
        self._states: list[torch.Tensor] = []
        with head.register_forward_pre_hook(lambda _, inputs: self._states.append(inputs[0].to("cpu", copy=True))):
            for count, sample in enumerate(samples, 1):
                (logits,) = logits_of(model, sample)
                if len(self._states) != count or type(head).forward is not torch.nn.Linear.forward:
                    raise ValueError(f"The logits of {type(model).__name__} do not come from one plain output head.")
                if (logits.isnan() | logits.isposinf()).any():
                    raise ValueError(f"The float model overflows in {model.dtype}. Use bfloat16 or float32.")
                self.tally.add(logits, logits, sample)
        with align_module_device(head):
            self._head = [tensor.detach().cpu() for tensor in (head.weight, head.bias) if tensor is not None]

    @torch.no_grad()
    def compare(self, model: Any, samples: Iterable[Sample]) -> Tally:
        """`samples` are those that were recorded."""
        tally, states = Tally(), iter(self._states)
        with model.get_output_embeddings().register_forward_hook(self._beside(states)):
            for sample in samples:
                logits, float_logits = logits_of(model, sample)
                tally.add(logits, float_logits, sample)
        return tally

    def _beside(self, states: Iterator[torch.Tensor]) -> Any:
        """As a second row of the batch, the float logits get whatever the model does after its head, such as a cap."""

        def hook(head: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
            operands = (tensor.to(output.device) for tensor in (next(states), *self._head))
            return torch.cat([output, F.linear(*operands)])

        return hook
