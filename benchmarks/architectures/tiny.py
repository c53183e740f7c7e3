"""A tiny float model of any class, with weights that all matter to its output, and inputs that it accepts."""

import contextlib
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers import CONFIG_MAPPING, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from benchmarks.architectures import inputs as guessing
from benchmarks.architectures.catalog import Case
from benchmarks.architectures.overrides import OVERRIDES
from benchmarks.architectures.shrinking import tiny_config

MOST_PARAMETERS = 60_000_000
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


class Unbuildable(Exception):
    """The float model could not be made or run, so the sweep has nothing to compare with."""


class Tiny(NamedTuple):
    model: PreTrainedModel
    inputs: guessing.Inputs
    narrow: bool


def build(case: Case) -> Tiny:
    """In float32 on the CPU. Where narrow layers do not fit together, the model keeps its own widths."""
    failures = []
    for narrow in (True, False):
        try:
            model = _model(case, narrow)
            return Tiny(model, _working_inputs(model), narrow)
        except Exception as error:
            failures.append(error)
    raise Unbuildable(describe(failures[0])) from failures[0]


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
        stock = config_class(**OVERRIDES.get(config_class.__name__.removesuffix("Config"), {}))
    config = tiny_config(stock, narrow)
    if case.kind == "causal" and hasattr(config, "is_decoder"):
        config.is_decoder = True
    if "Classification" in case.class_name:
        config.num_labels = 32
    if hasattr(config, "default_language"):
        config.default_language = config.languages[0]
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in model_class(config).parameters())
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count // 10**6} million parameters")
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    randomize(model)
    return model


@torch.no_grad()
def randomize(model: nn.Module, gain: float = 1) -> None:
    """transformers starts with weights so small, and gates so closed, that a wrong layer would hardly show."""
    torch.manual_seed(0)
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point() or not parameter.numel():
                continue
            if isinstance(module, nn.Embedding):
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
            elif parameter.ndim > 1 and re.search("weight$|proj$|^w[12]$|^v1$", name):
                is_stack = parameter.ndim == 3 and not isinstance(module, nn.modules.conv._ConvNd)
                width = parameter.shape[-1] if is_stack else parameter[0].numel()
                parameter.normal_(std=gain * (len(parameter) if isinstance(module, Conv1D) else width) ** -0.5)
            elif name.endswith("bias") and not parameter.any():
                parameter.normal_(std=0.05)
            elif re.search(r"\b(q|k|query|key)_?(layer_?)?norm$", path):  # they undo the gain of the scores
                parameter.uniform_(0.7 * gain, gain)
            elif not parameter.isfinite().all() or parameter.abs().max() < 0.11:
                parameter.uniform_(0.3, 0.6) if parameter.squeeze().ndim < 2 else parameter.normal_(std=0.1)


def _working_inputs(model: PreTrainedModel) -> guessing.Inputs:
    failures: list[Exception] = [ValueError(f"no guess fits its inputs ({model.main_input_name})")]
    for inputs in guessing.guesses(model):
        try:
            if not all(tensor.isfinite().any() for tensor in run(model, inputs)):
                raise ValueError("its output is not finite")
            return inputs
        except Exception as error:
            failures.append(error)
    raise max(failures, key=lambda error: len(traceback.extract_tb(error.__traceback__)))  # the one that got furthest


@torch.no_grad()
def run(model: PreTrainedModel, inputs: guessing.Inputs) -> list[torch.Tensor]:
    """The model's main results, in float32 on the CPU."""
    torch.manual_seed(0)  # some draw masks or noise
    output = model(**guessing.placed(inputs, model))
    named = [output.get(name) for name in _RESULTS] if isinstance(output, Mapping) else []
    results = list(_tensors(named)) or list(_tensors(output))[:1]
    if not results:
        raise ValueError("it returns no floats")
    return [tensor.float().cpu() for tensor in results]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if torch.is_tensor(value):
        if value.is_floating_point() and value.numel() > 1:
            yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


@contextlib.contextmanager
def changed(tensors: list[torch.Tensor], change: Any) -> Iterator[None]:
    """Each tensor holds `change(tensor)` for a while."""
    kept = [tensor.detach().clone() for tensor in tensors]
    for tensor, value in zip(tensors, kept, strict=True):
        tensor.data.copy_(change(value))
    try:
        yield
    finally:
        for tensor, value in zip(tensors, kept, strict=True):
            tensor.data.copy_(value)
