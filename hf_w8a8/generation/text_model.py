"""Graphs for the prompts of a model that takes images. They begin at its text model, once the embeddings are merged."""

import functools
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.class_swap import mix_in, original_class
from hf_w8a8.compat.hooks import is_replica, recorded_outputs
from hf_w8a8.compat.releases import is_tested
from hf_w8a8.generation import forward
from hf_w8a8.generation.decoder import is_plain_call
from hf_w8a8.graphs.cache import OwnsGraphs, bucket
from hf_w8a8.graphs.call import is_on_the_kernels
from hf_w8a8.graphs.passes import DEEPSTACK, KEPT

_IMAGE_ROWS = "visual_pos_masks"


class GraphedText(OwnsGraphs):
    """A mixin for a text model whose token mixing is all fused."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = not (args or torch.compiler.is_compiling() or torch.is_grad_enabled() or is_plain_call.get())
        if is_wanted and _is_a_short_prompt(self, kwargs) and (arguments := _by_token(self, kwargs)):
            outputs = forward.served(
                self, arguments, kwargs["inputs_embeds"], forward.running_for.get() or forward.Caller()
            )
            if outputs is not None:
                return outputs
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def _deepstack_process(self: Any, hidden_states: torch.Tensor, rows: Any, features: torch.Tensor) -> torch.Tensor:
        """In a pass, the tower's features come with a row for every token."""
        if rows is None:
            return hidden_states + features
        return super()._deepstack_process(hidden_states, rows, features)  # type: ignore[misc]


def enable(model: PreTrainedModel) -> None:
    if (part := text_model_of(model)) is not None and is_tested():
        mix_in(part, GraphedText)
        part._w8a8_mixes_plainly, part._w8a8_is_latent = True, model._w8a8_is_latent


def text_model_of(model: PreTrainedModel) -> PreTrainedModel | None:
    """None for a model that is all text."""
    config = model.config.get_text_config(decoder=True)
    parts = (part for part in model.modules() if isinstance(part, PreTrainedModel) and part.config is config)
    part = next(parts, model)
    is_known = original_class(part).__module__.startswith("transformers.models.")
    return part if part is not model and is_known and not part.can_generate() else None


def _is_a_short_prompt(model: PreTrainedModel, kwargs: dict[str, Any]) -> bool:
    embeds, mask = kwargs.get("inputs_embeds"), kwargs.get("attention_mask")
    if embeds is None or not is_on_the_kernels(embeds) or embeds.ndim != 3 or kwargs.get("position_ids") is None:
        return False
    is_short = embeds.shape[1] > 1 and 0 < len(embeds) * bucket(embeds.shape[1]) <= forward.MAX_ROWS
    is_watched = any(not name.startswith("_") for name in recorded_outputs()) or is_replica(model)
    is_plainly_masked = mask is None or (torch.is_tensor(mask) and mask.ndim == 2)
    return is_short and is_plainly_masked and not (is_watched or torch.is_autocast_enabled(embeds.device.type))


def _by_token(model: PreTrainedModel, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Qwen3-VL adds features to the rows of its image tokens. Picking those out is nothing that a graph can do."""
    kwargs = {name: value for name, value in kwargs.items() if name != KEPT}  # some hand it on, and it is the head's
    if (features := kwargs.get(DEEPSTACK)) is None or len(features) == 0:
        return kwargs | dict.fromkeys(kwargs.keys() & {DEEPSTACK, _IMAGE_ROWS})
    if not _adds_features(getattr(original_class(model), "_deepstack_process", None)):
        return None
    embeds, stacked = kwargs["inputs_embeds"], torch.stack(list(features))
    spread = embeds.new_zeros((len(stacked), *embeds.shape))
    spread[:, kwargs[_IMAGE_ROWS].to(embeds.device)] = stacked.to(embeds)
    return kwargs | {DEEPSTACK: spread, _IMAGE_ROWS: None}


@functools.cache
def _adds_features(method: Any) -> bool:
    x = torch.arange(1.0, 7.0, device="cpu").view(1, 3, 2)
    try:
        return torch.equal(method(None, x.clone(), x[..., 0] != 3, 10 * x[0, ::2]), x + 10 * x * (x[..., :1] != 3))
    except Exception:  # it is another method of that name
        return False
