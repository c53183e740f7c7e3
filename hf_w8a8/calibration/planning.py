"""From ranges and weights to the tensors of a `Calibration`."""

from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import nn

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.calibration import search
from hf_w8a8.calibration.groups import Group, groups_of, with_branch
from hf_w8a8.calibration.observer import Observer
from hf_w8a8.checkpoint.calibration_file import FINGERPRINTS, Calibration, scheme_name
from hf_w8a8.layers.linear import as_rows, features
from hf_w8a8.models import opt
from hf_w8a8.selection.rules import linear_layers

ParameterReader = Callable[[str], torch.Tensor]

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
    read: ParameterReader,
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
                tensors |= _entries(model, group, choice, scheme_name(static, rotate))

    scheme = scheme_name(static=True, rotate=False)
    for name in opt.attentions(model, observer.outputs):
        for part, scale in zip(opt.PROJECTIONS, SCALES, strict=True):
            ranges = observer.outputs[f"{name}.{part}"].ranges.cpu()
            folded = tensors.get(f"{scheme}/{name}.{part}.output_divisor", 1)
            tensors[f"{scheme}/{name}.{scale}"] = search.static_scale_of((ranges / folded).max())
    return Calibration(tensors)


def from_ranges(
    model: nn.Module, layers: Collection[str], ranges: Mapping[str, torch.Tensor], static: bool, read: ParameterReader
) -> dict[str, torch.Tensor]:
    """One scheme's tensors for the named layers, after a pass over their weights."""
    check_ranges(model, layers, ranges)
    tensors: dict[str, torch.Tensor] = {}
    for group in groups_of(model, ranges):
        if not any(name in layers for name in group.readers):
            continue
        of_inputs = torch.stack([ranges[name] for name in group.readers]).amax(0)
        weights = (as_rows(model.get_submodule(name), read(_stored_weight(model, name))) for name in group.readers)
        of_weights = torch.stack([weight.detach().abs().amax(0).float().cpu() for weight in weights]).amax(0)
        gain = _gain(group, read, of_inputs.device)
        divisor = search.divisor_of(of_inputs, of_weights, _ALPHA_FOR_RANGES, group.source, gain)
        scale = search.static_scale_of((of_inputs / divisor).max()) if static else None
        tensors |= _entries(model, group, search.Choice(divisor, scale), "")
    return {key.removeprefix("/"): tensor for key, tensor in tensors.items()}


def check_ranges(model: nn.Module, needed: Collection[str], ranges: Mapping[str, torch.Tensor]) -> None:
    layers, kind = linear_layers(model), type(model).__name__
    for name, tensor in ranges.items():
        if name not in layers or features(layers[name])[1] != len(tensor):
            raise ValueError(f"These ranges are of another model: {kind} has no layer {name} of {len(tensor)} inputs.")
    if missing := set(needed) - ranges.keys():
        raise ValueError(f"These ranges are of another model: they lack {min(missing)}.")


def _stored_weight(model: nn.Module, name: str) -> str:
    return getattr(model, "all_tied_weights_keys", {}).get(f"{name}.weight", f"{name}.weight")


def _gain(group: Group, read: ParameterReader, device: torch.device) -> torch.Tensor | None:
    if group.source is None or not group.source.is_norm:
        return None
    return read(f"{group.source.name}.weight").detach().to(device, torch.float32)


def _entries(model: nn.Module, group: Group, choice: search.Choice, scheme: str) -> dict[str, torch.Tensor]:
    entries: dict[str, torch.Tensor] = {}
    source = group.source
    if choice.static_scale is not None:
        entries |= {f"{name}.input_scale": choice.static_scale.cpu() for name in group.readers}
    if choice.divisor is not None and source is None:
        entries |= {f"{name}.input_divisor": choice.divisor.cpu() for name in group.readers}
    elif choice.divisor is not None and source is not None:
        divisor = choice.divisor.cpu()
        of_source = divisor.new_ones(source.width).index_put_((source.channels,), divisor)
        for name in group.readers:
            entries |= {f"{each}.folded_divisor": divisor for each in with_branch(model, name, "Plora_A")}
        entries |= {f"{each}.output_divisor": of_source for each in with_branch(model, source.name, "Plora_B")}
    return {f"{scheme}/{key}": tensor for key, tensor in entries.items()}
