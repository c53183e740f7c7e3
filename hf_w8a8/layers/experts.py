"""The INT8 form of transformers' stacked experts, and how a float module becomes one and turns back."""

import functools
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import nn

from hf_w8a8.compat.class_swap import mix_in, remove_mixins
from hf_w8a8.compat.hooks import intercepted
from hf_w8a8.compat.known_code import is_written_in, why_patched
from hf_w8a8.compat.private import EXPERTS_FILE, default_apply_gate, disable_current_modes, why_missing
from hf_w8a8.fallback import log_once
from hf_w8a8.layers.linear import KeepsScales
from hf_w8a8.layers.state_dicts import check_for_class
from hf_w8a8.ops import mixture, reference
from hf_w8a8.ops.blocks import ACTIVATION_OF_CLASS, clamped_gate, dense
from hf_w8a8.ops.dispatch import backend_for
from hf_w8a8.ops.experts import weighted_sum
from hf_w8a8.ops.linear import FLOAT_TYPES, checked_vector
from hf_w8a8_kernels.operands import ClampedGate, Quantized, Weights

_LLAMA_4 = "transformers.models.llama4.modeling_llama4"
_ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
# By a stack's name, what an adapter adds to its outputs: a function of the stack's inputs and the index.
Branches = Mapping[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]]


@check_for_class
class W8A8Experts(KeepsScales):
    """A mixin. Each stack is int8 [experts, outputs, stored_width(inputs)], whatever its float layout was.

    Its float32 scales [experts, outputs, 1] are the buffer `<stack>_scale`. `stack_shapes` gives, by the stack's name,
    the number of experts, outputs and inputs. Smoothing adds an `input_divisor` [inputs] for the first stack, which
    all experts share. Tokens always get their own scales.
    """

    rotate: bool
    stack_shapes: dict[str, tuple[int, int, int]]

    def forward(self: Any, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        branches = kwargs.pop("branches", {})
        # Their names differ between the families.
        index, weights = (*args, *kwargs.values()) or _pairs_of_all(self, hidden_states)
        if index.is_floating_point():
            index, weights = weights, index
        device = hidden_states.device.type
        if device != "meta" and torch.is_autocast_enabled(device):
            with torch.autocast(device, enabled=False):
                x = hidden_states.to(torch.get_autocast_dtype(device))
                return _run(self, x, index, weights, branches).to(hidden_states.dtype)
        return _run(self, hidden_states, index, weights, branches)

    def gate_function(self) -> str | ClampedGate | None:
        return activation_of(self)

    def operands(self, device: torch.device) -> mixture.Experts | None:
        """What a fused layer computes with in its stead. None if no kernel has its gate."""
        (up, down), activation = stacks_of(self, device), self.gate_function()
        divisor, is_gated = divisor_of(self, device), "gate_up_proj" in self.stack_shapes
        return mixture.Experts(up, activation, down, self.rotate, divisor, is_gated) if activation else None


def _pairs_of_all(module: Any, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Llama 4 hands each expert all tokens, times their scores. Most are zero, and so are their results."""
    count = module.stack_shapes["down_proj"][0]
    index = torch.arange(count, device=x.device).repeat_interleave(len(x) // count, output_size=len(x))[:, None]
    return index.where(x.any(1, keepdim=True), -1), x.new_ones((len(x), 1))


def _run(module: Any, x: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, branches: Branches) -> torch.Tensor:
    # The kernels take bare addresses, so nothing after these checks would catch a wrong tensor.
    count, _, width = next(iter(module.stack_shapes.values()))
    if x.dtype not in FLOAT_TYPES or weights.dtype not in FLOAT_TYPES:
        raise TypeError(f"INT8 experts take bfloat16, float16 or float32, not {x.dtype} with {weights.dtype} weights.")
    if x.ndim != 2 or x.shape[1] != width or index.ndim != 2 or len(index) != len(x) or weights.shape != index.shape:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, index, weights))
        raise ValueError(f"These experts take tokens (T, {width}), an index (T, k) and weights (T, k), not {shapes}.")
    if index.device != x.device or weights.device != x.device:
        raise RuntimeError(f"The tokens are on {x.device}, but their experts were chosen on {index.device}.")
    (up, down), divisor = stacks_of(module, x.device), divisor_of(module, x.device)
    if not index.numel():
        return x.new_zeros((len(x), down[0].shape[1]))

    index, activation = index.long(), activation_of(module)
    tracks = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weights, up[2], down[2]))
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) is not torch.Tensor or x.is_meta
    if activation and not tracks and not is_traced and not branches:
        backend, experts = (
            backend_for(x.device),
            mixture.Experts(up, activation, down, module.rotate, divisor, has_gate(module)),
        )
        return mixture.mix(
            backend,
            Quantized(*backend.blocks.quantize_rows(x, module.rotate, divisor)),
            dense(index),
            dense(weights),
            experts,
            x.dtype,
        )

    def project(name: str, stack: Weights, inputs: torch.Tensor, divisor: torch.Tensor | None = None) -> torch.Tensor:
        out = mixture.project_pairs(reference.smooth(inputs, divisor), index, *stack, module.rotate)
        return (out + branches[name](inputs, index)).to(out.dtype) if name in branches else out

    up_name, down_name = module.stack_shapes
    h = project(up_name, up, x, divisor).flatten(0, 1)
    h = _gate_of(module)(module, h) if has_gate(module) else module.act_fn(h)
    h = project(down_name, down, h.to(x.dtype).unflatten(0, index.shape))
    return weighted_sum(h, index, weights, count)


def stacks_of(module: Any, device: torch.device) -> list[Weights]:
    """Up and down. Raises `TypeError` for a tensor that the kernels could not read."""
    stacks = []
    for name, (E, N, K) in module.stack_shapes.items():
        stack = module._parameters[name], getattr(module, f"{name}_scale"), module._parameters.get(f"{name}_bias")
        wanted = ((torch.int8,), (E, N, reference.stored_width(K, module.rotate))), ((torch.float32,), (E, N, 1))
        for tensor, (dtypes, shape) in zip(stack, (*wanted, (FLOAT_TYPES, (E, N))), strict=True):
            if tensor is not None and not (
                tensor.dtype in dtypes and tensor.shape == shape and tensor.device == device and tensor.is_contiguous()
            ):
                raise TypeError(
                    f"{name} of INT8 experts needs a contiguous tensor of shape {shape} on {device}, "
                    f"but holds {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}."
                )
        stacks.append(Weights(*stack))
    return stacks


def divisor_of(module: Any, device: torch.device) -> torch.Tensor | None:
    divisor, (_, _, width) = module._buffers.get("input_divisor"), next(iter(module.stack_shapes.values()))
    return None if divisor is None else checked_vector("input_divisor", divisor, width, device)


def activation_of(module: Any) -> str | ClampedGate | None:
    """The gate's function, if a kernel has it."""
    if torch.compiler.is_compiling():
        return None
    if reason := why_missing(default_apply_gate, disable_current_modes):
        log_once(f"experts run their gate in torch: {reason}")
        return None
    if has_gate(module) and (gate := _gate_of(module)) is not default_apply_gate:
        constants = vars(module).get("alpha"), vars(module).get("limit")
        return _as_clamped(gate, *constants) if all(isinstance(each, float | int) for each in constants) else None
    function = module._modules.get("act_fn")
    if function is None or intercepted(function) or why_patched(type(function)):
        return None
    return ACTIVATION_OF_CLASS.get(type(function).__name__)


def _gate_of(module: Any) -> Callable[[Any, torch.Tensor], torch.Tensor]:
    if (method := getattr(module, "_apply_gate", None)) is None:
        return default_apply_gate
    return getattr(method, "__func__", _own_gate)


def _own_gate(module: Any, h: torch.Tensor) -> torch.Tensor:
    return module._apply_gate(h)


@functools.cache
def _as_clamped(gate: Any, alpha: float, limit: float) -> ClampedGate | None:
    """If that is what this method of transformers computes, far beyond the limit too."""
    if not (gate.__module__.startswith("transformers.") and is_written_in(gate, gate.__module__)):
        return None
    with disable_current_modes():
        sizes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
        x = torch.cartesian_prod(*[torch.cat([-sizes, sizes])] * 2).view(4, -1)
        try:
            own = gate(SimpleNamespace(alpha=alpha, limit=limit), x)
        except AttributeError:  # it reads more than those two
            return None
        function = ClampedGate(float(alpha), float(limit))
        return function if torch.allclose(own, clamped_gate(x, function)) else None


def is_experts(module: nn.Module) -> bool:
    """Whether we know all that `forward` computes: it follows transformers' interface for experts, or is Llama 4's."""
    if isinstance(module, W8A8Experts):
        return True
    forward = type(module).forward
    is_known = getattr(getattr(forward, "__code__", None), "co_filename", None) == EXPERTS_FILE
    is_known = is_known and hasattr(module, "has_gate")
    is_known = is_known or (type(module).__name__ == "Llama4TextExperts" and is_written_in(forward, _LLAMA_4))
    return is_known and all(getattr(module._parameters.get(name), "ndim", 0) == 3 for name in stack_names(module))


def has_gate(module: Any) -> bool:
    return getattr(module, "has_gate", True)


def is_transposed(module: Any) -> bool:
    """Llama 4's do not say."""
    return getattr(module, "is_transposed", True)


def routers_in(model: nn.Module) -> Iterator[tuple[str, str]]:
    """The path of each block that has experts, with the name of each of its children that chooses among them."""
    blocks = ((path, module) for path, module in model.named_modules() if hasattr(module, "experts"))
    return ((path, name) for path, block in blocks for name in _ROUTER_NAMES if block._modules.get(name) is not None)


def stack_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if has_gate(module) else "up_proj", "down_proj"


def stack_shapes(module: Any) -> dict[str, tuple[int, int, int]]:
    """(experts, outputs, inputs) of each stack, float or INT8."""
    if isinstance(module, W8A8Experts):
        return module.stack_shapes
    return {name: tuple(as_rows(module, getattr(module, name)).shape) for name in stack_names(module)}  # type: ignore[misc]


def as_rows(module: Any, stack: torch.Tensor) -> torch.Tensor:
    """A view [experts, outputs, inputs] of a float stack that is laid out as the module's own."""
    return stack.mT if is_transposed(module) else stack


def quantize_stack(
    rows: torch.Tensor, rotate: bool, factors: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales for float [experts, outputs, inputs]. On the meta device they are placeholders."""
    E, N, K = rows.shape
    codes = rows.new_empty((E, N, reference.stored_width(K, rotate)), dtype=torch.int8)
    scales = rows.new_empty((E, N, 1), dtype=torch.float32)
    if not rows.is_meta:
        # Small experts go together, for few launches. A transposed stack would be copied whole.
        step = max(2**23 // (N * K), 1) if rows.is_contiguous() else 1
        with torch.autocast(rows.device.type, enabled=False):
            for parts in zip(rows.detach().split(step), codes.split(step), scales.split(step), strict=True):
                floats, *targets = (part.flatten(0, 1) for part in parts)
                for target, result in zip(targets, reference.quantize_weight(floats, rotate, factors), strict=True):
                    target.copy_(result)
    return codes, scales


def convert_stack(
    module: nn.Module, name: str, float_stack: torch.Tensor, rotate: bool, divisor: torch.Tensor | None = None
) -> W8A8Experts:
    """Turn one stack INT8, in place. The module runs once both are. `divisor` is that of the module's input."""
    converted = cast(W8A8Experts, module)
    converted.stack_shapes, converted.rotate = stack_shapes(module), rotate
    mix_in(module, W8A8Experts)
    divisor = divisor if name == stack_names(module)[0] else None
    codes, scales = quantize_stack(as_rows(module, float_stack), rotate, divisor)
    if divisor is not None:
        module.register_buffer("input_divisor", divisor)
    setattr(module, name, nn.Parameter(codes, requires_grad=False))
    module.register_buffer(f"{name}_scale", scales)
    return converted


def convert(module: nn.Module, rotate: bool) -> None:
    for name in stack_names(module):
        convert_stack(module, name, module.get_parameter(name), rotate)


def restore(module: W8A8Experts, dtype: torch.dtype) -> None:
    """Undo `convert`, as far as the rounding allows."""
    for name, (E, N, K) in module.stack_shapes.items():
        codes, scales = module.get_parameter(name).flatten(0, 1), module.get_buffer(f"{name}_scale").flatten(0, 1)
        divisor = module._buffers.pop("input_divisor", None)  # the first stack's
        rows = reference.dequantize_weight(codes, scales, K, module.rotate, dtype, divisor).view(E, N, K)
        setattr(module, name, nn.Parameter(as_rows(module, rows).contiguous()))
        delattr(module, f"{name}_scale")
    remove_mixins(module)
    del module.stack_shapes, module.rotate
