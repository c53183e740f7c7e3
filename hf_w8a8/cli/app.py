"""The `hf-w8a8` command."""

import typer

from hf_w8a8.cli.chat import chat
from hf_w8a8.cli.check import check
from hf_w8a8.cli.quantize import quantize
from hf_w8a8.cli.serve import PASS_THROUGH, serve

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # help and errors are plain lines, and brackets in them stay text
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def main() -> None:
    """INT8 weights and activations for Hugging Face transformers."""


app.command()(quantize)
app.command()(check)
app.command()(chat)
app.command(context_settings=PASS_THROUGH, options_metavar="[MODEL] [OPTIONS]")(serve)
