"""`hf-w8a8 check`: float against INT8 on the user's own text and machine."""

import dataclasses
import gc
import os
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from hf_w8a8.calibration.samples import token_ids
from hf_w8a8.config import W8A8Config
from hf_w8a8_cli import inputs, loading
from hf_w8a8_cli.check import embeddings
from hf_w8a8_cli.check import plot as plotting
from hf_w8a8_cli.check.cost import cost_of
from hf_w8a8_cli.check.layers import layer_errors, worth_leaving_in_float
from hf_w8a8_cli.check.predictions import FloatRecord, Tally
from hf_w8a8_cli.check.report import as_text
from hf_w8a8_cli.commands import LEAST_TOKENS, Check
from hf_w8a8_cli.console import progress, reporting
from hf_w8a8_cli.texts import read_text

_CHARACTERS_PER_TOKEN = 64  # generous: it only spares us the rest of a large data set


check = Check  # the command as a function


def run(given: Check) -> None:
    with reporting(given.as_json) as output:
        model, config = given.model, loading.make_config(given)
        placement, passage = (
            loading.placement(given),
            read_text(given.text, given.text_column, given.tokens * _CHARACTERS_PER_TOKEN),
        )
        picture = _checked_plot(given.plot) if given.layers and not given.no_plot else None
        source = inputs.Checkpoint(model, given.revision, given.trust_remote_code)
        if not (embeds := source.embeds):
            source.check_generates("or an embedding model, ")
        if inputs.is_quantized(source.config):
            raise ValueError(f"{model} is already quantized. Pass the float model, which check quantizes itself.")
        if embeds:
            passages = embeddings.passages_of(source, passage, given.tokens, given.window)
            result = {"model": model, **embeddings.measure(source, config, passages, **placement)}
            return output.result(result, as_text(result))
        windows = _windows(source, passage, given.tokens, given.window)

        result = _measure(lambda each: source.load(each, **placement), config, windows, given.layers)
        result = {"model": model, **result, "plot": picture}
        if picture:
            title = f"{model}: KL {result['int8']['kl']:.3g} with all these layers in INT8"
            plotting.draw(result["layers"], result["worth_leaving_in_float"], title, picture)
        output.result(result | {"layers": list(map(dataclasses.asdict, result["layers"]))}, as_text(result))


def _measure(
    load: Callable[[W8A8Config | None], Any], config: W8A8Config, windows: list[torch.Tensor], by_layer: bool
) -> dict[str, Any]:
    """Holds one model at a time."""

    def column(model: Any, tally: Tally) -> dict[str, Any]:
        quality = {name: getattr(tally, name) for name in ("kl", "perplexity", "top1_agreement")}
        return quality | dataclasses.asdict(cost_of(model, windows[0]))

    def int8_column(config: W8A8Config, title: str) -> dict[str, Any]:
        gc.collect()  # models have cycles, which would keep the last one in memory
        model = load(config)
        return column(model, record.compare(model, progress(windows, title)))

    original = load(None)
    record = FloatRecord(original, progress(windows, "Float"))
    devices = sorted({str(parameter.device) for parameter in original.parameters()})
    result: dict[str, Any] = {"device": ", ".join(devices), "dtype": str(original.dtype).removeprefix("torch.")}
    result |= {"tokens": record.tally.tokens, "float": column(original, record.tally)}
    errors = layer_errors(original, config, progress(windows, "Error by layer")) if by_layer else []
    del original

    result["int8"] = int8_column(config, "INT8")
    suggested, mixed = worth_leaving_in_float(errors), config._fresh_copy()
    mixed.modules_to_not_convert += suggested
    return result | {
        "mixed": int8_column(mixed, "Mixed") if suggested else None,
        "worth_leaving_in_float": suggested,
        "modules_to_not_convert": mixed.modules_to_not_convert,
        "layers": errors,
    }


def _windows(source: inputs.Checkpoint, text: str, most: int, width: int) -> list[torch.Tensor]:
    """Each begins with the first token that the tokenizer gives every text, if it has one."""
    tokenizer, config = source.tokenizer(), source.config.get_text_config()
    ids = list(islice(token_ids(tokenizer, text), most))
    if len(ids) < LEAST_TOKENS:
        raise ValueError(f"The text has {len(ids)} tokens, and check needs {LEAST_TOKENS}. A few pages are best.")
    if max(ids) >= config.vocab_size:
        raise ValueError(f"The tokenizer gives token {max(ids)}, but the model knows only {config.vocab_size}.")
    start = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    step = min(width, source.context_length or width) - len(start)
    return [torch.tensor(start + ids[first : first + step]) for first in range(0, len(ids), step)]


def _checked_plot(path: Path) -> Path:
    """Before the long work, not after it."""
    path = path.expanduser()
    if path.suffix.lower() not in plotting.SUFFIXES:
        raise ValueError(f"The plot's name must end in {' or '.join(plotting.SUFFIXES)}, unlike {path}.")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise OSError(f"Cannot write {path}. Pass another place to --plot, or --no-plot.")
    return path
