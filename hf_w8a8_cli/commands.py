"""Each command's help and its own options."""

import enum
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from hf_w8a8_cli.options import Command, Int8KvCache, ModelCommand

LEAST_TOKENS, MOST_TOKENS = 40, 2**18  # the least is what `check.cost` needs to time decoding

TextColumn = Annotated[
    str | None,
    Option(metavar="NAME", help="The column of a .jsonl, .json, .csv, .tsv or .parquet file. By default, text."),
]


class Format(str, enum.Enum):
    ours = "hf-w8a8"
    exported = "compressed-tensors"


@dataclass
class Quantize(ModelCommand):
    """Write an INT8 copy of a checkpoint, a few tensors at a time, so that it need not fit in memory."""

    out: Annotated[Path, Argument(metavar="OUT", help="A folder that is new or empty.")]
    _: KW_ONLY
    file_format: Annotated[
        Format, Option("--format", case_sensitive=False, help="compressed-tensors is for vLLM and SGLang.")
    ] = Format.ours
    rotate: Annotated[
        bool | None,
        Option(help="Rotate before rounding, which tames outliers. On by default, but off for compressed-tensors."),
    ] = None
    int8_kv_cache: Int8KvCache = False
    calibration_text: Annotated[Path | None, Option(metavar="FILE", help="Calibrate on this text or data set.")] = None
    text_column: TextColumn = None
    device: Annotated[str, Option(help="Where calibration runs: auto, cpu, cuda, cuda:1 and so on.")] = "auto"
    max_shard_size: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 500MB. By default the source's, up to 2GB.")
    ] = None
    push: Annotated[str | None, Option(metavar="REPO", help="Also upload OUT to this new repository of the Hub.")] = (
        None
    )
    private: Annotated[bool, Option("--private", help="Make that repository private.")] = False


@dataclass(kw_only=True)
class Check(ModelCommand):
    """Compare a float language or embedding model with its INT8 version, on your text and this machine."""

    text: Annotated[
        Path | None,
        Option(metavar="FILE", help="A few pages like those the model will see, or a data set. By default, our own."),
    ] = None
    text_column: TextColumn = None
    tokens: Annotated[int, Option(min=LEAST_TOKENS, max=MOST_TOKENS, help="How much of the text to use.")] = 4096
    window: Annotated[int, Option(min=LEAST_TOKENS, help="The tokens in one pass of the model.")] = 512
    plot: Annotated[Path, Option(metavar="FILE", help="A .png, .svg or .pdf.")] = Path("error-by-layer.png")
    no_plot: Annotated[bool, Option("--no-plot", help="Write no file.")] = False
    layers: Annotated[bool, Option(help="Estimate each layer's error, which takes a backward pass.")] = True
    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture to compare the models on too. It may be repeated.")
    ] = None
    original: Annotated[
        str | None,
        Option(metavar="MODEL", help="The float model, where MODEL is a checkpoint that is already in INT8."),
    ] = None
    to_card: Annotated[bool, Option("--to-card", help="Put the figures into that checkpoint's README.md.")] = False


@dataclass(kw_only=True)
class Chat(ModelCommand):
    """Chat with a model in INT8. A float checkpoint is quantized as it loads.

    Each line of the input is a question. /image PATH adds a picture to the next one, /clear starts anew, and /exit
    ends the chat.
    """

    image: Annotated[
        list[Path] | None, Option(metavar="FILE", help="A picture for the first question. It may be repeated.")
    ] = None
    system: Annotated[str | None, Option(metavar="TEXT", help="The system message.")] = None
    max_new_tokens: Annotated[int, Option(min=1, help="The longest answer.")] = 1024
    temperature: Annotated[
        float | None, Option(min=0, help="0 takes the likeliest token. The default is the model's.")
    ] = None
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None
    int8_kv_cache: Int8KvCache = False


@dataclass
class Eval(ModelCommand):
    """Run lm-evaluation-harness on a model in INT8. A float checkpoint is quantized as it loads.

    MODEL comes first. All other options, such as --tasks and --batch_size, go to `lm_eval`, whose --help lists them.
    """

    context: Context
    _: KW_ONLY
    int8_kv_cache: Int8KvCache = False


@dataclass
class Serve(Command):
    """Serve models in INT8 over the OpenAI API. A float checkpoint is quantized as it loads.

    MODEL and all other options, such as --port and --continuous-batching, go to `transformers serve`, whose --help
    lists them.
    """

    context: Context
    _: KW_ONLY
    int8_kv_cache: Int8KvCache = False
