"""Partial LoRA: a low-rank branch that acts on image tokens alone, and so cannot be merged into the weight."""

from typing import Any, NamedTuple

import torch
from torch import nn

from hf_w8a8.compat.hooks import intercepted
from hf_w8a8.fallback import Unfusable
from hf_w8a8.layers.linear import Operands, W8A8Linear
from hf_w8a8_kernels.operands import LowRank

# The keyword under which a model hands its `ImageTokens` to its layers.
IMAGE_TOKENS = "image_tokens"


class ImageTokens(NamedTuple):
    """Rows of the flattened batch: `span` runs from the first image token to the last, and `gaps` marks text in it.

    Zeroing the gaps in the narrow middle of the branch costs less than gathering and scattering whole rows.
    """

    span: slice
    gaps: torch.Tensor | None

    @classmethod
    def of(cls, mask: torch.Tensor, device: torch.device) -> "ImageTokens | None":
        """The one look at the mask's values that a forward pass takes."""
        is_image = mask.detach().flatten().cpu().bool()
        rows = is_image.nonzero()
        if not len(rows):
            return None
        span = slice(int(rows[0]), int(rows[-1]) + 1)
        return cls(span, None if len(rows) == span.stop - span.start else (~is_image[span, None]).to(device))

    def text_rows(self, count: int, device: torch.device) -> torch.Tensor:
        """The `gaps` of a span that covers `count` rows from the first."""
        is_text = torch.ones((count, 1), dtype=torch.bool, device=device)
        is_text[self.span] = False if self.gaps is None else self.gaps
        return is_text

    def gaps_on(self, device: torch.device) -> torch.Tensor | None:
        return None if self.gaps is None else self.gaps.to(device)


class PartialLora:
    """A mixin for linear layers. Its two matrices stay float."""

    Plora_A: nn.Linear
    Plora_B: nn.Linear
    lora_scaling: float

    def forward(self, input: torch.Tensor, image_tokens: ImageTokens | None = None) -> torch.Tensor:
        out = super().forward(input)  # type: ignore[misc]
        if image_tokens is not None:
            span, gaps, out = image_tokens.span, image_tokens.gaps_on(out.device), out.contiguous()
            middle = self.Plora_A(input.flatten(0, -2)[span])
            added = self.Plora_B(middle if gaps is None else middle.masked_fill(gaps, 0))
            out.flatten(0, -2)[span].add_(added, alpha=self.lora_scaling)
        return out


class W8A8PartialLoraLinear(PartialLora, W8A8Linear):
    def operands(self, with_images: bool = False) -> Operands | None:
        operands = super().operands()
        if operands is None or not with_images:
            return operands
        halves: list[Any] = [self._modules.get(name) for name in ("Plora_A", "Plora_B")]
        if any(
            type(half) is not nn.Linear or half._parameters["bias"] is not None or intercepted(half) for half in halves
        ):
            raise Unfusable("a low-rank branch was replaced, or has a hook")
        down, up = (half._parameters["weight"] for half in halves)
        return operands._replace(low_rank=LowRank(down, up, self.lora_scaling))


class PartialLoraLinear(PartialLora, nn.Linear):
    int8_class = W8A8PartialLoraLinear

    def __init__(self, in_features: int, out_features: int, rank: int, alpha: float, **options: Any) -> None:
        super().__init__(in_features, out_features, **options)
        self.Plora_A = nn.Linear(in_features, rank, bias=False)
        self.Plora_B = nn.Linear(rank, out_features, bias=False)
        self.lora_scaling = alpha / rank
