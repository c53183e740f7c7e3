"""`hf-w8a8 quantize`."""

import copy
import dataclasses
import enum
import warnings
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import convert_file_size_to_int

from hf_w8a8.cli import inputs, options
from hf_w8a8.cli.console import reporting
from hf_w8a8.conversion.result import EXPORTED, OURS, Converted
from hf_w8a8.conversion.run import convert
from hf_w8a8.conversion.source import Source


class Format(str, enum.Enum):
    ours = OURS
    exported = EXPORTED


FormatOption = Annotated[
    Format, typer.Option("--format", case_sensitive=False, help="compressed-tensors is for vLLM and SGLang.")
]
Rotate = Annotated[
    bool | None,
    typer.Option(help="Rotate before rounding, which tames outliers. On by default, but off for compressed-tensors."),
]
Output = Annotated[Path, typer.Argument(metavar="OUT", help="A folder that is new or empty.")]
CalibrationText = Annotated[Path | None, typer.Option(metavar="FILE", help="Calibrate on this UTF-8 text.")]
CalibrationDevice = Annotated[str, typer.Option(help="Where calibration runs: auto, cpu, cuda, cuda:1 and so on.")]
MaxShardSize = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Such as 500MB. By default the source's, up to 2GB.")
]
Push = Annotated[str | None, typer.Option(metavar="REPO", help="Also upload OUT to this new repository of the Hub.")]
Private = Annotated[bool, typer.Option("--private", help="Make that repository private.")]


def quantize(
    model: options.Model,
    out: Output,
    file_format: FormatOption = Format.ours,
    keep_float: options.KeepFloat = None,
    rotate: Rotate = None,
    quantize_lm_head: options.QuantizeLmHead = False,
    activations: options.Activations = options.Activation.dynamic,
    int8_kv_cache: options.Int8KvCache = False,
    calibration: options.CalibrationFile = None,
    calibration_text: CalibrationText = None,
    device: CalibrationDevice = "auto",
    dtype: options.Dtype = options.FloatType.auto,
    max_shard_size: MaxShardSize = None,
    push: Push = None,
    private: Private = False,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """Write an INT8 copy of a checkpoint, a few tensors at a time, so that it need not fit in memory."""
    with reporting(as_json) as output:
        if private and push is None:
            raise ValueError("--private needs --push REPO.")
        if calibration and calibration_text:
            raise ValueError("Pass either --calibration or --calibration-text, not both.")
        export = file_format is Format.exported
        if export and rotate is None and not (calibration or calibration_text):
            warnings.warn(
                "This format is not rotated, so outliers cost accuracy. Add --calibration-text.", stacklevel=1
            )
        rotate = not export if rotate is None else rotate
        config = options.make_config(
            keep_float, rotate, quantize_lm_head, activations, calibration, int8_kv_cache, bool(calibration_text)
        )
        choices: dict[str, Any] = {
            "export": export,
            "dtype": dtype.value,
            "calibration_text": calibration_text and inputs.read_text(calibration_text),
            "calibration_device": _one_device(options.placement(device, dtype)["device_map"]),
            "shard_bytes": None if max_shard_size is None else _bytes_of(max_shard_size),
            "repository": push and push.strip(),
            "private": private,
        }
        source = Source(inputs.model_name(model), revision)
        model_config = inputs.read_config(str(source.folder), trust_remote_code=trust_remote_code)
        result = convert(source, out, _model_class(model_config, trust_remote_code), model_config, config, **choices)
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
        f"Wrote {result.output}",
    ]
    return "\n".join(lines + [f"Pushed {result.url}"] * bool(result.url))
