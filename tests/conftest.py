import pytest
import torch
import transformers

from tests.support import models

transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def float_folder(tmp_path_factory):
    """`float_folder("llama")` is the folder of a tiny float32 checkpoint. Tests must not change it."""
    root = tmp_path_factory.mktemp("float")

    def folder(family):
        if not (root / family).exists():
            models.build(family).save_pretrained(root / family)
        return root / family

    return folder


@pytest.fixture
def load(float_folder):
    """`load("llama", rotate=False, dtype=...)` quantizes a tiny checkpoint on load."""
    from hf_w8a8 import W8A8Config

    def quantized(family="llama", rotate=True, modules_to_not_convert=None, **kwargs):
        config = W8A8Config(modules_to_not_convert, rotate=rotate)
        return models.FAMILIES[family].auto.from_pretrained(float_folder(family), quantization_config=config, **kwargs)

    return quantized
