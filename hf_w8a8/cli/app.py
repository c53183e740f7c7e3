"""The `hf-w8a8` command."""

import json
from typing import Any

import typer
from typer.core import TyperCommand

from hf_w8a8.cli.chat import chat
from hf_w8a8.cli.check import check
from hf_w8a8.cli.quantize import quantize
from hf_w8a8.cli.serve import PASS_THROUGH, serve


class _JsonCommand(TyperCommand):
    """With --json, a mistake in the arguments is a line of JSON too, like any other error."""

    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        as_json = "--json" in args  # parsing empties the list
        try:
            return super().parse_args(context, args)
        except Exception as error:  # Typer does not export the class of all usage errors
            if as_json and hasattr(error, "format_message"):
                print(json.dumps({"error": error.format_message()}))
            raise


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


for command in (quantize, check, chat):
    app.command(cls=_JsonCommand)(command)
app.command(context_settings=PASS_THROUGH, options_metavar="[MODEL] [OPTIONS]")(serve)
