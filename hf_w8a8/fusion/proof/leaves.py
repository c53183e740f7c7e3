"""Which kernel, if any, computes what a norm or an activation does, from tiny values to huge ones."""

import contextlib

import torch

from hf_w8a8.fallback import Unfusable
from hf_w8a8.fusion.description import NormStep
from hf_w8a8.fusion.parts import eps_of
from hf_w8a8.fusion.proof.trace import same
from hf_w8a8.fusion.proof.twin import Twin
from hf_w8a8.ops.blocks import ACTIVATIONS, NORM_KINDS, normalize, to_unit


def norm_step(twin: Twin, path: str) -> NormStep:
    module = twin.children[path]
    if (weight := module._parameters.get("weight")) is not None and weight.ndim == 1:
        x = _rows_of_all_sizes(twin, len(weight))
        expected = module(x.clone())[0]
        for step in (NormStep(path, kind) for kind in NORM_KINDS):
            with contextlib.suppress(Unfusable):
                if all(map(same, normalize(x, twin.parts().defined_norm(step, len(weight)))[0], expected)):
                    return step
    return NormStep(path, None)


def is_bare_rms_norm(twin: Twin, path: str, width: int) -> bool:
    module, x = twin.children[path], _rows_of_all_sizes(twin, width)
    return all(map(same, to_unit(x, eps_of(module, path))[0], module(x.clone())[0]))


def _rows_of_all_sizes(twin: Twin, width: int) -> torch.Tensor:
    sizes = torch.tensor([1e-4, 3e-3, 1.0, 1e5], dtype=torch.float32, device="cpu")
    x = (twin.noise(1, len(sizes), width) + 0.5) * sizes[:, None]
    x[0, -1, 0] *= 100  # an outlier, as real models have
    return x


def activation_kind(twin: Twin, path: str) -> str | None:
    module = twin.parts().child(path)
    if module._parameters or module._buffers:
        return None
    positive = torch.logspace(-3, 5, 256, dtype=torch.float32, device="cpu")
    expected = module((x := torch.cat([-positive, positive])[None, None]).clone())
    return next((name for name, own in ACTIVATIONS.items() if torch.allclose(own(x), expected, 1e-5, 2e-6)), None)
