"""The declarations of the commands, which load without the package."""

import re

import pytest

import hf_w8a8
from hf_w8a8_cli.check.cost import NEW_TOKENS, SHORT_PROMPT
from hf_w8a8_cli.commands import LEAST_TOKENS
from tests.support.processes import python, without


@pytest.mark.parametrize(
    ("command", "in_order"),
    [("quantize", "MODEL.*OUT.*--format.*--keep-float"), ("check", "--text.*--dtype"), ("serve", "--no-rotate")],
)
def test_help_needs_no_torch(command, in_order):
    printed = python("-c", without("torch") + "from hf_w8a8_cli.app import app; app()", command, "--help")
    assert re.search(in_order, printed, re.DOTALL)


def test_the_version_needs_no_torch():
    printed = python("-c", without("torch") + "from hf_w8a8_cli.app import app; app()", "--version")
    assert printed == f"hf-w8a8 {hf_w8a8.__version__}\n"


def test_the_least_text_is_enough_to_time_decoding():
    assert LEAST_TOKENS == SHORT_PROMPT + NEW_TOKENS
