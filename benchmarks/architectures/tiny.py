"""A tiny float model of any class, with weights that all matter to its output, and inputs that it accepts."""

import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import CONFIG_MAPPING, PreTrainedModel

from benchmarks.architectures import inputs as guessing
from benchmarks.architectures import weights
from benchmarks.architectures.catalog import Case
from benchmarks.architectures.overrides import overrides_for
from benchmarks.architectures.shrinking import tiny_config

MOST_PARAMETERS = 60_000_000
_CALM = 0.03
_RESULTS = (
    "logits",
    "last_hidden_state",
    "feature_maps",
    "predicted_depth",
    "masks_queries_logits",
    "pred_masks",
    "image_embeds",
    "text_embeds",
)


class Tiny(NamedTuple):
    """`noise` is the effect on the output of 1% of noise in the matrices. `failure` says why there are no inputs."""

    model: PreTrainedModel
    inputs: guessing.Inputs
    noise: float = 0
    failure: Exception | None = None


def build(case: Case) -> Tiny:
    """In float32 on the CPU. Where narrow layers do not fit together, the model keeps its own widths."""
    errors, unable_to_run = [], []
    for narrow in (True, False):
        try:
            model = _model(case, narrow)
        except Exception as error:
            errors.append(error)
            continue
        initial = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}
        weights.randomize(model)
        try:
            inputs = _working_inputs(model)
            return Tiny(model, inputs, _calm(model, inputs, initial))
        except Exception as error:
            unable_to_run.append(Tiny(model, {}, failure=error))
    if not unable_to_run:
        raise errors[0]
    return unable_to_run[0]


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def where(error: BaseException) -> str:
    """The innermost line outside torch of an error's first cause."""
    while error.__cause__:
        error = error.__cause__
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "/torch/" not in frame.filename][-1]
    return f"{Path(frame.filename).name}:{frame.lineno}"


def _model(case: Case, narrow: bool) -> PreTrainedModel:
    model_class = getattr(transformers, case.class_name)
    config_class = model_class.config_class or CONFIG_MAPPING[case.model_type]
    try:
        stock = config_class()
    except Exception:  # it has parts without a default
        stock = config_class(**overrides_for(config_class))
    config = tiny_config(stock, narrow)
    if case.kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if "Classification" in case.class_name:
        config.num_labels = 32
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 1
    if hasattr(config, "default_language"):
        config.default_language = config.languages[0]
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count // 10**6} million parameters")
    torch.manual_seed(0)
    return model_class._from_config(config, dtype=torch.float32).eval()


def _calm(model: PreTrainedModel, inputs: guessing.Inputs, initial: dict[str, torch.Tensor]) -> float:
    """Tries milder weights on a float model that magnifies noise. Returns the effect of 1% of it on its matrices."""
    milder = [(0.5, True), (0.25, True), (1, False), (0.5, False), (0.25, False)]
    while matrices := list(weights.matrices(model).values()):
        expected = run(model, inputs)
        with weights.changed(matrices, lambda weight: weight * (1 + torch.randn_like(weight) / 100)):
            noise = distance(run(model, inputs), expected)
        if noise < _CALM or not milder:
            return noise
        for name, parameter in model.named_parameters():
            parameter.data.copy_(initial[name])
        weights.randomize(model, *milder.pop(0))
    return 0


def _working_inputs(model: PreTrainedModel) -> guessing.Inputs:
    failures: list[Exception] = [ValueError(f"no guess fits its inputs ({model.main_input_name})")]
    for inputs in guessing.guesses(model):
        try:
            if not all(tensor.isfinite().any() for tensor in run(model, inputs)):
                raise ValueError("its output is not finite")
            return inputs
        except Exception as error:
            failures.append(error)
    raise max(
        failures,
        key=lambda error: (
            not re.search("unpack|Expected 3D", str(error)),
            len(traceback.extract_tb(error.__traceback__)),
        ),
    )


@torch.no_grad()
def run(model: PreTrainedModel, inputs: guessing.Inputs) -> list[torch.Tensor]:
    """The model's main results, in float32 on the CPU."""
    torch.manual_seed(0)  # some draw masks or noise
    output = model(**guessing.placed(inputs, model))
    named = [output.get(name) for name in _RESULTS] if isinstance(output, Mapping) else []
    results = list(_tensors(named)) or list(_tensors(output))[:1]
    if not results:
        raise ValueError("it returns no floats")
    if isinstance(output, Mapping) and output.get("enc_outputs_class") is not None:
        results = [tensor.sort(1).values for tensor in results]  # a detector ranks its queries, and close ones may swap
    return [tensor.float().cpu() for tensor in results]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        if value.is_floating_point() and value.numel() > 1:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def distance(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative distance. Masked entries must be masked in both."""
    distances = []
    for output, wanted in zip(outputs, expected, strict=True):
        kept = wanted.abs() < 1e9
        if output.shape != wanted.shape or not torch.equal(kept, output.abs() < 1e9):
            return float("inf")
        distances.append(float((output - wanted)[kept].norm() / wanted[kept].norm().clamp_min(1e-30)))
    return max(distances)
