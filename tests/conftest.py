import gc
import os

# The workers share the cores. torch reads this as it loads, here and in the processes that tests start.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(os.cpu_count() // int(workers), 1)))

import pytest
import torch
import transformers
from packaging.version import Version

from hf_w8a8.compat import releases
from tests.support import interpreter, models, replay
from tests.support.interpreter import INTERPRETED

SLOW = ("real_weights", "install", "subprocess", "compile", "vllm")  # the longest first
# What leans on inner parts of transformers. CI runs it on every supported release, with the kernels interpreted.
SENSITIVE = (
    "contract/test_transformers.py",
    "contract/test_hub_kernels.py",
    "contract/test_trials.py",
    "checkpoint/test_round_trip.py",
    "decode/test_generate.py",
    "decode/test_cache.py",
    "decode/test_last_token.py",
    "decode/test_loop.py::test_a_padded_batch",
    "decode/test_batching.py::test_requests_get_the_tokens_of_a_plain_pass[interpreted-llama",
    "decode/test_batching.py::test_requests_get_the_tokens_of_a_plain_pass[interpreted-gemma3",
    "decode/test_batching.py::test_a_direct_call",
    "decode/test_graphs.py::test_an_unfused_model",
    "fusion/test_cpu_graphs.py::test_graphs_that_share_their_memory_give_the_bits_of_plain_calls[bert",
    "fusion/test_families.py::test_on_the_cpu",
    "fusion/test_towers.py::test_on_the_cpu",
    "fusion/test_guard.py::test_a_change_takes_effect",
    "fusion/test_guard.py::test_recorded_outputs",
    "fusion/test_guard.py::test_gradients",
    "fusion/test_guard.py::test_a_custom",
    "fusion/test_guard.py::test_a_model_survives",
    "fusion/test_guard.py::test_fuse_false",
    "layers/test_experts.py::test_loading",
    "models/internlm/test_decoder.py",
)
transformers.logging.disable_progress_bar()


def pytest_configure(config):
    if config.option.markexpr.startswith("interpreter") and not INTERPRETED:
        raise pytest.UsageError("Triton chooses its interpreter as it loads. Run: TRITON_INTERPRET=1 pytest -m ...")


def pytest_ignore_collect(collection_path, config):
    """A run for one release need not import the other files."""
    if config.option.markexpr.startswith("sensitive") and collection_path.suffix == ".py":
        path = collection_path.relative_to(config.rootpath / "tests").as_posix()
        return not path.startswith(tuple(entry.partition("::")[0] for entry in SENSITIVE)) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "interpreted" in map(str, getattr(getattr(item, "callspec", None), "params", {}).values()):
            item.add_marker("interpreter")
        if (
            item.nodeid.removeprefix("tests/").startswith(SENSITIVE) and "float16" not in item.name
        ):  # one dtype shows it
            item.add_marker("sensitive")
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
    if config.args_source is not config.ArgsSource.ARGS and not (config.option.markexpr or config.option.keyword):
        config.hook.pytest_deselected(items=[item for item in items if not is_quick(item)])
        items[:] = filter(is_quick, items)
    items.sort(key=lambda item: [not item.get_closest_marker(name) for name in SLOW[:3]])


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all that transformers has imported


def is_quick(item):
    """What plain `pytest` runs."""
    return item.get_closest_marker("smoke") or not any(map(item.get_closest_marker, SLOW))


@pytest.fixture(scope="session", autouse=True)
def this_release_counts_as_tested():
    """These tests are how a release comes to be. Those of the trials for other releases undo this."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(releases, "NEWEST", max(releases.NEWEST, Version(transformers.__version__)))
        releases.is_tested.cache_clear()
        yield


@pytest.fixture(scope="session", autouse=True)
def float_models_fetch_no_kernels():
    """A float model is the reference, and must load offline. A quantized one is left to see to that itself."""
    stock = transformers.PreTrainedModel.set_use_kernels

    def set_use_kernels(model, use_kernels, *args, **kwargs):
        stock(model, use_kernels and hasattr(model.config, "quantization_config"), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.PreTrainedModel, "set_use_kernels", set_use_kernels)
        yield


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
