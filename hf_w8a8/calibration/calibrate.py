"""`calibrate`: runs a float model on samples, and works out its divisors and static scales."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn
from transformers.utils.logging import tqdm

from hf_w8a8.calibration import planning, samples
from hf_w8a8.calibration.groups import groups_of
from hf_w8a8.calibration.observer import Observer
from hf_w8a8.calibration.streaming import Reader, reader_of
from hf_w8a8.checkpoint.calibration_file import Calibration, read_ranges
from hf_w8a8.compat.parallel import is_dtensor
from hf_w8a8.config import W8A8Config
from hf_w8a8.models import opt
from hf_w8a8.selection import rules


def calibrate(
    model: nn.Module,
    batches: Any = None,
    alpha: float | str = "auto",
    *,
    processor: Any = None,
    ranges: str | os.PathLike[str] | None = None,
    modules_to_not_convert: Iterable[str] | str | None = None,
    folded_only: bool = False,
) -> Calibration:
    """Measure a float model's activations, for `W8A8Config(calibration=...)`. The model is left as it was.

    Args:
        batches: Texts, images, tensors of token ids or pixels, or dicts of the model's arguments, in any iterable,
            which is read once. Padding under an `attention_mask` is left out. None stands for seeded random tokens.
        alpha: How much of each channel's range moves from the activations to the weights, from 0 to 1. "auto"
            chooses for each layer by its output error, and may choose not to smooth it.
        processor: The tokenizer or processor for texts and images. By default, the one saved with the model.
        ranges: One of SmoothQuant's `act_scales` files, whose ranges count beside those of the samples.
        modules_to_not_convert: Modules that will stay float, so that the samples need not reach them.
        folded_only: Leave out smoothing that cannot be folded into an earlier module, as `export` needs.
    """
    return calibrate_with(
        Observer(), reader_of(model), model, batches, alpha, processor, ranges, modules_to_not_convert, folded_only
    )


def calibrate_with(
    observer: Observer,
    read: Reader,
    model: nn.Module,
    batches: Any,
    alpha: float | str = "auto",
    processor: Any = None,
    ranges: str | os.PathLike[str] | None = None,
    modules_to_not_convert: Iterable[str] | str | None = None,
    folded_only: bool = False,
) -> Calibration:
    if not isinstance(model, nn.Module):
        raise TypeError(f"calibrate() takes a model, not {type(model).__name__}. Load one with from_pretrained.")
    rules.check_is_float(model)
    if any(map(is_dtensor, model.parameters())):
        raise NotImplementedError(
            "A model that is split across processes cannot be calibrated. "
            "Load it in one process with device_map='auto'."
        )
    strength, config = _strength(alpha), W8A8Config(modules_to_not_convert)
    rules.warn_of_unmatched_names(model, config.modules_to_not_convert)
    reasons = rules.float_reasons(model, config)
    rules.refuse_if_nothing_is_left(model, reasons)
    layers = rules.linear_layers(model)
    known = {} if ranges is None else read_ranges(ranges)
    planning.check_ranges(model, (), known)

    # A layer that stays float by default, such as the head, may be asked for later.
    groups = groups_of(
        model, [name for name in layers if rules.is_plain(layers[name]) and reasons.get(name) != rules.LOW_RANK]
    )
    projections = [f"{name}.{part}" for name in opt.attentions(model, layers) for part in opt.PROJECTIONS]
    inputs = [*(group.readers[0] for group in groups), *rules.expert_modules(model)]
    with torch.no_grad(), _evaluating(model), observer.watching(model, inputs, projections):
        _run(model, samples.listed(model, batches), samples.Batcher(model, processor), observer)

    missed = [name for g in groups if g.readers[0] not in observer.inputs for name in g.readers if name not in reasons]
    if missed:
        raise ValueError(
            f"The samples never reached {missed[0]}{f' and {len(missed) - 1} more layers' * (len(missed) > 1)}. Add "
            "samples that do, such as images for a tower, or name that part in `modules_to_not_convert`, here and in "
            "W8A8Config."
        )
    groups = [group for group in groups if group.readers[0] in observer.inputs]
    for group in groups:
        seen = observer.inputs[group.readers[0]]
        for name in known.keys() & group.readers:
            seen.add_ranges(known[name][None].to(seen.ranges.device))
    with torch.no_grad():
        shown = tqdm(groups, desc="Choosing scales", unit="layer")
        return planning.from_samples(model, shown, observer, strength, read, folded_only)


def _strength(alpha: object) -> float | None:
    if isinstance(alpha, str) and alpha.strip().lower() == "auto":
        return None
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 <= alpha <= 1:
        given = repr(alpha) if isinstance(alpha, str | int | float) else type(alpha).__name__
        hint = " A tokenizer goes in `processor=`." if callable(alpha) else ""
        raise ValueError(f"`alpha` must be 'auto' or a number from 0 to 1, not {given}.{hint}")
    return float(alpha)


def _run(model: nn.Module, listed: Iterable[Any], batcher: samples.Batcher, observer: Observer) -> None:
    for number, sample in enumerate(tqdm(listed, desc="Calibrating", unit="sample")):
        for batch in batcher.batches(sample):
            observer.expect(batch)
            if "" in batch:  # a plain module has no name for its input
                model(batch[""])
            else:
                model(**batch)
        _check_finite(observer, number)
    if not observer.inputs:
        raise ValueError("calibrate() got no samples, or only blank ones. Pass None to use random tokens.")


def _check_finite(observer: Observer, number: int) -> None:
    for side, records in (("input", observer.inputs), ("output", observer.outputs)):
        for name, seen in records.items():
            if not seen.ranges.isfinite().all():
                raise ValueError(
                    f"Sample {number} gives NaN or infinite ranges for the {side} of {name}. The sample or the weights "
                    "hold such values, or the model overflows in its dtype."
                )


@contextlib.contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
