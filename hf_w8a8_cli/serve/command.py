"""`hf-w8a8 serve`: `transformers serve`, with a loader that quantizes."""

import typer

from hf_w8a8.config import METHOD
from hf_w8a8_cli import commands, inputs, loading
from hf_w8a8_cli.console import reporting

serve = commands.Serve  # the command as a function


def run(given: commands.Serve) -> None:
    with reporting(as_json=False):
        from transformers.cli.serve import Serve
        from transformers.utils.import_utils import is_serve_available

        launcher = typer.Typer(add_completion=False, rich_markup_mode=None)
        launcher.command()(Serve)
        command = typer.main.get_command(launcher)
        with command.make_context(given.context.command_path, list(given.context.args)) as theirs:
            _check(theirs.params, given.int8_kv_cache)
            config = loading.make_config(given, given.int8_kv_cache)
            if not is_serve_available():
                raise ImportError("Serving needs more packages. Install them with: pip install 'hf-w8a8[serve]'")
            from hf_w8a8_cli.serve.loader import quantizing

            ignored = (
                "response_format and logprobs"
                + ", and with continuous batching stop" * theirs.params["continuous_batching"]
            )
            print(f"Note: transformers' server ignores a request's {ignored}.")
            with quantizing(config):
                command.invoke(theirs)


def _check(settings: dict, int8_kv_cache: bool) -> None:
    """Ahead of the server, whose own errors come with a traceback."""
    if settings["quantization"]:
        raise ValueError("--quantization chooses bitsandbytes. Leave it out: this server runs every model in W8A8.")
    if int8_kv_cache and settings["continuous_batching"]:
        raise ValueError("Continuous batching has a float cache of its own. Leave out --int8-kv-cache.")
    if model := settings["force_model"]:
        if model.lower().endswith(".gguf"):
            raise ValueError("A GGUF file is already quantized. Pass the float model.")
        name, _, revision = model.partition("@")
        config = inputs.read_config(name, revision or None, settings["trust_remote_code"])
        entry = getattr(config, "quantization_config", None)
        if entry and (method := entry.get("quant_method", "bitsandbytes")) not in (METHOD, "compressed-tensors"):
            raise ValueError(f"{name} is already quantized ({method}). Pass its float model.")
        if not type(config).__module__.startswith("transformers."):
            raise ValueError(
                f"`transformers serve` runs only the architectures of transformers itself, and not {config.model_type}."
            )
