"""The kernel that rebuilds a float weight for the backward pass, against float64 arithmetic."""

import pytest
import torch

from hf_w8a8.ops.dispatch import kernels_for
from hf_w8a8.ops.reference import stored_width
from tests.support import oracle


@pytest.mark.parametrize(("N", "K"), [(1, 1), (70, 64), (33, 200), (5, 4160), (0, 64)])
@pytest.mark.parametrize("rotate", [True, False])
@pytest.mark.parametrize(("dtype", "divides"), [(torch.float32, True), (torch.float16, False)], ids=str)
def test_codes_turn_back_into_their_weight(N, K, rotate, dtype, divides, kernel_device):
    codes = torch.randint(-128, 128, (N, stored_width(K, rotate)), dtype=torch.int8, device=kernel_device)
    scales = torch.rand(N, 1, device=kernel_device) / 50
    divisor = 0.5 + torch.rand(K, device=kernel_device) if divides else None
    actual = kernels_for(codes.device).dequantize_weight(codes, scales, K, rotate, dtype, divisor)
    expected = oracle.as_float64(codes) * oracle.as_float64(scales)
    expected = (oracle.rotated(expected) if rotate and N else expected)[:, :K]
    expected = expected / oracle.as_float64(divisor) if divides else expected
    torch.testing.assert_close(actual.cpu(), torch.from_numpy(expected).to(dtype))
