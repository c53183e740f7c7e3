"""How much of the divergence each layer causes, from one backward pass of the float model for each window.

Rounding a layer adds an error e to its output. To second order, the KL divergence that follows is half the mean of
(g . e)^2, where g is the gradient of the log-probability of tokens drawn from the model's own predictions. The errors
of different tokens are taken as independent.
"""

import contextlib
import copy
import functools
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import nn

from hf_w8a8.calibration.recipe import Recipe, recipe_in_memory
from hf_w8a8.compat.private import TorchDispatchMode, why_missing
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers import experts
from hf_w8a8.layers.linear import as_rows
from hf_w8a8.selection import rules
from hf_w8a8_cli.check.predictions import Sample, logits_of
from hf_w8a8_cli.check.verdict import Estimate

# A layer is worth its float bytes if it causes this share of the divergence, and this many times its share of weights.
LEAST_SHARE, LEAST_RATIO = 0.03, 5


@dataclass(frozen=True)
class LayerError:
    name: str
    kl: float  # nats for a token, were this layer alone INT8
    weights: int
    kl_error: float


def layer_errors(model: Any, config: W8A8Config, windows: Iterable[torch.Tensor]) -> list[LayerError]:
    """For the layers of a float model that `config` makes INT8 and that text reaches, in the order in which they run.

    A block's experts count as one layer, since they stay float together or not at all.
    """
    reasons = rules.float_reasons(model, config) | rules.expert_reasons(model, config)
    layers = {name: layer for name, layer in rules.linear_layers(model).items() if name not in reasons}
    layers |= {name: module for name, module in rules.expert_modules(model).items() if name not in reasons}
    if not layers:
        return []
    recipe = recipe_in_memory(model, config, layers)
    probes: list[tuple[str, torch.Tensor]] = []

    def add_probe(name: str, layer: nn.Module, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        if experts.is_experts(layer):
            error = (
                _with_int8_experts(name, layer, [*args, *kwargs.values()], recipe).to(output.device) - output.detach()
            )
        else:
            error = _rounding_error(name, layer, (*args, *kwargs.values())[0], recipe)
        # The output keeps its value, and the probe's gradient is g . e for each token.
        probes.append((name, output.new_zeros((*output.shape[:-1], 1), requires_grad=True)))
        return output + probes[-1][1] * error.to(output)

    sums: dict[str, float] = defaultdict(float)
    squares: dict[str, float] = defaultdict(float)
    tokens, generator = 0, torch.Generator().manual_seed(0)
    with contextlib.ExitStack() as stack, torch.enable_grad():
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(functools.partial(add_probe, name), with_kwargs=True))
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(False)
        for window in windows:
            surprise = _surprise_at_own_samples(logits_of(model, Sample(window))[0], generator)
            widens = surprise.is_cpu and not why_missing(TorchDispatchMode)
            with _ProductsInFloat32() if widens else contextlib.nullcontext():
                gradients = torch.autograd.grad(surprise, [probe for _, probe in probes], materialize_grads=True)
            for (name, _), gradient in zip(probes, gradients, strict=True):
                terms = gradient.cpu().double().square() / 2
                sums[name] += terms.sum().item()
                squares[name] += terms.square().sum().item()
            tokens += len(window)
            probes.clear()
    return [
        LayerError(name, sum_ / tokens, _weights(layers[name]), squares[name] ** 0.5 / tokens)
        for name, sum_ in sums.items()
    ]


class _ProductsInFloat32(TorchDispatchMode):
    """Most CPUs have no product of 16 bits, and in a backward pass torch's stand-in is some thirty times slower."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.mm.default and args[0].is_cpu and args[0].itemsize == 2:
            return func(args[0].float(), args[1].float()).to(args[0].dtype)
        return func(*args, **(kwargs or {}))


def worth_leaving_in_float(errors: list[LayerError]) -> list[str]:
    """The worst first. One that a few tokens alone have lifted over the bar is left out."""
    if overflowing := [error.name for error in errors if not math.isfinite(error.kl)]:
        raise ValueError(f"The gradient at {overflowing[-1]} is not finite. Use bfloat16 or float32.")
    kl, weights = sum(error.kl for error in errors), sum(error.weights for error in errors)
    chosen = (
        error
        for error in errors
        if Estimate(error.kl, error.kl_error).bounds[0] > kl * max(LEAST_SHARE, LEAST_RATIO * error.weights / weights)
    )
    return [error.name for error in sorted(chosen, key=lambda error: -error.kl)]


def _weights(layer: nn.Module) -> int:
    return sum(parameter.numel() for name, parameter in layer.named_parameters(recurse=False) if "bias" not in name)


@torch.no_grad()
def _with_int8_experts(name: str, module: nn.Module, inputs: list[torch.Tensor], recipe: Recipe) -> torch.Tensor:
    with align_module_device(module):
        twin = copy.copy(module)
        twin._parameters, twin._buffers = dict(module._parameters), dict(module._buffers)
        for stack in experts.stack_names(twin):
            recipe.convert_stack(name, twin, stack, twin.get_parameter(stack))
        device = next(twin.parameters()).device
        return type(twin).forward(twin, *(tensor.to(device) for tensor in inputs))  # past the float module's hooks


def _surprise_at_own_samples(logits: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    log_probabilities = logits.float().log_softmax(-1)
    cumulative = log_probabilities.detach().exp().cumsum_(-1)
    draws = torch.rand(len(logits), 1, generator=generator).to(logits.device) * cumulative[:, -1:]
    return -log_probabilities.gather(-1, torch.searchsorted(cumulative, draws)).sum()


@torch.no_grad()
def _rounding_error(name: str, layer: nn.Module, rows: torch.Tensor, recipe: Recipe) -> torch.Tensor:
    """The INT8 twin lasts for this call alone, so that there is never a second model."""
    with align_module_device(layer):
        weight = as_rows(layer, layer.get_parameter("weight"))
    rows = rows.to(weight.device, torch.float32)
    twin = recipe.convert(name, nn.Linear(weight.shape[1], len(weight), bias=False, device="meta"), weight)
    # In the quantized model, the neighbours of a smoothed layer take these in.
    before, after = (recipe._get(name, kind, weight.device) for kind in ("folded_divisor", "output_divisor"))
    rounded = twin(rows if before is None else rows / before)
    return (rounded if after is None else rounded * after) - F.linear(rows, weight.float())
