import pytest
import torch

from hf_w8a8.ops import dispatch
from tests.support.interpreter import INTERPRETED


@pytest.fixture
def ops(any_device):
    if INTERPRETED:
        return dispatch.kernel_backend("interpreted").blocks
    return dispatch.backend_for(torch.device(any_device, 0 if any_device == "cuda" else None)).blocks
