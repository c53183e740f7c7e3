"""The INT8 output head. One that is tied to the embedding gets a weight of its own, and the embedding stays float."""

import re
import warnings
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from hf_w8a8.compat.class_swap import mix_in
from hf_w8a8.layers.linear import W8A8Linear


class Int8Head:
    """A mixin for models with an INT8 head."""

    def resize_token_embeddings(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.get_output_embeddings(), W8A8Linear):
            # transformers would copy the codes into a float layer.
            raise NotImplementedError(
                "An INT8 output head cannot be resized. Resize the float model, then quantize it."
            )
        return super().resize_token_embeddings(*args, **kwargs)  # type: ignore[misc]


def output_heads(model: nn.Module) -> set[nn.Module]:
    heads = (module.get_output_embeddings() for module in model.modules() if isinstance(module, PreTrainedModel))
    return {head for head in heads if isinstance(head, nn.Module)}


def is_tied(model: nn.Module, name: str) -> bool:
    """Whether transformers fills the named layer's weight from another one."""
    return f"{name}.weight" in getattr(model, "all_tied_weights_keys", {})


def warn_if_float(model: nn.Module, reasons: dict[str, str]) -> None:
    heads = output_heads(model)
    if not any(isinstance(head, W8A8Linear) for head in heads):
        causes = (reason for name, reason in reasons.items() if model.get_submodule(name) in heads)
        warnings.warn(
            f"quantize_lm_head has no effect: {next(causes, 'there is no linear output head')}.", stacklevel=2
        )


def detach_int8_heads(model: nn.Module) -> None:
    """Keeps `tie_weights` from putting the embedding back. The config stays, since it may tie other weights too."""
    heads = {head for head in output_heads(model) if isinstance(head, W8A8Linear)}
    for owner in model.modules() if heads else ():
        if not isinstance(owner, PreTrainedModel):
            continue
        weights = [f"{name}.weight" for name, module in owner.named_modules() if module in heads]
        if weights:
            mix_in(owner, Int8Head)
            for attribute in ("_tied_weights_keys", "all_tied_weights_keys"):
                if isinstance(ties := getattr(owner, attribute, None), dict):
                    kept = {key: ties[key] for key in ties if not any(re.match(key, weight) for weight in weights)}
                    setattr(owner, attribute, kept)
