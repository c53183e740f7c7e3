"""The scheme in NumPy's float64 and int64, sharing no code with the package."""

import numpy as np


def as_float64(tensor):
    return tensor.detach().cpu().double().numpy()


def rotated(x):
    hadamard = np.ones((1, 1))
    for _ in range(6):
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    padded = np.pad(x, ((0, 0), (0, -x.shape[1] % 64)))
    return (padded.reshape(-1, 64) @ hadamard / 8).reshape(padded.shape)


def unrounded_codes(x, rotate):
    """What the codes of a [M, K] tensor round, and the scales."""
    values = rotated(as_float64(x)) if rotate else as_float64(x)
    scales = np.abs(values).max(1, keepdims=True) / 127
    return values / scales, scales


def product(codes, scales, weight, weight_scale, bias):
    total = codes.cpu().numpy().astype(np.int64) @ weight.cpu().numpy().astype(np.int64).T
    return total * as_float64(scales) * as_float64(weight_scale).T + (0 if bias is None else as_float64(bias))


def relative_error(actual, expected):
    actual, expected = as_float64(actual), as_float64(expected)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)
