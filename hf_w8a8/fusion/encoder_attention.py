"""The attention of a fused encoder layer: our kernel, or the model's own function where that is as fast or needed."""

import sys
from typing import Any

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_w8a8.attention.decode import is_standard
from hf_w8a8.fallback import log_once
from hf_w8a8.fusion.encoder_guard import EncoderBlock
from hf_w8a8.fusion.family import EncoderFamily
from hf_w8a8.ops.blocks import BlockOps

MAX_HEAD_SIZE = 128
_FOR_THE_MODEL = {"output_hidden_states", "return_dict", "use_cache"}  # keywords that no attention function reads


def attention(
    ops: BlockOps, block: EncoderBlock, family: EncoderFamily, qkv: torch.Tensor, inputs: dict[str, Any]
) -> torch.Tensor:
    """[..., tokens, q + k + v] to [..., tokens, q]. `inputs` are the layer's other arguments."""
    module, heads, size = block.attention, block.heads, block.out.inputs // block.heads
    implementation, scaling = module.config._attn_implementation, getattr(module, family.scaling)
    bounds = inputs.pop("cu_seqlens") if family.packed else None
    mask = _without_blank(inputs.pop("attention_mask", None))
    options = {"is_causal": module.is_causal} | (inputs if family.passes_options else {})

    if kernel := ops.attend_in_segments:
        can_serve = is_standard(implementation) and size <= MAX_HEAD_SIZE and scaling > 0 and _is_plain(mask, options)
        if can_serve and bounds is not None:
            return kernel(qkv, heads, scaling, bounds.to(qkv.device, torch.int32).contiguous())
        if can_serve and _beats_cudnn(qkv, size):
            return kernel(qkv, heads, scaling, None)
        if bounds is not None:
            log_once(f"{type(module).__name__} runs window by window: it is custom, or its heads are too wide")

    eager = sys.modules[type(module).__module__].eager_attention_forward
    function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager)

    def attend(batch: torch.Tensor) -> torch.Tensor:
        queries, keys, values = batch.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return function(module, queries, keys, values, mask, scaling=scaling, dropout=0.0, **options)[0].flatten(2)

    if bounds is None:
        return attend(qkv)
    return torch.cat([attend(segment[None])[0] for segment in qkv.split(bounds.diff().tolist())])


def _is_plain(mask: Any, options: dict[str, Any]) -> bool:
    return mask is None and all(
        options[name] is None or options[name] is False for name in options.keys() - _FOR_THE_MODEL
    )


def _beats_cudnn(qkv: torch.Tensor, size: int) -> bool:
    """On an H100. Our smaller tiles waste less on a length such as 1025, and lose on wider heads."""
    return size <= 64 and qkv.shape[1] <= 2048 and qkv.itemsize == 2


def _without_blank(mask: Any) -> Any:
    """While a graph is captured, transformers 5.17 passes a broadcast True in place of no mask."""
    is_broadcast = torch.is_tensor(mask) and mask.dtype is torch.bool and mask.is_cuda and mask.stride(-1) == 0
    return None if is_broadcast and torch.cuda.is_current_stream_capturing() else mask
