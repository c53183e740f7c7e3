"""What becomes of each tensor of a float model, one at a time, on load or in memory."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from hf_w8a8.attention.int8_module import SCALES
from hf_w8a8.calibration import planning
from hf_w8a8.calibration.smoothing import Smoother
from hf_w8a8.calibration.streaming import Reader, reader_of
from hf_w8a8.checkpoint.calibration_file import FINGERPRINTS, Calibration, is_ranges_file, read_ranges, scheme_name
from hf_w8a8.config import W8A8Config
from hf_w8a8.layers import experts
from hf_w8a8.layers.folds import KINDS, Folds, set_folds
from hf_w8a8.layers.linear import CALIBRATED, W8A8Linear, as_rows, convert, features, is_linear
from hf_w8a8.models import opt

# Rounding to bfloat16 moves weights by 0.2%.
_SAME_WEIGHTS = 0.01


class Recipe:
    """`tensors` are one scheme's part of a calibration, named by their modules. Without any, it only rounds weights."""

    def __init__(
        self,
        rotate: bool,
        tensors: Mapping[str, torch.Tensor] | None = None,
        fingerprints: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._rotate, self._tensors, self._fingerprints = rotate, tensors or {}, fingerprints or {}
        self._mismatched_layers: list[str] = []
        self._adjusted: set[str] = set()
        self.why_unsmoothed: str | None = None

    @property
    def folds(self) -> bool:
        return any(key.endswith(".output_divisor") for key in self._tensors)

    def changes(self, parameter: str) -> bool:
        """Whether a parameter that stays float must go through `adjusted`."""
        owner, _, kind = parameter.rpartition(".")
        scales_columns = kind == "weight" and f"{owner}.folded_divisor" in self._tensors
        return scales_columns or (kind in ("weight", "bias") and f"{owner}.output_divisor" in self._tensors)

    def adjusted(self, model: nn.Module, parameter: str, tensor: torch.Tensor) -> torch.Tensor:
        """A float parameter as the quantized model holds it, rounded once."""
        self._adjusted.add(parameter)
        exact = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)
        return self._rescaled(model, parameter, exact).to(tensor.dtype)

    def _rescaled(self, model: nn.Module, parameter: str, tensor: torch.Tensor) -> torch.Tensor:
        """Takes the folded divisors in, in place. A tensor of a wrong shape is left for the loader's check."""
        owner = parameter.rpartition(".")[0]
        if tensor.shape != model.get_parameter(parameter).shape:
            return tensor
        rows = as_rows(model.get_submodule(owner), tensor) if tensor.ndim == 2 else tensor[:, None]
        if (of_outputs := self._get(owner, "output_divisor", tensor.device)) is not None:
            rows /= of_outputs[:, None]
        if tensor.ndim == 2 and (of_inputs := self._get(owner, "folded_divisor", tensor.device)) is not None:
            rows *= of_inputs
        return tensor

    def convert(self, name: str, layer: nn.Module, weight: torch.Tensor) -> W8A8Linear:
        buffers = {kind: self._get(name, kind, weight.device) for kind in CALIBRATED}
        factors = self._get(name, "folded_divisor", weight.device)
        converted = convert(layer, weight, self._rotate, buffers["input_divisor"] if factors is None else factors)
        if (of_outputs := self._get(name, "output_divisor", weight.device)) is not None:
            converted.weight_scale /= of_outputs[:, None]
        for kind, buffer in buffers.items():
            if buffer is not None:
                converted.register_buffer(kind, buffer)
        return converted

    def convert_stack(self, name: str, module: nn.Module, stack: str, weight: torch.Tensor) -> experts.W8A8Experts:
        """`name` is that of the module of experts."""
        return experts.convert_stack(
            module, stack, weight, self._rotate, self._get(name, "input_divisor", weight.device)
        )

    def check_fingerprint(self, name: str, weight: torch.Tensor) -> None:
        """Notes a weight that is not the calibrated one. An error raised while loading would lose its cause."""
        if (expected := self._fingerprints.get(name)) is not None:
            actual = planning.fingerprint_of(weight)
            if actual.shape != expected.shape or (actual - expected).norm() > _SAME_WEIGHTS * expected.norm():
                self._mismatched_layers.append(name)

    def check_weights(self) -> None:
        if self._mismatched_layers:
            _refuse(f"{self._mismatched_layers[0]} has other weights than were calibrated")

    def check_all_adjusted(self, model: nn.Module) -> None:
        """One divisor that is folded on one side only makes a wrong model, which nothing else would show."""
        for name, parameter in model.named_parameters():
            if parameter.is_floating_point() and self.changes(name) and name not in self._adjusted:
                raise ValueError(f"{name} was not smoothed on load. Load the float model and quantize() it.")

    def mark_folds(self, model: nn.Module) -> None:
        for name, module in model.named_modules():
            if (folds := Folds(*(self._tensors.get(f"{name}.{kind}") for kind in KINDS))).are_known:
                set_folds(module, folds)

    def finish(self, model: nn.Module) -> None:
        """Once all layers are INT8."""
        self.mark_folds(model)
        int8 = {name for name, module in model.named_modules() if isinstance(module, W8A8Linear)}
        for name, attention in opt.attentions(model, int8).items():
            if f"{name}.{SCALES[0]}" in self._tensors:
                device = attention.get_buffer("q_proj.weight_scale").device
                if device.type == "meta" and (hook := getattr(attention.q_proj, "_hf_hook", None)):
                    device = torch.device(hook.execution_device)  # its buffers are offloaded too
                opt.convert_attention(
                    attention, [self._tensors[f"{name}.{scale}"].to(device, copy=True) for scale in SCALES]
                )

    def _get(self, module: str, kind: str, device: torch.device) -> torch.Tensor | None:
        tensor = self._tensors.get(f"{module}.{kind}")
        return None if tensor is None else tensor.to(device, copy=True)


def smoother_for(
    model: nn.Module, config: W8A8Config, planned: Collection[str], folded: bool = False
) -> Smoother | None:
    """A calibration takes its place. Without rotation, a checkpoint must also run where no layer can divide."""
    return Smoother(model, planned, not config.rotate, folded) if config.smooth and not config.calibration else None


def smoothed(smoother: Smoother, rotate: bool, tensors: Mapping[str, torch.Tensor]) -> Recipe:
    recipe = Recipe(rotate, tensors)
    recipe.why_unsmoothed = smoother.obstacle
    return recipe


def recipe_in_memory(model: nn.Module, config: W8A8Config, planned: Collection[str]) -> Recipe:
    """For a float model that is loaded, and whose `planned` layers and experts will be INT8."""
    layers = [name for name in planned if is_linear(model.get_submodule(name))]
    recipe = recipe_for(model, config, layers, reader_of(model))
    if (smoother := smoother_for(model, config, planned)) is None:
        return recipe
    device = first_accelerator(parameter.device for parameter in model.parameters())
    return smoothed(smoother, config.rotate, smoother.run(reader_of(model), device))


def first_accelerator(places: Iterable[Any]) -> torch.device:
    """Of devices, or the values of a `device_map`. Else the CPU."""
    devices = (torch.device(place) for place in places if place != "disk")
    return next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))


def recipe_for(model: nn.Module, config: W8A8Config, layers: Collection[str], read: Reader) -> Recipe:
    """The calibration's, for a float model whose named `layers` will be INT8. Only ranges need to `read` weights."""
    calibration, static, rotate = config.calibration, config._is_static, config.rotate
    if calibration is None and not static:
        return Recipe(rotate)
    if calibration is None:
        raise ValueError(
            "activations='static' needs scales from a calibration: pass calibration=calibrate(model, samples)."
        )
    if isinstance(calibration, bool):
        raise ValueError(
            "This config only records that its model was calibrated. Pass the calibration itself, or its file."
        )
    if isinstance(calibration, str) and is_ranges_file(calibration):
        if static and (rotate or opt.attentions(model, layers)):
            lacking = "rotated inputs" if rotate else "OPT's queries, keys and values"
            raise ValueError(
                f"{calibration} does not hold the ranges of {lacking}, which static scales need. "
                f"Pass calibration=calibrate(float_model, samples, ranges={calibration!r})."
            )
        return Recipe(rotate, planning.from_ranges(model, layers, read_ranges(calibration), static, read))

    calibration = Calibration.load(calibration) if isinstance(calibration, str) else calibration
    tensors, fingerprints = calibration._section(scheme_name(static, rotate)), calibration._section(FINGERPRINTS)
    _check_fit(model, tensors, fingerprints)
    if missing := sorted(n for n in layers if n not in fingerprints or (static and f"{n}.input_scale" not in tensors)):
        raise ValueError(
            f"The calibration lacks {missing[0]}: it is of another model, or its samples never reached that layer. "
            "Calibrate again, or name the layer in `modules_to_not_convert`."
        )
    return Recipe(rotate, tensors, fingerprints)


def _check_fit(model: nn.Module, tensors: Mapping[str, torch.Tensor], layers: Collection[str]) -> None:
    modules, kind = dict(model.named_modules()), type(model).__name__
    if unknown := [name for name in (*layers, *(key.rpartition(".")[0] for key in tensors)) if name not in modules]:
        _refuse(f"{kind} has no {unknown[0]}")
    for key, tensor in tensors.items():
        owner, _, name = key.rpartition(".")
        if name.endswith("divisor"):
            module = modules[owner]
            if experts.is_experts(module):
                sides: Any = next(iter(experts.stack_shapes(module).values()))
            else:
                sides = features(module) if is_linear(module) else module.get_parameter("weight").shape
            width = sides[0 if name == "output_divisor" else -1]
        else:
            width = 1
        if tensor.shape != (width,):
            _refuse(f"its {key} has {tensor.numel()} values, and {kind} needs {width}")


def _refuse(cause: str) -> NoReturn:
    raise ValueError(f"The calibration is of another model: {cause}.")
