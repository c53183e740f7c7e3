"""`hf-w8a8 quantize`."""

import copy
import dataclasses
import warnings
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from hf_w8a8.conversion.result import Converted
from hf_w8a8.conversion.run import convert
from hf_w8a8.conversion.source import Source
from hf_w8a8_cli import inputs, loading
from hf_w8a8_cli.commands import Format, Quantize
from hf_w8a8_cli.console import reporting
from hf_w8a8_cli.texts import read_text

quantize = Quantize  # the command as a function


def run(given: Quantize) -> None:
    with reporting(given.as_json) as output:
        text, trust = given.calibration_text, given.trust_remote_code
        if given.private and given.push is None:
            raise ValueError("--private needs --push REPO.")
        if given.calibration and text:
            raise ValueError("Pass either --calibration or --calibration-text, not both.")
        if given.text_column and not text:
            raise ValueError("--text-column needs --calibration-text FILE.")
        export = given.file_format is Format.exported
        if given.rotate is None:
            given.rotate = not export
            if export and not (given.calibration or text):
                warnings.warn(
                    "This format is not rotated, so outliers cost accuracy. Add --calibration-text.", stacklevel=1
                )
        config = loading.make_config(given, given.int8_kv_cache, will_calibrate=bool(text))
        choices: dict[str, Any] = {
            "export": export,
            "dtype": given.dtype.value,
            "calibration_text": text and read_text(text, given.text_column),
            "device": _one_device(loading.placement(given)["device_map"]),
            "shard_bytes": None if given.max_shard_size is None else _bytes_of(given.max_shard_size),
            "repository": given.push and given.push.strip(),
            "private": given.private,
        }
        with inputs.looking_up(given.model) as name:
            source = Source(name, given.revision)
        model_config = inputs.read_config(str(source.folder), trust_remote_code=trust)
        result = convert(source, given.out, _model_class(model_config, trust), model_config, config, **choices)
        output.result(dataclasses.asdict(result), _describe(result))


def _one_device(device: str) -> str:
    return device if device != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def _bytes_of(size: str) -> int:
    try:
        count = convert_file_size_to_int(size.strip().upper())
    except ValueError:
        count = 0
    if count <= 0:
        raise ValueError(f"--max-shard-size takes a whole number with a unit, such as 500MB or 2GiB, not {size!r}.")
    return count


def _model_class(config: PreTrainedConfig, trust_remote_code: bool) -> type[PreTrainedModel]:
    named = inputs.model_class(config)
    if issubclass(named, PreTrainedModel):
        return named
    with torch.device("meta"):  # an Auto class tells its choice only by building the model
        return type(named.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code))


def _describe(result: Converted) -> str:
    layers = result.int8_layers + len(result.float_layers)
    before, after = result.bytes_before / 2**20, result.bytes_after / 2**20
    lines = [
        f"{result.model_class}: {result.int8_layers} of {layers} layers in INT8, "
        f"{before:,.1f} MiB -> {after:,.1f} MiB ({after / before:.2f}x)",
        f"Copied {', '.join(result.copied_files) or 'no other file'}",
        f"Wrote {result.output}",
    ]
    return "\n".join(lines + [f"Pushed {result.url}"] * bool(result.url))
