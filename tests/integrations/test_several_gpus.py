"""`device_map` over two GPUs gives what one does, from graphs. Where there is one GPU, it stands in for both."""

import functools
import shutil
import subprocess

import pytest
import torch

import hf_w8a8
from hf_w8a8 import W8A8Config
from hf_w8a8.compat.cache import CACHE
from hf_w8a8.graphs.cache import graphs_of
from tests.integrations.test_offload import placement
from tests.support import decoders, processes

pytestmark = pytest.mark.gpu
needs_two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.subprocess
@pytest.mark.skipif(torch.cuda.device_count() != 1 or not shutil.which("cc"), reason="needs one GPU and a C compiler")
def test_one_gpu_under_two_numbers(tmp_path):
    library, source = tmp_path / "second_gpu.so", processes.ROOT / "tests/support/second_gpu.c"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    files = __file__, "tests/integrations/test_offload.py", "tests/gpu/test_kernels.py"
    options = "-o", "addopts=--import-mode=importlib", "-p", "tests.support.second_gpu", "-q", "--tb=short"
    printed = processes.python("-m", "pytest", *options, "-k", "two_gpus", *files, LD_PRELOAD=str(library))
    assert " passed" in printed and " skipped" not in printed


@pytest.fixture
def on_their_own_gpus(monkeypatch):
    """Each GPU gets a stream of its own, and no kernel may be handed the other's memory."""
    from hf_w8a8_kernels.launch.cuda_program import CudaProgram
    from hf_w8a8_kernels.launch.program import Program

    given = {0: set(), 1: set()}

    def launch(stock, program):
        run = vars(program).get("launch") or stock.__get__(program)
        return lambda *values: (given[program.gpu.device_index].update(values), run(*values))[1]

    for kind in (Program, CudaProgram):
        monkeypatch.setattr(kind, "launch", property(functools.partial(launch, vars(kind)["launch"])))
    with torch.cuda.stream(torch.cuda.Stream(1)), torch.cuda.stream(torch.cuda.Stream(0)):
        yield given
    for index in given:
        torch.cuda.synchronize(index)


def assert_addresses_are_local(given, model):
    for graph in graphs_of(model).captured.values():
        for layer in graph._layers:
            table = graph._tables[layer.kv_shape.device]
            row = (layer._cache_ref.table - table.data_ptr()) // table[0].nbytes
            given[layer.kv_shape.device.index].update(table[row].tolist())
    for segment in torch.cuda.memory_snapshot():
        span = range(segment["address"], segment["address"] + segment["total_size"])
        assert not any(type(value) is int and value in span for value in given[1 - segment["device"]])
    assert all(given.values())


def spread_and_whole(family, folder, kv_cache=None, later=()):
    """The last layer is on the second GPU, as are the modules named `later`."""
    original = decoders.build(family)
    original.save_pretrained(folder)
    places = placement(original, 0, 1)
    places |= {name: 1 for name in places if name.endswith(later)}
    options = {"quantization_config": W8A8Config(kv_cache=kv_cache), "dtype": torch.bfloat16}
    return (type(original).from_pretrained(folder, device_map=each, **options) for each in (places, 0))


@needs_two
@pytest.mark.parametrize(
    ("family", "kv_cache", "later"),
    [
        ("llama", None, ()),
        ("llama", "int8", ("norm", "rotary_emb", "lm_head")),
        ("qwen3_moe", None, ("norm", "lm_head")),
        ("qwen3_5", None, ()),
        ("deepseek_v3", None, ()),
        ("llava", None, ()),
    ],
    ids=str,
)
def test_two_gpus_decode_from_graphs(family, kv_cache, later, tmp_path, on_their_own_gpus):
    spread, whole = spread_and_whole(family, tmp_path, kv_cache, later)
    for padded in (False, True, True):
        inputs = decoders.prompt(whole, padded)
        actual = decoders.generate(spread, inputs, tokens=8)
        assert_addresses_are_local(on_their_own_gpus, spread)
        decoders.assert_same(actual, decoders.generate(spread, inputs, tokens=8, disable_compile=True))
        with whole.lm_head.register_forward_hook(lambda *_: None):  # or its prompt would be padded for a graph
            assert torch.equal(actual.logits[0], decoders.generate(whole, inputs, tokens=1).logits[0])
    decoders.generate(spread, inputs)
    report = hf_w8a8.summary(spread)
    assert report.graphs == "1 captured" and report.fusion == hf_w8a8.summary(whole).fusion
    assert report.prompt_graphs == "none (the model is on several devices)"
    assert all(map(len, graphs_of(spread)._pool.graphs.values())) and len(graphs_of(spread)._pool.graphs) == 2


@needs_two
@torch.no_grad()
def test_two_gpus_serve_beams_and_a_users_loop(tmp_path, on_their_own_gpus):
    spread, _ = spread_and_whole("llama", tmp_path)
    beams = (decoders.generate(spread, num_beams=3, disable_compile=is_plain) for is_plain in (True, False))
    decoders.assert_same(*beams)
    expected = decoders.generate(spread, decoders.prompt(spread, padded=False), tokens=5)
    cache, count = spread(expected.sequences[:, :9])[CACHE], graphs_of(spread).count("decode")
    for step, logits in enumerate(expected.logits[1:]):
        actual = spread(expected.sequences[:, 9 + step, None], **{CACHE: cache}).logits[:, -1]
        torch.testing.assert_close(actual.float(), logits, rtol=0.02, atol=0.02)
    assert graphs_of(spread).count("decode") > count
    assert_addresses_are_local(on_their_own_gpus, spread)
