"""One architecture against its float model: quantized on load and in memory, saved, reloaded, and generating."""

import contextlib
import copy
import re
import tempfile
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from transformers import LogitsProcessorList, PreTrainedModel

import hf_w8a8
from benchmarks.architectures import tiny, weights
from benchmarks.architectures.catalog import Case
from benchmarks.architectures.inputs import BATCH, LENGTH, Inputs, placed, tokens
from benchmarks.architectures.result import MATCHES, REFUSED, UNTESTED, WRONG, Result
from benchmarks.architectures.tiny import distance, run
from hf_w8a8 import W8A8Config
from hf_w8a8.layers.experts import W8A8Experts
from hf_w8a8.layers.linear import W8A8Linear
from hf_w8a8.selection.rules import stacked_experts

# A relative distance from the float model. Rounding gives about 0.03, and garbage about 1.
TOLERANCE = 0.1
STEPS = 5


class Verdict(Exception):
    """Ends a trial with an outcome and its cause."""


def try_case(case: Case, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Result:
    result, start = Result(case.name), time.monotonic()
    try:
        with tempfile.TemporaryDirectory() as folder:
            _Trial(case, Path(folder), {"device_map": device, "dtype": dtype}, result).check()
    except Verdict as verdict:
        result.outcome, result.detail = verdict.args
        result.where = tiny.where(verdict) if verdict.__cause__ and result.outcome != REFUSED else None
    result.seconds = round(time.monotonic() - start, 1)
    return result


@contextlib.contextmanager
def _failing_as(outcome: str, step: str) -> Iterator[None]:
    try:
        yield
    except Verdict:
        raise
    except Exception as error:
        if isinstance(error, ValueError) and "has nothing to quantize" in str(error):
            raise Verdict(REFUSED, str(error)) from error
        raise Verdict(outcome, f"{step}: {tiny.describe(error)}") from error


def _require(holds: bool, otherwise: str, outcome: str = WRONG) -> None:
    if not holds:
        raise Verdict(outcome, otherwise)


class _Trial:
    """Fills in `result`, or raises a `Verdict`. Whatever fails on the float model leaves the case untested."""

    def __init__(self, case: Case, folder: Path, options: dict[str, Any], result: Result) -> None:
        self.folder, self.options, self.result = folder, options, result
        with _failing_as(UNTESTED, "building it"):
            self.tiny = tiny.build(case)
        with _failing_as(UNTESTED, "saving and loading it in float"):
            self.tiny.model.save_pretrained(folder / "float")
            self.reference = self.load("float")

    def load(self, name: str, config: W8A8Config | None = None) -> PreTrainedModel:
        torch.manual_seed(0)
        options = self.options | ({"quantization_config": config} if config else {"use_kernels": False})
        return type(self.tiny.model).from_pretrained(self.folder / name, **options)

    def check(self) -> None:
        with _failing_as(WRONG, "quantizing on load"):
            model = self.load("float", W8A8Config())
            self.describe(model)
        with _failing_as(WRONG, "quantizing in memory"):
            in_memory = hf_w8a8.quantize(copy.deepcopy(self.reference))
        self.check_tensors(model, in_memory, "quantize() and quantizing on load")
        reloaded = self.reload(model, "on_load"), self.reload(in_memory, "in_memory")

        with _failing_as(UNTESTED, "running it in float"):
            if self.tiny.failure:
                raise self.tiny.failure
            self.inputs = self.tiny.inputs
            self.expected = run(self.reference, self.inputs)
        with _failing_as(WRONG, "running it"):
            self.check_only_calls()
            self.result.error = self.check_outputs("with the default options", model, in_memory, *reloaded)
            self.check_damage_shows(model)
        with _failing_as(WRONG, "with an INT8 head and no rotation"):
            plain = self.load("float", W8A8Config(quantize_lm_head=True, rotate=False))
            self.check_outputs("with an INT8 head and no rotation", plain, self.reload(plain, "plain"))
        if model.can_generate():
            with _failing_as(WRONG, "generating"):
                self.check_generation(model, self.load("on_load", W8A8Config(kv_cache="int8")))
        self.result.fusion = hf_w8a8.summary(model).fusion

    def describe(self, model: PreTrainedModel) -> None:
        summary = hf_w8a8.summary(model)
        sizes = {name: weight.numel() for name, weight in weights.matrices(self.reference).items()}
        self.result.share = sum(sizes[layer.name] for layer in summary.layers if layer.quantized) / sum(sizes.values())
        if self.result.name.startswith("causal/"):
            self.result.structure = _structure(model)

    def reload(self, model: PreTrainedModel, name: str) -> PreTrainedModel:
        with _failing_as(WRONG, f"saving and reloading ({name})"):
            model.save_pretrained(self.folder / name)
            reloaded = self.load(name)
        self.check_tensors(model, reloaded, f"saving and reloading ({name})")
        return reloaded

    def check_tensors(self, model: PreTrainedModel, other: PreTrainedModel, step: str) -> None:
        """Also the buffers that are computed on load, and the parts that the inputs do not reach."""
        if differing := _differing(model, other):
            lost = _differing(self.tiny.model, self.reference, rtol=0.01)
            _require(not differing <= lost, "transformers does not reload its own float model", UNTESTED)
            raise Verdict(WRONG, f"{step}: {min(differing - lost)} differs")

    def check_outputs(self, options: str, model: PreTrainedModel, *copies: PreTrainedModel) -> float:
        _require(all(self.agree(model, other) for other in copies), f"{options}, its copies give other bits")
        error = distance(run(model, self.inputs), self.expected)
        self.check_close(error, f"{options}, its output")
        return error

    def agree(self, model: PreTrainedModel, other: PreTrainedModel) -> bool:
        """To the bit, unless a model differs from itself, as it may with atomic sums on a GPU."""
        outputs = run(model, self.inputs)
        if (apart := distance(run(other, self.inputs), outputs)) == 0:
            return True
        return apart < TOLERANCE / 2 and any(distance(run(model, self.inputs), outputs) for _ in range(5))

    def check_close(self, error: float, what: str) -> None:
        if not error < TOLERANCE:
            _require(self.tiny.noise < TOLERANCE / 2, "its float model magnifies any noise in the weights", UNTESTED)
            raise Verdict(WRONG, f"{what} is {error:.2f} from the float model's")

    def check_only_calls(self) -> None:
        """A float model that calls the INT8 layers must give the same bits, however little a layer matters.

        It would not if any code read a layer's weight.
        """
        model = hf_w8a8.quantize(copy.deepcopy(self.reference), W8A8Config(fuse=False))
        twin, modules, called = copy.deepcopy(self.reference), _int8_modules(model), set()
        twin.config._is_quantized = True  # some models take another branch then
        for name, module in modules.items():
            module.register_forward_pre_hook(lambda *args, name=name: called.add(name))
            twin.get_submodule(name).forward = module.forward
        _require(self.agree(model, twin), "its code uses an INT8 weight without calling the layer")
        self.result.reached = len(called) / len(modules)

    def check_damage_shows(self, model: PreTrainedModel) -> None:
        """Otherwise a match would prove nothing."""
        buffers = (each for module in _int8_modules(model).values() for each in module.named_buffers(recurse=False))
        scales = [tensor for name, tensor in buffers if name != "input_divisor"]  # that one must be positive
        with weights.changed(scales, lambda scale: 2 * scale * torch.randn_like(scale)):
            damaged = distance(run(model, self.inputs), self.expected)
        _require(not damaged < TOLERANCE, "its output hardly depends on the INT8 layers", UNTESTED)

    def check_generation(self, model: PreTrainedModel, cached: PreTrainedModel) -> None:
        prompt = {name: value for name, value in self.inputs.items() if name != "decoder_input_ids"}
        if prompt.keys() == {"input_ids", "attention_mask"}:  # with padding on the left
            prompt["attention_mask"] = (torch.arange(LENGTH) >= torch.arange(BATCH)[:, None] * 3).long()
        try:
            expected = _generate(self.reference, prompt)
        except Exception as error:
            self.result.generation = f"fails in float: {tiny.describe(error)}"
            return
        for cache, quantized in (("float", model), ("INT8", cached)):
            self.check_close(distance(_generate(quantized, prompt), expected), f"generation with the {cache} cache")
            if quantized.device.type == "cuda":
                _require(_loops_agree(quantized, prompt), f"with the {cache} cache, our loop and transformers' differ")
        self.result.generation, self.result.kv_cache = MATCHES, hf_w8a8.summary(cached).kv_cache
        self.result.graphs = hf_w8a8.summary(model).graphs


def _structure(model: PreTrainedModel) -> str:
    if stacked_experts(model) or any("expert" in name for name, _ in model.named_parameters()):
        return "mixture"
    has_state = re.search("rwkv|lstm|recurrent", model.config.model_type)  # these keep it outside a `Cache`
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return "recurrent" if has_state or re.search("linear|conv|hybrid|mamba", " ".join(kinds)) else "dense"


def _int8_modules(model: PreTrainedModel) -> dict[str, torch.nn.Module]:
    return {name: module for name, module in model.named_modules() if isinstance(module, W8A8Linear | W8A8Experts)}


def _differing(model: PreTrainedModel, other: PreTrainedModel, rtol: float = 0) -> set[str]:
    ours, theirs = (
        dict(chain(each.named_parameters(remove_duplicate=False), each.named_buffers(remove_duplicate=False)))
        for each in (model, other)
    )

    def same(a: torch.Tensor, b: torch.Tensor) -> bool:
        fits = a.shape == b.shape and (a.dtype == b.dtype or rtol > 0)
        return fits and torch.allclose(a.to(b), b, rtol=rtol, atol=0, equal_nan=True)

    return {name for name in ours | theirs if not (name in ours and name in theirs and same(ours[name], theirs[name]))}


def _loops_agree(model: PreTrainedModel, prompt: Inputs) -> bool:
    """A user's logits processor keeps a call in transformers' loop."""
    options = {"min_new_tokens": STEPS, "max_new_tokens": STEPS, "do_sample": False, "num_beams": 1}
    options |= _with_cache(model)
    results = []
    for processors in ([], [lambda ids, scores: scores]):
        torch.manual_seed(0)
        results.append(
            model.generate(**placed(prompt, model), **options, logits_processor=LogitsProcessorList(processors))
        )
    return torch.equal(*results)


def _with_cache(model: PreTrainedModel) -> dict[str, bool]:
    """MPT's default config turns it off."""
    return {"use_cache": True} if model.config.model_type == "mpt" else {}


def _generate(model: PreTrainedModel, prompt: Inputs) -> list[torch.Tensor]:
    """The logits of all steps. Every model is led through the same tokens."""
    script = iter(tokens(STEPS, BATCH, 1).to(model.device))

    def lead(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scores).scatter(1, next(script), 1)

    torch.manual_seed(0)
    output = model.generate(
        **placed(prompt, model),
        max_new_tokens=STEPS,
        do_sample=False,
        num_beams=1,
        **_with_cache(model),
        logits_processor=LogitsProcessorList([lead]),
        output_logits=True,
        return_dict_in_generate=True,
    )
    if output.sequences.ndim != 2:
        raise ValueError("it chooses further tokens by itself, so it cannot be led")
    return [torch.stack(output.logits).float().cpu()]
