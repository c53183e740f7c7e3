"""From ranges and weights to the tensors of a `Calibration`."""

import functools
from collections.abc import Collection, Iterable, Mapping
from itertools import product

import torch
from torch import nn

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.calibration import search
from hf_w8a8.calibration.groups import Group, groups_of, with_branch
from hf_w8a8.calibration.observer import Observer
from hf_w8a8.calibration.streaming import Reader
from hf_w8a8.checkpoint.calibration_file import FINGERPRINTS, Calibration, scheme_name
from hf_w8a8.layers import experts
from hf_w8a8.layers.linear import as_rows, features
from hf_w8a8.models import opt
from hf_w8a8.selection.rules import expert_modules, linear_layers

# Outputs of a group on which the error is measured.
_WEIGHT_ROWS = 256
# What SmoothQuant's authors use where there is no sample to choose by.
_ALPHA_FOR_RANGES = 0.5


def fingerprint_of(weight: torch.Tensor) -> torch.Tensor:
    """A few hundred of a layer's weights, which tell it from its namesake in another model."""
    rows, columns = (max(length // 16, 1) for length in weight.shape)
    return weight.detach()[::rows, ::columns].to("cpu", torch.float32, copy=True).contiguous()


def from_samples(
    model: nn.Module,
    groups: Iterable[Group],
    observer: Observer,
    alpha: float | None,
    read: Reader,
    folded_only: bool,
) -> Calibration:
    """`alpha` None tries them all."""
    tensors, alphas = {}, search.ALPHAS if alpha is None else (alpha,)
    for group in groups:
        seen = observer.inputs[group.readers[0]]
        device, sampled, maxima = seen.ranges.device, [], []
        for name in group.readers:
            weight = read(f"{name}.weight")
            tensors[f"{FINGERPRINTS}/{name}"] = fingerprint_of(weight)
            rows = as_rows(model.get_submodule(name), weight.detach())
            step = max(sum(features(model.get_submodule(each))[0] for each in group.readers) // _WEIGHT_ROWS, 1)
            sampled.append(rows[::step].to(device, torch.float32))
            maxima.append(rows.abs().amax(0).to(device, torch.float32))
        weight_ranges = torch.stack(maxima).amax(0)
        if not weight_ranges.isfinite().all():
            raise ValueError(f"The weights of {' or '.join(group.readers)} hold NaN or infinite values.")
        gain = _gain(group, read, device)
        divisors = {
            each: None if each is None else search.divisor_of(seen.ranges, weight_ranges, each, group.source, gain)
            for each in ((None,) if folded_only and group.source is None else alphas)
        }
        evidence = search.Evidence(seen.ranges, *seen.sample(), torch.cat(sampled))
        for rotate in (False, True):
            for static, choice in zip((False, True), search.best_choices(evidence, divisors, rotate), strict=True):
                entries = entries_of(model, group, choice).items()
                tensors |= {f"{scheme_name(static, rotate)}/{key}": tensor for key, tensor in entries}

    for name, module in () if folded_only else expert_modules(model).items():
        if name in observer.inputs:
            divisor = _divisor_of_experts(name, module, observer.inputs[name].ranges, read)
            tensors |= {
                f"{scheme_name(*kind)}/{name}.input_divisor": divisor for kind in product((False, True), repeat=2)
            }

    scheme = scheme_name(static=True, rotate=False)
    for name in opt.attentions(model, observer.outputs):
        for part, scale in zip(opt.PROJECTIONS, SCALES, strict=True):
            ranges = observer.outputs[f"{name}.{part}"].ranges.cpu()
            folded = tensors.get(f"{scheme}/{name}.{part}.output_divisor", 1)
            tensors[f"{scheme}/{name}.{scale}"] = search.static_scale_of((ranges / folded).max())
    return Calibration(tensors)


def _divisor_of_experts(name: str, module: nn.Module, ranges: torch.Tensor, read: Reader) -> torch.Tensor:
    stack, (count, *_) = next(iter(experts.stack_shapes(module).items()))
    maxima = (
        experts.as_rows(module, read(f"{name}.{stack}", each)).abs().amax(0).float().cpu() for each in range(count)
    )
    return search.divisor_of(ranges.cpu(), functools.reduce(torch.maximum, maxima), _ALPHA_FOR_RANGES, None, None)


def from_ranges(
    model: nn.Module, layers: Collection[str], ranges: Mapping[str, torch.Tensor], static: bool, read: Reader
) -> dict[str, torch.Tensor]:
    """One scheme's tensors for the named layers, after a pass over their weights."""
    check_ranges(model, layers, ranges)
    tensors: dict[str, torch.Tensor] = {}
    for group in groups_of(model, ranges):
        if not any(name in layers for name in group.readers):
            continue
        of_inputs = torch.stack([ranges[name] for name in group.readers]).amax(0)
        weights = (as_rows(model.get_submodule(name), read(f"{name}.weight")) for name in group.readers)
        of_weights = torch.stack([weight.detach().abs().amax(0).float().cpu() for weight in weights]).amax(0)
        gain = _gain(group, read, of_inputs.device)
        divisor = search.divisor_of(of_inputs, of_weights, _ALPHA_FOR_RANGES, group.source, gain)
        scale = search.static_scale_of((of_inputs / divisor).max()) if static else None
        tensors |= entries_of(model, group, search.Choice(divisor, scale))
    return tensors


def check_ranges(model: nn.Module, needed: Collection[str], ranges: Mapping[str, torch.Tensor]) -> None:
    layers, kind = linear_layers(model), type(model).__name__
    for name, tensor in ranges.items():
        if name not in layers or features(layers[name])[1] != len(tensor):
            raise ValueError(f"These ranges are of another model: {kind} has no layer {name} of {len(tensor)} inputs.")
    if missing := set(needed) - ranges.keys():
        raise ValueError(f"These ranges are of another model: they lack {min(missing)}.")


def _gain(group: Group, read: Reader, device: torch.device) -> torch.Tensor | None:
    if group.source is None or not group.source.is_norm:
        return None
    return read(f"{group.source.name}.weight").detach().to(device, torch.float32)


def entries_of(model: nn.Module, group: Group, choice: search.Choice) -> dict[str, torch.Tensor]:
    """The tensors of a `Recipe`."""
    entries: dict[str, torch.Tensor] = {}
    source = group.source
    if choice.static_scale is not None:
        entries |= {f"{name}.input_scale": choice.static_scale.cpu() for name in group.readers}
    if choice.divisor is not None and source is None:
        entries |= {f"{name}.input_divisor": choice.divisor.cpu() for name in group.readers}
    elif choice.divisor is not None and source is not None:
        divisor = choice.divisor.cpu()
        of_source = source.spread(divisor)
        for name in group.readers:
            entries |= {f"{each}.folded_divisor": divisor for each in with_branch(model, name, "Plora_A")}
        entries |= {f"{each}.output_divisor": of_source for each in with_branch(model, source.name, "Plora_B")}
    return entries
