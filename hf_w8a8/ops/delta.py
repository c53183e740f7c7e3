"""The gated delta rule with its short convolution and its gated norm, defined token by token in plain torch."""

import torch
import torch.nn.functional as F

from hf_w8a8_kernels.operands import DeltaInputs, DeltaRule, States


def convolved_inputs(inputs: DeltaInputs, mask: torch.Tensor | None) -> torch.Tensor:
    """[batch, channels, tokens]: all queries, all keys and all values."""
    channels = torch.cat([each.flatten(2) for each in inputs[:3]], -1)
    return (channels if mask is None else channels * mask[..., None]).mT


def delta_rule(inputs: DeltaInputs, rule: DeltaRule, states: States) -> tuple[torch.Tensor, torch.Tensor]:
    """[batch, tokens, heads * value size], and the new memory."""
    (batch, tokens, key_heads, key_size), dtype, heads = inputs.keys.shape, inputs.keys.dtype, len(rule.log_decay)
    x = convolved_inputs(inputs, states.mask)
    x = F.pad(x, (rule.taps.shape[-1], 0)) if states.conv is None else torch.cat([states.conv, x], -1)
    x = F.silu((x[..., 1:].unfold(-1, rule.taps.shape[-1], 1).float() * rule.taps).sum(-1).to(dtype)).float().mT
    queries, keys = (
        (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(heads // key_heads, 2)
        for each in x[..., : 2 * key_heads * key_size].unflatten(-1, (2, key_heads, -1)).unbind(2)
    )
    values = x[..., 2 * key_heads * key_size :].unflatten(-1, (heads, -1))
    gates, rates, decays = (
        (each if states.mask is None else each * states.mask[..., None, None]).reshape(batch, tokens, heads, -1).float()
        for each in inputs[3:]
    )
    kept = (-rule.log_decay.float().exp()[:, None] * F.softplus(decays + rule.decay_bias[:, None])).exp()

    memory = x.new_zeros((batch, heads, key_size, values.shape[-1])) if states.recurrent is None else states.recurrent
    reads = []
    for query, key, value, rate, keep in zip(
        *(each.unbind(1) for each in (queries, keys, values, rates.sigmoid(), kept)), strict=True
    ):
        memory = memory * keep[..., None]
        memory.addcmul_(key[..., None], (value[..., None, :] - key[..., None, :] @ memory) * rate[..., None])
        reads.append((query[..., None, :] @ memory)[..., 0, :] * key_size**-0.5)
    read = torch.stack(reads, 1).to(dtype).float()
    unit = read * (read.square().mean(-1, keepdim=True) + rule.norm.eps).rsqrt()
    return (unit.to(dtype) * rule.norm.weight * F.silu(gates)).to(dtype).flatten(2), memory
