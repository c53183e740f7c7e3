"""The package as pip installs it, used away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

import hf_w8a8
from tests.support.processes import ROOT

pytestmark = pytest.mark.install

MAIN_JOB = """
import importlib.util, sys, torch, transformers, hf_w8a8, hf_w8a8_kernels
site, checkpoint = sys.argv[1:]
assert hf_w8a8.__file__.startswith(site) and hf_w8a8_kernels.__file__.startswith(site)
theirs = importlib.util.find_spec("kernels")
assert theirs is None or not theirs.origin.startswith(site)
load = transformers.AutoModelForCausalLM.from_pretrained
model = load(checkpoint, quantization_config=hf_w8a8.W8A8Config(), device_map="cpu")
model.save_pretrained("saved")
prompt = torch.tensor([[5, 6, 7]])
assert torch.equal(model.generate(prompt, max_new_tokens=4), load("saved").generate(prompt, max_new_tokens=4))
print(hf_w8a8.summary(model))
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    source, leftovers = tmp_path / "source", shutil.ignore_patterns("*.so", "__pycache__")
    for folder in ("hf_w8a8", "hf_w8a8_cli", "hf_w8a8_vllm", "kernels"):
        shutil.copytree(ROOT / folder, source / folder, ignore=leftovers)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    return source


def install_and_run(requirement, checkpoint, folder):
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement, cwd=folder)
    sources = [(ROOT, "hf_w8a8"), (ROOT, "hf_w8a8_cli"), (ROOT, "hf_w8a8_vllm"), (ROOT / "kernels", "hf_w8a8_kernels")]
    for kind in ("*.py", "*.cu", "*.cuh"):
        installed = {file.relative_to(site) for file in site.glob(f"hf_w8a8*/**/{kind}")}
        assert installed == {file.relative_to(base) for base, name in sources for file in (base / name).rglob(kind)}
    return run(sys.executable, "-c", MAIN_JOB, site, checkpoint, cwd=folder, PYTHONPATH=str(site))


@pytest.mark.smoke
def test_a_wheel_built_without_a_compiler(source, float_folder, tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path, CC="/no/compiler")
    (wheel,) = tmp_path.glob("*.whl")
    assert "14 of 15 layers in INT8" in install_and_run(wheel, float_folder("llama"), tmp_path)
    assert wheel.name.startswith(f"hf_w8a8-{hf_w8a8.__version__}-")
    assert list((tmp_path / "site").glob("*.dist-info/licenses/LICENSE"))
    assert not list((tmp_path / "site").rglob("*.so"))


def test_a_git_url(source, float_folder, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *step, cwd=source)
    assert "14 of 15 layers in INT8" in install_and_run(f"git+{source.as_uri()}", float_folder("llama"), tmp_path)
