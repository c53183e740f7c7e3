"""The arguments and options that several commands take."""

import enum
import os
import re
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from hf_w8a8.checkpoint.calibration import Calibration
from hf_w8a8.config import W8A8Config

# A comma inside braces or brackets belongs to a regular expression.
_SEPARATOR = re.compile(r",(?![^{\[]*[}\]])")


class Activation(str, enum.Enum):
    dynamic = "dynamic"
    static = "static"


class FloatType(str, enum.Enum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Model = Annotated[str, typer.Argument(metavar="MODEL", help="A folder, or a repository of the Hub.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the repository.")]
TrustRemoteCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the checkpoint's own Python code.")]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 and so on. auto spreads the model over the GPUs.")]
Dtype = Annotated[FloatType, typer.Option(case_sensitive=False, help="Of what stays float. auto is the checkpoint's.")]

KeepFloat = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A module to leave in float, by name or pattern. Repeat it, or use commas."),
]
Rotate = Annotated[bool, typer.Option(help="Rotate inputs and weights before rounding, which tames outliers.")]
QuantizeLmHead = Annotated[bool, typer.Option("--quantize-lm-head", help="Make the output head INT8 too.")]
Activations = Annotated[
    Activation, typer.Option(case_sensitive=False, help="A scale for each token, or a calibrated one for each layer.")
]
CalibrationFile = Annotated[
    Path | None, typer.Option(metavar="FILE", help="A saved Calibration, or a SmoothQuant act_scales file.")
]
Int8KvCache = Annotated[bool, typer.Option("--int8-kv-cache", help="Keep keys and values in INT8 while generating.")]


def make_config(
    keep_float: list[str] | None = None,
    rotate: bool = True,
    quantize_lm_head: bool = False,
    activations: Activation = Activation.dynamic,
    calibration: Calibration | Path | None = None,
    int8_kv_cache: bool = False,
    will_calibrate: bool = False,
) -> W8A8Config:
    if activations is Activation.static and not (calibration or will_calibrate):
        raise ValueError("--activations static needs --calibration FILE, or quantize's --calibration-text FILE.")
    return W8A8Config(
        [name for entry in keep_float or () for name in _SEPARATOR.split(entry)],
        rotate=rotate,
        quantize_lm_head=quantize_lm_head,
        activations=activations.value,
        calibration=os.path.expanduser(calibration) if isinstance(calibration, Path) else calibration,
        kv_cache="int8" if int8_kv_cache else None,
    )


def placement(device: str, dtype: FloatType) -> dict[str, Any]:
    """The `device_map` and `dtype` of `from_pretrained`."""
    device = device.strip().lower()
    gpus = ["cuda"] * torch.cuda.is_available() + [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["auto", "cpu", *gpus] + ["mps"] * torch.backends.mps.is_available()
    if device not in known:
        raise ValueError(f"This machine has no device {device!r}. Pass one of {', '.join(known)} to --device.")
    return {"device_map": device, "dtype": dtype.value}
