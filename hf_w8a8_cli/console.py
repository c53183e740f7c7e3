"""What a command prints. Results go to stdout; progress, warnings and errors go to stderr."""

import contextlib
import json
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TextIO

import torch
import typer
from huggingface_hub.errors import StrictDataclassError
from jinja2 import TemplateError
from safetensors import SafetensorError
from transformers.utils.logging import tqdm

# What bad input or a small machine causes. Anything else is a defect, and keeps its traceback.
USER_ERRORS = (
    OSError,
    ValueError,
    ImportError,
    MemoryError,
    NotImplementedError,
    SafetensorError,
    StrictDataclassError,
    TemplateError,  # how a chat template refuses a conversation
    torch.OutOfMemoryError,
)
# The library's errors name its Python arguments.
_FLAGS = {
    "modules_to_not_convert": "--keep-float",
    "rotate=False": "--no-rotate",
    "smooth=False": "--no-smooth",
    "quantize_lm_head": "--quantize-lm-head",
    "activations='dynamic'": "--activations dynamic",
    "folded_only=True": "--calibration-text with --format compressed-tensors",
    "trust_remote_code=True": "--trust-remote-code",
}


@dataclass(frozen=True)
class Output:
    stream: TextIO
    as_json: bool

    def result(self, data: Mapping[str, Any], text: str) -> None:
        """`data` as one line of JSON, in which NaN and infinity are null; or `text`."""
        line = json.dumps(_plain(data), allow_nan=False) if self.as_json else text
        print(line, file=self.stream, flush=True)

    def partial(self, text: str) -> None:
        """Text that is still growing. JSON waits for the result."""
        if not self.as_json:
            print(text, end="", file=self.stream, flush=True)

    def error(self, error: BaseException) -> None:
        message = one_line(error)
        if flags := [f"{name} is {flag}" for name, flag in _FLAGS.items() if name in message]:
            message += f" (On the command line, {' and '.join(flags)}.)"
        print(f"Error: {message}", file=sys.stderr)
        if self.as_json:
            self.result({"error": message}, "")


@contextlib.contextmanager
def reporting(as_json: bool) -> Iterator[Output]:
    """Runs a command's body. What libraries print goes to stderr, and bad input ends it with one line and status 1."""
    output = Output(sys.stdout, as_json)
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            yield output
        except BrokenPipeError:  # the reader has left, and Typer ends quietly
            raise
        except USER_ERRORS as error:
            output.error(error)
            raise typer.Exit(1) from None


def progress(items: Iterable[Any] | None = None, description: str = "", **options: Any) -> Any:
    """A tqdm bar on stderr. HF_HUB_DISABLE_PROGRESS_BARS=1 turns it off, along with those of transformers."""
    return tqdm(items, desc=description, file=sys.stderr, **options)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split()) or (
        "Out of memory." if isinstance(error, MemoryError) else type(error).__name__
    )


def _show_warning(message: Any, *args: Any, **kwargs: Any) -> None:
    print(f"Warning: {one_line(message)}", file=sys.stderr)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
