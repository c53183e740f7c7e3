import pytest

from tests.support.processes import python

pytestmark = pytest.mark.real_weights


def test_generate_then_again_from_the_saved_model(tmp_path):
    first = python("examples/generate.py", "--save", tmp_path)
    assert "210 of 211 layers in INT8" in first
    assert "Paris" in first
    assert python("examples/generate.py", "--model", tmp_path) == first


def test_encode():
    assert 0.998 < float(python("examples/encode.py").split()[-1]) < 1
