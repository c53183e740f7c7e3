"""What a measured divergence means, said only as far as its error allows."""

from typing import NamedTuple

LEAST_TO_ADVISE = 1024  # tokens. With fewer, a handful of them decides which layers look worst.
_ERRORS = 2  # standard errors, for about 95%
# In nats a token. bf16 itself diverges from float32 by 0.001 to 0.002, and other INT8 methods by 0.013 to 0.04.
_GRADES = {0.005: "nearly lossless", 0.04: "a small loss", float("inf"): "a clear loss"}


class Estimate(NamedTuple):
    mean: float
    error: float | None  # its standard error, where there was more than one sample

    @property
    def bounds(self) -> tuple[float, float]:
        margin = float("inf") if self.error is None else _ERRORS * self.error
        return self.mean - margin, self.mean + margin


def estimate(sums: list[float], counts: list[int]) -> Estimate:
    """The mean for a token, from blocks of tokens. Neighbours are alike, so only whole blocks count as independent."""
    mean, blocks = sum(sums) / sum(counts), len(sums)
    spread = sum((total - mean * count) ** 2 for total, count in zip(sums, counts, strict=True))
    return Estimate(mean, (spread * blocks / (blocks - 1)) ** 0.5 / sum(counts) if blocks > 1 else None)


def verdict(kl: Estimate, tokens: int) -> str:
    if tokens < LEAST_TO_ADVISE:
        return f"none. {tokens} tokens are too few for a verdict or for advice, which take {LEAST_TO_ADVISE}"
    low, high = (next((name for limit, name in _GRADES.items() if bound <= limit), "broken") for bound in kl.bounds)
    return low if low == high else f"between {low} and {high}. More text would tell"
