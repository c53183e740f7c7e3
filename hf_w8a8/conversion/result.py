"""What a conversion made. The command prints it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

OURS, EXPORTED = "hf-w8a8", "compressed-tensors"


@dataclass
class Converted:
    """The bytes are those of the tensors in the files. `float_layers` gives each one's reason."""

    output: Path
    format: str
    model_class: str
    dtype: str
    settings: dict[str, Any]
    int8_layers: int
    float_layers: dict[str, str]
    bytes_before: int
    bytes_after: int
    shards: int
    copied_files: list[str]
    unused_tensors: list[str]
    url: str | None = None
