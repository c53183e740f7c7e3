"""The `hf-w8a8` command."""

import typer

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
