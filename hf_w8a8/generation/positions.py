"""The positions for a call that gives none. A padded pass must state them, and models differ in what they assume."""

from typing import Any

import torch
from transformers import Cache, PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Uncapturable
from hf_w8a8.generation.decoder import Decoder, own_forward
from hf_w8a8.graphs.cache import graphs_of
from hf_w8a8.graphs.model_state import SPREAD
from hf_w8a8.layers.adapters import mixing


def by_default(model: PreTrainedModel, decoder: Decoder, is_masked: bool, past: int, count: int) -> torch.Tensor:
    """Raises `Uncapturable` unless the model counts its tokens from 0, padding included."""
    graphs, key = graphs_of(model), ("counts from zero", is_masked)
    if key not in graphs.facts:
        if reason := graphs.look_over(model, serves=[SPREAD]):  # a hook would see the probe
            raise Uncapturable(reason)
        # Qwen2-VL and its kin remember how far a prompt's images have moved the positions.
        remembers = any("rope_deltas" in vars(module) for module in model.modules())
        graphs.facts[key] = not remembers and _counts_from_zero(model, decoder, is_masked)
    if not graphs.facts[key]:
        raise Uncapturable("the call gives no position_ids, and the model has its own way to them")
    return torch.arange(past, past + count, device=decoder.device)[None]


def _counts_from_zero(model: PreTrainedModel, decoder: Decoder, is_masked: bool) -> bool:
    counted = torch.arange(3, device=decoder.device)[None]
    ids, mask = counted + decoder.vocabulary // 4, counted.clamp_max(1)

    def run(are_given: bool) -> list[torch.Tensor]:
        cache: Any = None
        for part in (slice(0, 2), slice(2, 3)):
            inputs = {"input_ids": ids[:, part], "attention_mask": mask[:, : part.stop] if is_masked else None}
            inputs |= {"position_ids": counted[:, part] if are_given else None, CACHE: cache}
            outputs = own_forward(model, **inputs, use_cache=True, output_hidden_states=False)
            cache = next(value for value in outputs.values() if isinstance(value, Cache))
        return [
            outputs.logits,
            *(layer.keys[:, :, -1] for layer in cache.layers if getattr(layer, "keys", None) is not None),
        ]

    try:
        with mixing(None):
            return all(map(torch.equal, run(True), run(False)))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the plain call runs next, and raises whatever is not the probe's fault
        return False
