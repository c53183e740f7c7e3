"""For test files that run on the CPU, on a GPU and, under TRITON_INTERPRET=1, on the interpreted kernels."""

import pytest
import torch

from tests.support.interpreter import INTERPRETED

# The interpreter's bfloat16 products are garbage, with no error.
DTYPES = [torch.float32, torch.float16] + ([] if INTERPRETED else [torch.bfloat16])
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
