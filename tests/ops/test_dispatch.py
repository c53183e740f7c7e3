import logging

import pytest
import torch

from hf_w8a8.ops import cpu, dispatch, reference
from tests.support.oracle import relative_error
from tests.support.processes import python, without


@pytest.fixture(autouse=True)
def forget_backends():
    dispatch.backend_for.cache_clear()
    yield
    dispatch.backend_for.cache_clear()


def assert_multiplies(backend):
    x, weight = torch.randn(3, 100), torch.randn(16, 100)
    assert relative_error(backend.linear(x, *reference.quantize_weight(weight, True), None, True), x @ weight.T) < 0.02


@pytest.mark.parametrize(("device", "cause"), [("cuda:0", "sm_75"), ("mps", "no kernels for mps")])
def test_a_device_without_kernels_runs_through_torch_and_says_so_once(device, cause, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with caplog.at_level(logging.WARNING, "hf_w8a8"):
        backends = [dispatch.backend_for(torch.device(device)) for _ in range(3)]
    assert backends[0].name == "plain torch"
    assert cause in str(backends[0])
    assert_multiplies(backends[0])
    assert len(caplog.messages) == 1
    assert cause in caplog.messages[0]


def test_hopper_without_nvrtc_gets_the_portable_gemm_and_says_so(monkeypatch):
    pytest.importorskip("triton")
    from hf_w8a8_kernels import tiles
    from hf_w8a8_kernels.launch import program, self_test

    monkeypatch.setattr(self_test, "check_kernels", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(tiles, "has_nvrtc", lambda capability: False)
    assert "an NVRTC for this GPU" in str(dispatch.backend_for(torch.device("cuda:0")))
    assert tiles.choose_tile(program.Gpu(0, 90, 132), 4096, 4096, 4096, True).kind is tiles.Kind.PORTABLE


@pytest.mark.parametrize("asked", ["86", "8.6", " sm_86", "SM86"])
def test_a_gpu_can_imitate_an_older_one_and_says_so(monkeypatch, asked):
    pytest.importorskip("triton")
    from hf_w8a8_kernels.launch import self_test

    monkeypatch.setattr(self_test, "check_kernels", lambda device: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("HF_W8A8_CAPABILITY", asked)
    backend = dispatch.backend_for(torch.device("cuda:0"))
    assert backend.name == "kernels for sm_86, imitated by sm_90" and backend.attend_causally is None


@pytest.mark.parametrize("asked", ["89", "75", "ampere"])
def test_it_cannot_imitate_any_other(monkeypatch, asked):
    pytest.importorskip("triton")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setenv("HF_W8A8_CAPABILITY", asked)
    with pytest.raises(ValueError, match=f"HF_W8A8_CAPABILITY is '{asked}', but this GPU can only run as 80, 86"):
        dispatch.backend_for(torch.device("cuda:0"))


def test_a_gpu_on_which_no_kernel_can_be_built_runs_through_torch_and_says_why(monkeypatch, caplog):
    pytest.importorskip("triton")
    from hf_w8a8_kernels.launch import self_test

    def fail(device):
        raise PermissionError("the cache\nis read-only")

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(self_test, "check_kernels", fail)
    backend = dispatch.backend_for(torch.device("cuda:0"))
    assert str(backend) == "plain torch (the kernels fail here (PermissionError: the cache is read-only))"
    assert str(backend) in caplog.text
    assert_multiplies(backend)


@pytest.mark.gpu
@pytest.mark.subprocess
def test_the_kernels_need_no_c_compiler(tmp_path):
    code = """
import torch, hf_w8a8
from tests.support import decoders
ours, plain = decoders.pair(device="cuda", dtype=torch.float16)
decoders.assert_same(*(decoders.generate(model, sequence_bias=[[[5], 1e4]]) for model in (ours, plain)), 0.05)
print(hf_w8a8.summary(ours))
"""
    printed = python("-c", code, CC="/no/compiler", PATH="", TRITON_CACHE_DIR=str(tmp_path))
    assert "kernels for sm_" in printed and "1 captured" in printed and "plain torch" not in printed
    assert not list(tmp_path.rglob("*.so"))


def test_a_missing_extension_is_reported(monkeypatch):
    monkeypatch.setattr(cpu, "has", lambda *features: "avx2" in features)
    monkeypatch.setattr(cpu, "EXTENSION_IS_BUILT", False)
    monkeypatch.delattr(cpu, "_x86", raising=False)
    backend = dispatch.backend_for(torch.device("cpu"))
    assert_multiplies(backend)
    assert "not built" in str(backend)


@pytest.mark.skipif(not cpu.instruction_sets(), reason="needs AVX2 and the built C extension")
@pytest.mark.parametrize(
    ("features", "name"),
    [
        ("", "AVX2 kernels"),
        ("avx512_f avx512_bw avx512_dq avx512_vl", "AVX-512 kernels"),
        ("avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni avx_vnni", "AVX-512 VNNI kernels"),
        ("avx512_f avx512_bw avx512_dq avx512_vl avx512_vnni amx_int8", "AMX kernels"),
    ],
)
def test_a_processor_gets_its_fastest_kernels(features, name, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(f"avx2 fma3 {features}".split(), True))
    monkeypatch.setattr(cpu._x86, "enable", lambda number: True)
    assert str(dispatch.backend_for(torch.device("cpu"))) == name


def test_a_saturating_vnni_product_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "avx512_vnni": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)

    def product(limit):
        return lambda a, b: (a.int()[:, :, None] * b.int()).unflatten(1, (-1, 2)).sum(2).clamp(-limit, limit).sum(1)

    monkeypatch.setattr(torch, "_int_mm", product(2**30))
    assert cpu.has_exact_onednn_product()
    monkeypatch.setattr(torch, "_int_mm", product(2**14))
    assert not cpu.has_exact_onednn_product()


@pytest.mark.subprocess
@pytest.mark.smoke
def test_the_cpu_path_needs_no_triton(float_folder):
    code = """
import hf_w8a8, transformers
from tests.support import models, oracle
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=hf_w8a8.W8A8Config())
print(oracle.relative_error(models.run(model), models.run(models.build())))
"""
    assert 0 < float(python("-c", without("triton") + code, float_folder("llama"))) < 0.03
