"""For test files that run on the CPU, on a GPU and, in a process of their own, on the interpreted kernels."""

import pytest
import torch

from tests.support.interpreter import INTERPRETED
from tests.support.processes import python

# The interpreter's bfloat16 products are garbage, with no error.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def rerun_interpreted(file):
    """A test that runs all the file's other tests under Triton's interpreter."""

    @pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="the kernels run in this process")
    def test():
        pytest.importorskip("triton")
        assert " passed" in python("-m", "pytest", "-q", "-x", file, TRITON_INTERPRET="1")

    return test
