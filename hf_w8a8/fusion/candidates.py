"""Which modules of a model may be layers, and how the model will likely call them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import GradientCheckpointingLayer, PreTrainedModel

from hf_w8a8.compat.class_swap import original_class
from hf_w8a8.compat.signatures import parameters_of
from hf_w8a8.fusion.arguments import BOUNDS, SHARED, Form
from hf_w8a8.layers.linear import features, is_linear

_LIBRARIES = ("transformers.models.", "hf_w8a8.remote_code.")


class Candidate(NamedTuple):
    """`owners` are the modules around it, the nearest first. Its model calls it a layer if it `is_declared`."""

    layer: nn.Module
    owners: tuple[nn.Module, ...]
    is_declared: bool

    @property
    def config(self) -> Any:
        """That of its attention."""
        configs = (vars(module).get("config") for module in (*self.layer.modules(), *self.owners))
        return next((config for config in configs if config is not None), None)

    @property
    def encodes_text(self) -> bool:
        models = [owner for owner in self.owners if isinstance(owner, PreTrainedModel)]
        names = (each.name for model in models[:1] for each in parameters_of(original_class(model)))
        return "input_ids" in names and not any(model.can_generate() for model in models)

    def parts(self) -> Iterator["Candidate"]:
        """Its children that may be layers by themselves, such as an attention or an MLP."""
        for child in self.layer.children():
            part = Candidate(child, (self.layer, *self.owners), False)
            if isinstance(child, nn.ModuleList):
                yield from part.parts()
            elif _is_of_known_code(child) and sum(map(is_linear, child.modules())) > 1:
                yield part

    def likely_forms(self) -> list[Form]:
        """The likeliest first. A call of another form gets a proof of its own."""
        layer = self.layer
        names = {each.name for each in parameters_of(original_class(layer))}
        axes = 2 if BOUNDS in names else 3
        inputs = [features(module)[1] for module in layer.modules() if is_linear(module)]
        norms = [len(each) for child in layer.children() for each in child.parameters(recurse=False) if each.ndim == 1]
        width = next((size for size in norms if size in inputs), inputs[0])
        head_dim = next((vars(module)["head_dim"] for module in layer.modules() if "head_dim" in vars(module)), 0)
        ropes = (child for owner in self.owners for child in owner.children())
        sizes = [
            2 * len(each)
            for child in ropes
            for name, each in child.named_buffers(recurse=False)
            if name.endswith("inv_freq")
        ]
        fitting = (size for size in sizes if size <= head_dim)  # kinds of layer may differ in their heads
        rope_dim = (
            max(fitting)
            if len(set(sizes)) > 1 and min(sizes) <= head_dim
            else next(iter(sizes), head_dim if any("rotary_emb" in owner._modules for owner in self.owners) else 0)
        )
        floats = (each for module in (layer, *self.owners) for each in module.parameters() if each.is_floating_point())
        dtype = next((each.dtype for each in floats), torch.float32)
        rope_dim *= self.is_declared or len(names) > 1  # an MLP takes nothing but its input
        is_eager = getattr(self.config, "_attn_implementation", None) == "eager"
        per_layer = vars(layer).get("hidden_size_per_layer_input") or 0
        form = Form(
            axes,
            width,
            head_dim if axes == 2 else rope_dim,
            dtype,
            is_eager,
            shares=SHARED in names,
            per_layer=per_layer,
        )
        others = form._replace(rope_dim=rope_dim // 2), form._replace(rope_dim=head_dim, coordinates=2)
        return [form, *others] if axes == 3 and rope_dim else [form]


def candidates(
    module: nn.Module, is_named: Callable[[nn.Module], Any], owners: tuple[nn.Module, ...] = ()
) -> Iterator[Candidate]:
    """The named layers, and the innermost layers of code that we know. Other code may do what no probe can see."""
    if is_named(module):
        yield Candidate(module, owners, True)
        return
    is_listed = bool(owners) and isinstance(owners[0], nn.ModuleList | nn.ModuleDict)
    if is_listed and _is_of_known_code(module):
        inner = (child for child in module.modules() if child is not module)
        if not any(isinstance(child, GradientCheckpointingLayer) or is_named(child) for child in inner):
            if any(map(is_linear, module.modules())):
                yield Candidate(module, owners, isinstance(module, GradientCheckpointingLayer))
            return
    for child in module.children():
        yield from candidates(child, is_named, (module, *owners))


def _is_of_known_code(module: nn.Module) -> bool:
    return original_class(module).__module__.startswith(_LIBRARIES)
