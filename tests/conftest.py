import pytest
import torch
import transformers

from tests.support import interpreter, models, replay
from tests.support.interpreter import INTERPRETED

transformers.logging.disable_progress_bar()


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: not item.get_closest_marker("real_weights"))  # the longest must not start last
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

    def quantized(family="llama", rotate=True, modules_to_not_convert=None, fuse=True, **kwargs):
        config = W8A8Config(modules_to_not_convert, rotate=rotate, fuse=fuse)
        return models.FAMILIES[family].auto.from_pretrained(float_folder(family), quantization_config=config, **kwargs)

    return quantized


def place(name, monkeypatch):
    if name != "interpreted":
        return name
    interpreter.install(monkeypatch)
    replay.install(monkeypatch)
    return "cpu"


@pytest.fixture(params=["interpreted"] if INTERPRETED else [pytest.param("cuda", marks=pytest.mark.gpu)])
def kernel_device(request, monkeypatch):
    """A device on which the kernels run: a GPU, or the CPU under the interpreter, with replays in place of graphs."""
    return place(request.param, monkeypatch)


@pytest.fixture(params=["interpreted"] if INTERPRETED else ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request, monkeypatch):
    """`device`, or under the interpreter `kernel_device`."""
    return place(request.param, monkeypatch)


@pytest.fixture
def without_gradients():
    with torch.no_grad():
        yield
