"""Random operands for the operations of a fused block, and their exact results."""

import torch

from hf_w8a8_kernels.operands import Norm


def assert_close(actual, expected, roundings=3):
    """Within a few roundings of the dtype, measured against the size of each row."""
    tolerance = roundings * max(torch.finfo(actual.dtype).eps, 1e-6) * expected.abs().amax(-1, keepdim=True)
    assert actual.shape == expected.shape
    assert ((actual.cpu().double() - expected).abs() <= tolerance).all()


def random_norm(kind, width, dtype, device):
    weight, bias = torch.randn(2, width).to(device, dtype)
    return Norm(kind, weight.clone(), bias.clone() if kind == "layer" else None, 0.03)


def exact_norm(x, norm):
    x, gain = x.cpu().double(), norm.weight.cpu().double() + (norm.kind == "rms_plus_one")
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    shift = 0 if norm.bias is None else norm.bias.cpu().double()
    return x / ((x * x).mean(-1, keepdim=True) + norm.eps).sqrt() * gain + shift


def random_part(N, K, has_bias, dtype, device):
    weight, scale = torch.randint(-128, 128, (N, K), dtype=torch.int8), torch.rand(N, 1) / 100
    return weight.to(device), scale.to(device), torch.randn(N).to(device, dtype) if has_bias else None
