"""The options that several commands take."""

import enum
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


class Activation(str, enum.Enum):
    dynamic = "dynamic"
    static = "static"


class FloatType(str, enum.Enum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


Int8KvCache = Annotated[bool, Option("--int8-kv-cache", help="Keep keys and values in INT8 while generating.")]


@dataclass(kw_only=True)
class Command:
    """Typer makes one from the command line."""

    keep_float: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A module to leave in float, by name or pattern. Repeat it, or use commas."),
    ] = None
    rotate: Annotated[bool | None, Option(help="Rotate inputs and weights before rounding, which tames outliers.")] = (
        True
    )
    smooth: Annotated[bool, Option(help="Move outliers into the weights, as a pass over random tokens finds them.")] = (
        True
    )
    quantize_lm_head: Annotated[bool, Option("--quantize-lm-head", help="Make the output head INT8 too.")] = False
    activations: Annotated[
        Activation, Option(case_sensitive=False, help="A scale for each token, or a calibrated one for each layer.")
    ] = Activation.dynamic
    calibration: Annotated[
        Path | None, Option(metavar="FILE", help="A saved Calibration, or a SmoothQuant act_scales file.")
    ] = None


@dataclass
class ModelCommand(Command):
    """One that reads the checkpoint itself."""

    model: Annotated[str, Argument(metavar="MODEL", help="A folder, or a repository of the Hub.")]
    _: KW_ONLY
    device: Annotated[str, Option(help="auto, cpu, cuda, cuda:1 and so on. auto spreads the model over the GPUs.")] = (
        "auto"
    )
    dtype: Annotated[FloatType, Option(case_sensitive=False, help="Of what stays float. auto is the checkpoint's.")] = (
        FloatType.auto
    )
    revision: Annotated[str | None, Option(help="A branch, tag or commit of the repository.")] = None
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the checkpoint's own Python code.")] = (
        False
    )
    as_json: Annotated[bool, Option("--json", help="Print only JSON on stdout.")] = False
