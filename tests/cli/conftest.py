import pytest
from transformers import AutoModelForCausalLM

from hf_w8a8 import W8A8Config
from tests.support import commands


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A float chat model. Tests must not change it."""
    return commands.saved(commands.chat_model(), tmp_path_factory.mktemp("chat"))


@pytest.fixture
def int8(folder):
    """`int8(rotate=False)` is that model, quantized on load."""

    def load(device="cpu", **options):
        return AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=W8A8Config(**options), device_map=device
        )

    return load
