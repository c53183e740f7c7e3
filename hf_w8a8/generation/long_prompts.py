"""Prompts of `generate` that are too long for a graph. Padding is left out, and very long ones go through in chunks."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedModel

from hf_w8a8.compat.cache import CACHE
from hf_w8a8.fallback import Uncapturable, describe_error
from hf_w8a8.generation.decoder import own_forward, plainly
from hf_w8a8.graphs import cache as graph_cache
from hf_w8a8.graphs.dynamic_rope import LiftedRope
from hf_w8a8.graphs.passes import KEPT, Pass, check_writes, token_axis
from hf_w8a8.kv_cache.table import PromptLayer, StandInCache, blank_mask, on_device
from hf_w8a8.layers.adapters import mixed_batch
from hf_w8a8_kernels.operands import Packing

CHUNK_ROWS = 8192  # the GEMMs are at full speed long before


def takes(inputs: dict[str, Any]) -> bool:
    """Only the last token's logits may be wanted."""
    return inputs.get(KEPT) == 1 and not inputs.get("output_hidden_states")


def read(model: PreTrainedModel, call: Pass) -> Any:
    """None where the model's own way is as good."""
    if model.config.output_hidden_states or call.cache.state_layers:
        return None
    if call.mask is not None:
        return _without_padding(model, call, call.mask)
    batch, count, tile = call.kv_shapes[0].batch, call.count, graph_cache.BUCKET
    # Such RoPE goes by the length of the call.
    is_chunked = batch * count > 2 * CHUNK_ROWS and not any(
        isinstance(module, LiftedRope) for module in model.modules()
    )
    needs_mask = any(layer.cumulative_length or (layer.sliding_window or count) < count for layer in call.layers)
    if not (is_chunked or needs_mask):
        return None

    def forward(**arguments: Any) -> Any:
        with plainly():
            return model.forward(**arguments)

    step = max(CHUNK_ROWS // batch // tile, 1) * tile if is_chunked else count
    for start in range(0, count, step):
        length = min(step, count - start)
        inputs = {
            name: value.narrow(token_axis(name), start, length) if torch.is_tensor(value) else value
            for name, value in call.inputs.items()
        }
        try:
            outputs = _run(forward, call, inputs, batch, None, count - start - length)
        except Uncapturable as obstacle:
            if start:  # the plain call would add the first chunks again
                raise RuntimeError(f"The model changed while it read a prompt: {obstacle}.") from obstacle
            raise
    return outputs


def _without_padding(model: PreTrainedModel, call: Pass, mask: torch.Tensor) -> Any:
    """The real tokens go through the model end to end, as one row."""
    if call.layers[0].cumulative_length or mixed_batch.get() or call.inputs["position_ids"].ndim != 2:
        return None
    if model._w8a8_is_latent:  # no kernel writes packed latents
        return None
    is_real, device = mask.cpu(), mask.device
    if not is_real[:, -1].all() or (is_real[:, :-1] & ~is_real[:, 1:]).any():  # padding that is not on the left
        return None
    rows, ends = (on_device(each, device) for each in (is_real.flatten().nonzero()[:, 0], is_real.sum(1).cumsum(0)))
    inputs = {
        name: value.expand(len(mask), *value.shape[1:]).flatten(0, 1)[rows][None] if torch.is_tensor(value) else value
        for name, value in call.inputs.items()
    }
    packing = Packing(torch.cat([ends.new_zeros(1), ends]).int(), call.count)
    outputs = _run(lambda **given: own_forward(model, **given), call, inputs | {KEPT: ends - 1}, 1, packing, 0)
    outputs["logits"] = outputs.logits.transpose(0, 1)
    return outputs


def _run(
    forward: Callable[..., Any], call: Pass, inputs: dict[str, Any], rows: int, packing: Packing | None, to_come: int
) -> Any:
    blank = blank_mask(rows, call.kv_shapes[0].device)
    layers = [PromptLayer(layer, blank, packing, to_come) for layer in call.layers]
    stand_in = StandInCache(layers)
    try:
        outputs = forward(**inputs, attention_mask=blank, **{CACHE: stand_in})
        check_writes(layers)
    except BaseException as error:
        for layer in layers:
            layer.real.take_back(layer.real.cumulative_length - layer.past)
        if not isinstance(error, Exception) or isinstance(error, torch.OutOfMemoryError | Uncapturable):
            raise
        raise Uncapturable(f"its pass without a mask raises {describe_error(error)}") from None
    return type(outputs)(**{name: call.cache if value is stand_in else value for name, value in outputs.items()})
