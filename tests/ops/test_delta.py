"""The gated delta rule on every backend, against its recurrence in NumPy's float64."""

import numpy as np
import pytest
import torch

from hf_w8a8.ops import dispatch
from hf_w8a8_kernels.operands import DeltaInputs, DeltaRule, Norm, States
from tests.support import oracle
from tests.support.backends import each_dtype


def operands(batch, tokens, key_heads, sharing, key_size, size, dtype, device):
    heads, widths = key_heads * sharing, [key_size, key_size, sharing * size, sharing * size, sharing, sharing]
    channels = 2 * key_heads * key_size + heads * size
    wide = torch.randn(batch, tokens, key_heads, sum(widths[:4])).to(device, dtype)
    narrow = (2 * torch.randn(batch, tokens, key_heads, 2 * sharing)).to(device, dtype)
    inputs = DeltaInputs(*wide.split(widths[:4], -1), *narrow.split(widths[4:], -1))
    norm = Norm("rms", torch.randn(size).to(device, dtype), None, 1e-3)
    rule = DeltaRule(
        0.5 * torch.randn(channels, 1, 4).to(device, dtype),
        torch.linspace(-6, 2, heads).to(device),
        torch.randn(heads).to(device, dtype),
        norm,
    )
    return (
        inputs,
        rule,
        States(torch.randn(batch, channels, 4).to(device, dtype), torch.randn(batch, heads, key_size, size).to(device)),
    )


def exact(inputs, rule, states):
    (batch, tokens, key_heads, key_size), heads = inputs.keys.shape, len(rule.log_decay)
    mask = 1 if states.mask is None else oracle.as_float64(states.mask)[..., None]
    *qkv, gates, rates, decays = (oracle.as_float64(each.flatten(2)) * mask for each in inputs)
    taps, log_decay, bias, gains = map(oracle.as_float64, (rule.taps[:, 0], *rule[1:3], rule.norm.weight))
    history = np.zeros((batch, *taps.shape)) if states.conv is None else oracle.as_float64(states.conv)
    memory = (
        np.zeros((batch, heads, key_size, len(gains)))
        if states.recurrent is None
        else oracle.as_float64(states.recurrent)
    )
    out = np.zeros((batch, tokens, heads, len(gains)))
    for token in range(tokens):
        history = np.concatenate(
            [history[..., 1:], np.concatenate([each[:, token] for each in qkv], -1)[..., None]], -1
        )
        x = (history * taps).sum(-1)
        query, key, value = np.split(x / (1 + np.exp(-x)), [key_heads * key_size, 2 * key_heads * key_size], -1)
        query, key = (each.reshape(batch, key_heads, -1).repeat(heads // key_heads, 1) for each in (query, key))
        query, key = (each / np.sqrt((each**2).sum(-1, keepdims=True) + 1e-6) for each in (query, key))
        memory *= np.exp(-np.exp(log_decay) * np.logaddexp(0, decays[:, token] + bias))[..., None, None]
        error = value.reshape(batch, heads, -1) - np.einsum("bhk,bhkv->bhv", key, memory)
        memory += np.einsum("bhk,bhv,bh->bhkv", key, error, 1 / (1 + np.exp(-rates[:, token])))
        out[:, token] = np.einsum("bhk,bhkv->bhv", query, memory) / np.sqrt(key_size)
    gates = gates.reshape(out.shape)
    out *= gains * gates / (1 + np.exp(-gates)) / np.sqrt((out**2).mean(-1, keepdims=True) + rule.norm.eps)
    return torch.tensor(out).flatten(2), torch.tensor(memory)


def check(ops, inputs, rule, states):
    tolerance = max(3 * torch.finfo(inputs.keys.dtype).eps, 2e-5)
    for actual, expected in zip(ops.delta_rule(inputs, rule, states), exact(inputs, rule, states), strict=True):
        assert actual.shape == expected.shape and oracle.relative_error(actual, expected) < tolerance


@each_dtype
@pytest.mark.parametrize(
    ("tokens", "has_past", "is_masked"),
    [(1, True, False), (1, False, False), (2, True, True), (70, False, True), (37, True, False)],
)
def test_a_step_and_a_prompt_follow_the_recurrence(ops, any_device, tokens, has_past, is_masked, dtype):
    inputs, rule, states = operands(2, tokens, 2, 2, 16, 40, dtype, any_device)
    mask = (torch.rand(2, tokens) > 0.3).to(any_device) if is_masked else None
    check(ops, inputs, rule, (states if has_past else States())._replace(mask=mask))


def test_a_run_of_one_token_leaves_the_system_solvable(ops, any_device):
    """All keys are then the same, the worst case for the triangle's inverse."""
    inputs, rule, _ = operands(1, 1, 1, 2, 16, 16, torch.float16, any_device)
    inputs = DeltaInputs(*(each.repeat(1, 130, 1, 1) for each in inputs))
    wide = torch.cat(inputs[:4], -1).split([16, 16, 32, 32], -1)
    check(
        ops,
        DeltaInputs(*wide, inputs.rates.fill_(8), inputs.decays),
        rule._replace(log_decay=rule.log_decay - 9),
        States(),
    )


@pytest.mark.gpu
@each_dtype
@pytest.mark.parametrize("tokens", [1, 300])
@pytest.mark.parametrize("sizes", [(32, 32), (64, 64), (96, 72), (128, 128)], ids=str)
def test_at_larger_sizes(sizes, tokens, dtype):
    check(dispatch.backend_for(torch.device("cuda", 0)).blocks, *operands(2, tokens, 4, 2, *sizes, dtype, "cuda"))
