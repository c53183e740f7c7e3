import os
import re

import pytest

from tests.support.interpreter import INTERPRETED
from tests.support.processes import python


@pytest.mark.smoke
@pytest.mark.subprocess
@pytest.mark.skipif(INTERPRETED, reason="this is that run")
def test_a_llama_generates_on_the_interpreted_kernels():
    """Triton chooses its interpreter as it loads, so this takes another process."""
    pytest.importorskip("triton")
    case = f"tests{os.sep}fusion{os.sep}test_families.py::test_generating_on_the_kernels[interpreted-llama]"
    printed = python("-m", "pytest", "-q", "-n0", "-p", "no:cacheprovider", case, TRITON_INTERPRET="1")
    assert re.match(r"1 passed(, \d+ warnings?)? in", printed.splitlines()[-1])
