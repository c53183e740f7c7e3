"""What a trial found, and the file that keeps it between runs."""

import dataclasses
import json
import re
from pathlib import Path

MATCHES, REFUSED, UNTESTED, WRONG = "matches", "refused", "untested", "WRONG"


@dataclasses.dataclass
class Result:
    """`share` is the part of the linear and expert weights in INT8, and `reached` that of the INT8 layers that ran.

    `where` is the line that raised. `fusion`, `kv_cache` and `graphs` are those of `summary`, after the calls.
    A causal model's `structure` is "dense", "mixture" or "recurrent", which hybrids are too.
    `run` names the versions, the device and the dtype.
    """

    name: str
    outcome: str = MATCHES
    detail: str = ""
    where: str | None = None
    error: float | None = None
    share: float | None = None
    reached: float | None = None
    fusion: str | None = None
    structure: str | None = None
    generation: str | None = None
    kv_cache: str | None = None
    graphs: str | None = None
    seconds: float = 0
    run: str = ""

    @property
    def fused_share(self) -> float:
        """Of its layers."""
        counts = re.match(r"(\d+) of (\d+)", self.fusion or "")
        return int(counts[1]) / int(counts[2]) if counts else 0

    def __str__(self) -> str:
        detail = self.detail + (f" [{self.where}]" if self.where else "")
        if self.outcome == MATCHES:
            detail = f"error {self.error:.3f}, {self.share:.0%} INT8, {self.reached:.0%} of it ran"
            detail += f", fused {self.fusion}" + (f", generation {self.generation}" if self.generation else "")
        return f"{self.name:<40} {self.outcome:<8} {self.seconds:5.1f} s  {detail}"


def read(path: Path) -> dict[str, Result]:
    """The latest result for each name."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {result.name: result for result in (Result(**json.loads(line)) for line in lines)}


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(dataclasses.asdict(result)), file=file)
