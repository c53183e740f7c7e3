"""One architecture against its float model: quantized on load and in memory, saved, reloaded, and generating."""

import contextlib
import copy
import dataclasses
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import LogitsProcessorList, PreTrainedModel

import hf_w8a8
from benchmarks.architectures import tiny
from benchmarks.architectures.catalog import Case
from benchmarks.architectures.inputs import BATCH, LENGTH, Inputs, placed, tokens
from hf_w8a8 import W8A8Config
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.selection import linear_layers, stacked_experts

# Relative distances from the float model. Rounding gives about 0.02, and garbage about 1.
TOLERANCE = 0.1
STEPS = 5
MATCHES, REFUSED, UNTESTED, WRONG = "matches", "refused", "untested", "WRONG"


@dataclasses.dataclass
class Result:
    """`share` is the part of the linear and expert weights in INT8, and `reached` that of the INT8 layers that ran."""

    name: str
    outcome: str = MATCHES
    detail: str = ""
    where: str | None = None
    error: float | None = None
    share: float | None = None
    reached: float | None = None
    narrow: bool = True
    fused: bool = False
    generation: str | None = None
    kv_cache: str | None = None
    graphs: str | None = None
    seconds: float = 0


class Verdict(Exception):
    """Ends a trial with an outcome and its cause."""


def try_case(case: Case, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Result:
    result, start = Result(case.name), time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder:
            _try(case, Path(folder), {"device_map": device, "dtype": dtype}, result)
    except Verdict as verdict:
        result.outcome, result.detail = verdict.args
        result.where = tiny.where(verdict) if verdict.__cause__ else None
    result.seconds = round(time.monotonic() - start, 1)
    return result


def distance(outputs: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    """The largest relative distance. Masked entries must be masked in both."""
    distances = []
    for output, wanted in zip(outputs, expected, strict=True):
        kept = wanted.abs() < 1e9
        if output.shape != wanted.shape or not torch.equal(kept, output.abs() < 1e9):
            return float("inf")
        distances.append(float((output - wanted)[kept].norm() / wanted[kept].norm().clamp_min(1e-30)))
    return max(distances)


@contextlib.contextmanager
def _failing_as(outcome: str, step: str) -> Iterator[None]:
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        if outcome == WRONG and isinstance(error, ValueError) and "has nothing to quantize" in str(error):
            raise Verdict(REFUSED, str(error)) from error
        cause = str(error) if isinstance(error, tiny.Unbuildable) else tiny.describe(error)
        raise Verdict(outcome, f"{step}: {cause}") from error


def _require(holds: bool, otherwise: str, outcome: str = WRONG) -> None:
    if not holds:
        raise Verdict(outcome, otherwise)


def _try(case: Case, folder: Path, options: dict[str, Any], result: Result) -> None:
    with _failing_as(UNTESTED, "building it"):
        built, inputs, result.narrow = tiny.build(case)
        _calm(built, inputs)
    model_class = type(built)
    with _failing_as(UNTESTED, "saving, loading and running it in float"):
        built.save_pretrained(folder / "float")
        reference = model_class.from_pretrained(folder / "float", **options)
        expected = tiny.run(reference, inputs)

    with _failing_as(WRONG, "quantizing on load"):
        torch.manual_seed(0)
        model = model_class.from_pretrained(folder / "float", quantization_config=W8A8Config(), **options)
        outputs = tiny.run(model, inputs)
        _describe(model, reference, result)
    result.error = distance(outputs, expected)

    with _failing_as(WRONG, "quantizing in memory"):
        in_memory = hf_w8a8.quantize(copy.deepcopy(reference))
        _require(distance(tiny.run(in_memory, inputs), outputs) == 0, "quantize() differs from quantizing on load")
        unfused = hf_w8a8.quantize(copy.deepcopy(reference), W8A8Config(fuse=False)) if result.fused else in_memory
        result.reached = _check_only_calls(unfused, reference, inputs)
    _require(result.error < TOLERANCE, f"its output is {result.error:.2f} from the float model's")

    with _failing_as(WRONG, "saving and reloading"):
        for name, quantized in (("on_load", model), ("in_memory", in_memory)):
            quantized.save_pretrained(folder / name)
            reloaded = model_class.from_pretrained(folder / name, **options)
            _require(distance(tiny.run(reloaded, inputs), outputs) == 0, f"reloading changes its output ({name})")

    with _failing_as(WRONG, "running with damaged scales"):
        scales = [tensor for module in _int8_modules(model).values() for tensor in module.buffers(recurse=False)]
        with tiny.changed(scales, lambda scale: scale * torch.randn_like(scale)):
            damaged = distance(tiny.run(model, inputs), expected)
    _require(not damaged < TOLERANCE, "its output hardly depends on the INT8 layers", UNTESTED)

    if case.kind in ("causal", "image-text") and model.can_generate():
        with _failing_as(WRONG, "generating"):
            with_cache = W8A8Config(kv_cache="int8")
            cached = model_class.from_pretrained(folder / "on_load", quantization_config=with_cache, **options)
            _check_generation(reference, model, cached, inputs, result)


def _weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    return {name: layer.weight for name, layer in linear_layers(model).items()} | stacked_experts(model)


def _int8_modules(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, W8A8Linear | W8A8Experts)}


def _calm(model: PreTrainedModel, inputs: Inputs) -> None:
    """Smaller weights for a float model that magnifies any noise. Quantization has no say in this."""
    for gain in (0.6, 0.35, 0.2) if len(_weights(model)) > 1 else ():
        expected = tiny.run(model, inputs)
        with tiny.changed(list(_weights(model).values()), lambda weight: weight * (1 + torch.randn_like(weight) / 100)):
            if distance(tiny.run(model, inputs), expected) < TOLERANCE / 2.5:
                return
        tiny.randomize(model, gain)


def _describe(model: PreTrainedModel, reference: PreTrainedModel, result: Result) -> None:
    summary, sizes = hf_w8a8.summary(model), {name: weight.numel() for name, weight in _weights(reference).items()}
    result.share = sum(sizes[layer.name] for layer in summary.layers if layer.quantized) / sum(sizes.values())
    result.fused = not (summary.fusion or "none").startswith(("none", "0 of"))


def _check_only_calls(model: PreTrainedModel, reference: PreTrainedModel, inputs: Inputs) -> float:
    """A float model that calls the INT8 layers must give the same bits, however little a layer matters.

    It would not if any code read a layer's weight. Returns the share of the layers that ran.
    """
    twin, modules, called = copy.deepcopy(reference), _int8_modules(model), set()
    for name, module in modules.items():
        module.register_forward_pre_hook(lambda *args, name=name: called.add(name))
        twin.get_submodule(name).forward = module.forward
    same = distance(tiny.run(model, inputs), tiny.run(twin, inputs)) == 0
    for module in modules.values():
        module._forward_pre_hooks.popitem()
    _require(same, "its code uses an INT8 weight without calling the layer")
    return len(called) / len(modules)


def _check_generation(
    reference: PreTrainedModel, model: PreTrainedModel, cached: PreTrainedModel, inputs: Inputs, result: Result
) -> None:
    prompt = dict(inputs)
    if inputs.keys() == {"input_ids", "attention_mask"}:
        prompt["attention_mask"] = (torch.arange(LENGTH) >= torch.arange(BATCH)[:, None] * 3).long()
    try:
        expected = _generate(reference, prompt)
    except Exception as error:
        result.generation = f"fails in float: {tiny.describe(error)}"
        return
    for cache, quantized in (("float", model), ("INT8", cached)):
        error = distance(_generate(quantized, prompt), expected)
        _require(error < TOLERANCE, f"generating with the {cache} cache is {error:.2f} from the float model")
        result.error = max(result.error or 0, error)
    result.generation, result.kv_cache = MATCHES, hf_w8a8.summary(cached).kv_cache
    result.graphs = hf_w8a8.summary(model).graphs


def _generate(model: PreTrainedModel, prompt: Inputs) -> list[torch.Tensor]:
    """Each step's logits. All models are led through the same tokens."""
    script = iter(tokens(STEPS, BATCH, 1).to(model.device))

    def lead(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter(1, next(script), 1)

    torch.manual_seed(0)
    output = model.generate(
        **placed(prompt, model),
        max_new_tokens=STEPS,
        do_sample=False,
        logits_processor=LogitsProcessorList([lead]),
        output_logits=True,
        return_dict_in_generate=True,
    )
    return [logits.float().cpu() for logits in output.logits]
