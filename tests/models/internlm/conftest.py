import functools

import pytest

from tests.support import internlm


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """`folder_of("vl")` is a tiny checkpoint with its tokenizer. Tests must not change it."""
    root = tmp_path_factory.mktemp("internlm")
    return functools.cache(lambda kind: internlm.write(root / kind, kind))


@pytest.fixture(params=internlm.CONFIGS)
def kind(request):
    return request.param
