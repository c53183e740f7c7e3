"""The ways into `flash.py`: a batch, a batching engine's packed sequences, and an encoder's merged projection."""

import math
from collections.abc import Sequence

import torch

from hf_w8a8_kernels.attention.flash import Layout, Variant, flash_program
from hf_w8a8_kernels.attention.masks import packed_mask
from hf_w8a8_kernels.launch.program import address_of, describe_gpu
from hf_w8a8_kernels.tiles import choose_encoder_tile, choose_packed_attention_tile


def attend_densely(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None,
    scaling: float,
    is_causal: bool = False,
    softcap: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """[batch, heads, tokens, size] to [batch, tokens, heads * size], with up to 16 query heads for each KV head.

    `scaling` is positive. Causal queries are the last tokens. The others may have a bool `mask` [batch, 1, tokens,
    keys], if their heads have up to 128 channels of 16 bits. A query that sees no key gets zeros.
    """
    batch, heads, tokens, size = queries.shape
    out, packed = queries.new_empty((batch, tokens, heads * size)), None if mask is None else packed_mask(mask)
    _launch((queries, keys, values), out, None, packed, scaling, is_causal, softcap, window, sinks)
    return out


def attend_packed(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    bounds: tuple[torch.Tensor, torch.Tensor],
    scaling: float,
    softcap: float | None,
    window: int | None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Causal, on [tokens, heads, size]. The int32 `bounds` of queries and of keys part the sequences.

    Tokens past the last bound get zeros.
    """
    out, operands = queries.new_zeros(queries.shape), [each.transpose(0, 1)[None] for each in (queries, keys, values)]
    _launch(operands, out, bounds, None, scaling, True, softcap, window, sinks)
    return out


def attend_in_segments(qkv: torch.Tensor, heads: int, scale: float, bounds: torch.Tensor | None) -> torch.Tensor:
    """[..., tokens, 3 * width] to [..., tokens, width]. Each token attends to its whole image, frame or window.

    Those lie between the int32 `bounds`, or without them along the first axis. Heads have up to 128 channels.
    """
    width = qkv.shape[-1] // 3
    operands = qkv.view(-1, qkv.shape[-2], 3, heads, width // heads).permute(2, 0, 3, 1, 4).unbind()
    out = qkv.new_empty((*qkv.shape[:-1], width))
    _launch(operands, out, None if bounds is None else (bounds, bounds), None, scale)
    return out


def _launch(
    operands: Sequence[torch.Tensor],
    out: torch.Tensor,
    bounds: tuple[torch.Tensor, torch.Tensor] | None,
    mask: torch.Tensor | None,
    scaling: float,
    is_causal: bool = False,
    softcap: float | None = None,
    window: int | None = None,
    sinks: torch.Tensor | None = None,
) -> None:
    operands = [each if each.stride(3) == 1 else each.contiguous() for each in operands]
    (batch, heads, tokens, size), (_, kv_heads, length, _) = operands[0].shape, operands[1].shape
    addresses, steps = [each.data_ptr() for each in operands], tuple(each.stride(2) for each in operands)
    strides = [stride for each in operands for stride in each.stride()[:2]]
    gpu, group, unit = describe_gpu(out.get_device()), heads // kv_heads, math.gcd(*strides, 8)
    sequences = len(bounds[0]) - 1 if bounds else batch
    if is_causal:
        tile = choose_packed_attention_tile(gpu, batch * tokens <= sequences, size, out.itemsize)
    else:
        tile = choose_encoder_tile(gpu, batch * length // sequences, size, out.itemsize, mask is not None)
    at_once = tile.queries // group
    count = sequences if bounds else -(-tokens // at_once)
    slots = tokens // at_once + count if bounds else batch * count

    layout = Layout(kv_heads, group, size, out.dtype, steps, unit, math.gcd(*addresses) % 16 == 0)
    options = softcap is not None, window is not None, None if sinks is None else sinks.dtype
    program = flash_program(gpu, tile, layout, Variant(is_causal, bounds is not None, mask is not None, *options))
    tensors = *addresses, *(stride // unit for stride in strides), *map(address_of, (out, *(bounds or (None, None))))
    of_mask = (0, 0, 0) if mask is None else (mask.data_ptr(), mask.stride(0), mask.stride(2))
    scalars = tokens, length, count, slots, scaling, softcap, window
    program.launch(slots * kv_heads, *tensors, *scalars, address_of(sinks), *of_mask)
