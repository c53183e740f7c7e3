"""Runs `hf-w8a8 quantize` in this process, and compares what it wrote with quantizing on load."""

import json

import torch
import transformers
from safetensors.torch import load_file
from typer.testing import CliRunner

from hf_w8a8_cli.app import app


def invoke(*arguments):
    return CliRunner().invoke(app, ["quantize", *map(str, arguments)], catch_exceptions=False)


def quantize(*arguments):
    """The JSON of a run that must succeed."""
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def refusal(*arguments):
    """The message of a run that must fail."""
    done = invoke(*arguments, "--json")
    assert done.exit_code == 1, done.output
    return json.loads(done.stdout)["error"]


def stored(folder):
    return {key: tensor for file in folder.glob("*.safetensors") for key, tensor in load_file(file).items()}


def contents(folder):
    return {path.relative_to(folder): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert actual[name].dtype == tensor.dtype and torch.equal(actual[name], tensor), name


def assert_as_on_load(source, folder, config, auto=transformers.AutoModelForCausalLM, **options):
    """The folder loads to the bits of quantizing on load, and has the files that such a model saves."""
    expected = auto.from_pretrained(source, quantization_config=config, **options)
    actual, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_same_tensors(actual.state_dict(), expected.state_dict())

    expected.save_pretrained(saved := folder.with_name(f"{folder.name}-on-load"))
    assert_same_tensors(stored(folder), stored(saved))
    assert json.loads((folder / "config.json").read_text()) == json.loads((saved / "config.json").read_text())
    return actual, expected
