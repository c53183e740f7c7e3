"""The `hf-w8a8` command."""

import inspect
import json
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from hf_w8a8_cli import __version__
from hf_w8a8_cli.commands import Chat, Check, Eval, Quantize, Serve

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


def _command(options: type, **settings: Any) -> Callable[[Callable[[Any], None]], None]:
    """The fields of `options` are the command's. Help lists its own ahead of those that it inherits."""
    own = inspect.get_annotations(options)
    fields = inspect.signature(options).parameters.values()
    ordered = sorted(fields, key=lambda p: (p.kind, p.kind is p.KEYWORD_ONLY and p.name not in own))

    def add(run: Callable[[Any], None]) -> None:
        def parse(**given: Any) -> None:
            run(options(**given))

        vars(parse)["__signature__"] = inspect.Signature(ordered)
        parse.__annotations__ = {field.name: field.annotation for field in ordered}
        app.command(options.__name__.lower(), help=inspect.getdoc(options), **settings)(parse)

    return add


# Each imports its work, and with it torch, only once its arguments were found valid.
@_command(Quantize, cls=_JsonCommand, short_help="Write an INT8 copy of a checkpoint.")
def quantize(given: Quantize) -> None:
    from hf_w8a8_cli.quantize import run

    run(given)


@_command(Check, cls=_JsonCommand, short_help="Compare float and INT8 on your text and this machine.")
def check(given: Check) -> None:
    from hf_w8a8_cli.check.command import run

    run(given)


@_command(Chat, cls=_JsonCommand)
def chat(given: Chat) -> None:
    from hf_w8a8_cli.chat.command import run

    run(given)


@_command(Eval, context_settings=_PASS_THROUGH, short_help="Run lm-evaluation-harness on a model in INT8.")
def evaluate(given: Eval) -> None:
    from hf_w8a8_cli.evaluate import run

    run(given)


@_command(Serve, context_settings=_PASS_THROUGH, options_metavar="[MODEL] [OPTIONS]")
def serve(given: Serve) -> None:
    from hf_w8a8_cli.serve.command import run

    run(given)
