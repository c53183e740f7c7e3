"""The `hf-w8a8` command."""

import inspect
import json
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hf_w8a8_cli import __version__
from hf_w8a8_cli.commands import Chat, Check, Quantize, Serve

_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}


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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"hf-w8a8 {__version__}")
        raise typer.Exit


@app.callback()
def main(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """INT8 weights and activations for Hugging Face transformers."""


def _add(command: Any, **settings: Any) -> None:
    """Help lists a command's own options ahead of those that it inherits."""
    signature, own = inspect.signature(command), inspect.get_annotations(command)
    ordered = sorted(
        signature.parameters.values(), key=lambda p: (p.kind, p.kind is p.KEYWORD_ONLY and p.name not in own)
    )
    command.__signature__ = signature.replace(parameters=ordered)
    app.command(**settings)(command)


_add(Quantize, cls=_JsonCommand, short_help="Write an INT8 copy of a checkpoint.")
_add(Check, cls=_JsonCommand, short_help="Compare float and INT8 on your text and this machine.")
_add(Chat, cls=_JsonCommand)
_add(Serve, context_settings=_PASS_THROUGH, options_metavar="[MODEL] [OPTIONS]")
