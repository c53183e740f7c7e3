"""SmoothQuant's divisors for one group of layers, and the choice of strength and static scale by output error."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from hf_w8a8.calibration.groups import Source
from hf_w8a8.ops import reference

# None is no smoothing.
ALPHAS = (None, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
# The range of a static scale for rotated inputs, as a share of the largest value seen. Without rotation the largest
# values are the ones that matter most, and clipping them makes models worse.
CLIPS = (1.0, 0.8, 0.6, 0.45, 0.3)
# Strong smoothing brings the largest value seen of every channel to the edge of an unrotated static range, and other
# text then saturates. The samples cannot show that, so the errors of these strengths count this many times.
HANDICAPS: Mapping[float | None, float] = {0.8: 2.0, 0.9: 4.0}


class Choice(NamedTuple):
    divisor: torch.Tensor | None
    static_scale: torch.Tensor | None


class Evidence(NamedTuple):
    """Float32 tensors on one device."""

    ranges: torch.Tensor
    rows: torch.Tensor
    counts: torch.Tensor  # how many rows each stands for
    weights: torch.Tensor  # some rows of the layers' weights


def divisor_of(
    ranges: torch.Tensor, weight_ranges: torch.Tensor, alpha: float, source: Source | None, gain: torch.Tensor | None
) -> torch.Tensor:
    """`ranges ** alpha / weight_ranges ** (1 - alpha)`, as the source can take it. `gain` is that of a norm."""
    of_inputs, of_weights = (_floored(_shared(each, source)) for each in (ranges, weight_ranges))
    divisor = of_inputs**alpha / of_weights ** (1 - alpha)
    divisor /= divisor.median()  # a common factor changes no code, and this one keeps float16 in range
    if gain is not None:
        # Nudged so that the divided gain has 8 bits, and so is exact in every dtype.
        nudged = gain / (gain / divisor).bfloat16()
        divisor = torch.where((nudged / divisor - 1).abs() < 0.01, nudged, divisor)
    return divisor


def static_scale_of(largest: torch.Tensor) -> torch.Tensor:
    return (largest.clamp_min(reference.SMALLEST_MAGNITUDE) / 127).reshape(1)


def best_choices(
    evidence: Evidence, divisors: Mapping[float | None, torch.Tensor | None], rotate: bool
) -> tuple[Choice, Choice]:
    """For dynamic scales, and for a static one. `divisors` has one for each alpha."""
    ranges, rows, counts, weights = evidence
    expected = rows @ weights.T

    def error(values: torch.Tensor, scale: torch.Tensor, rounded_weights: torch.Tensor) -> torch.Tensor:
        return (_rounded(values, scale) @ rounded_weights.T - expected).square().sum(1) @ counts

    dynamic, static = [], []
    for alpha, divisor in divisors.items():
        values, smoothed = (rows, weights) if divisor is None else (rows / divisor, weights * divisor)
        if rotate:
            values, smoothed = reference.rotate_rows(values), reference.rotate_rows(smoothed)
        smoothed = _rounded(smoothed, _row_scales(smoothed))
        dynamic.append((error(values, _row_scales(values), smoothed), Choice(divisor, None)))
        largest = values.abs().max() if rotate else reference.smooth(ranges, divisor).max()
        scales = (static_scale_of(largest * clip) for clip in (CLIPS if rotate else (1.0,)))
        handicap = 1.0 if rotate else HANDICAPS.get(alpha, 1.0)
        static += [(handicap * error(values, scale, smoothed), Choice(divisor, scale)) for scale in scales]
    return _least(dynamic), _least(static)


def _least(tried: list[tuple[torch.Tensor, Choice]]) -> Choice:
    return tried[int(torch.stack([error for error, _ in tried]).argmin())][1]


def _row_scales(values: torch.Tensor) -> torch.Tensor:
    return values.abs().amax(1, keepdim=True).clamp_min(reference.SMALLEST_MAGNITUDE) / 127


def _rounded(values: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return (values / scale).clamp_(-127, 127).round_().mul_(scale)


def _shared(ranges: torch.Tensor, source: Source | None) -> torch.Tensor:
    """Channels that come from one output of the source get the largest of their ranges."""
    if source is None:
        return ranges
    channels = source.channels.to(ranges.device)
    return ranges.new_zeros(source.width).scatter_reduce_(0, channels, ranges, "amax")[channels]


def _floored(ranges: torch.Tensor) -> torch.Tensor:
    """A channel that was all but silent in the samples must not be blown up. After a ReLU, most may be."""
    live = ranges[ranges > 0]
    return ranges.clamp_min(0.01 * live.median()) if len(live) else torch.ones_like(ranges)
