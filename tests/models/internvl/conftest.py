import functools

import pytest
import torch

from tests.support import internvl


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of("qwen2")` is a tiny checkpoint with its tokenizer. Tests must not change it."""
    root = tmp_path_factory.mktemp("internvl")
    return functools.cache(lambda kind: internvl.write(root / kind, kind))


@pytest.fixture(autouse=True)
def exact_inference(monkeypatch, without_gradients):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
