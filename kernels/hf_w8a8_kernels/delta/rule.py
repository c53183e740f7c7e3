"""Launches the delta rule for a step or a prompt."""

import torch

from hf_w8a8_kernels.delta.chunks import TOKENS, chunk_programs, norm_program
from hf_w8a8_kernels.delta.common import Shape
from hf_w8a8_kernels.delta.step import step_program
from hf_w8a8_kernels.launch.program import address_of, describe_gpu, weights_are_steady
from hf_w8a8_kernels.operands import DeltaInputs, DeltaRule, States


def delta_rule(
    inputs: DeltaInputs, rule: DeltaRule, states: States, table: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """[batch, tokens, heads * value size], and the new memory. Heads are at most 128 wide. One token takes no mask.

    Queries, keys and values come from one tensor. With a `table`, its row has the states and the mask. Both new states
    then go where it says, and the second result is empty.
    """
    (batch, T, *_), shape, gpu = inputs.keys.shape, Shape.of(inputs, rule), describe_gpu(inputs.keys.get_device())
    out = inputs.keys.new_empty((batch, T, shape.heads * shape.value_size))
    memory = out.new_empty(0 if table else (batch, shape.heads, shape.key_size, shape.value_size), dtype=torch.float32)
    of_states = table, address_of(states.conv), address_of(states.recurrent), memory.data_ptr(), 0
    queries, keys, values, gates, rates, decays = map(address_of, inputs)
    taps, log_decay, decay_bias, weight, result = map(address_of, (*rule[:3], rule.norm.weight, out))
    if T == 1:
        step, tensors = step_program(gpu, shape), (queries, keys, values, rates, decays, taps, log_decay, decay_bias)
        parts = step.constants["PADDED_VALUE"] // step.constants["SCANNED"]
        step.launch(batch * shape.heads * parts, *tensors, result, weights_are_steady.get(), *of_states)
        norm_program(gpu, shape, 1).launch(batch * shape.heads, result, gates, weight, rule.norm.eps, 1, 0, 0, 0)
        return out, memory

    convolve, solve, scan, norm = chunk_programs(gpu, shape)
    chunk, padded_key, padded_value, scanned = map(
        scan.constants.__getitem__, ("CHUNK", "PADDED_KEY", "PADDED_VALUE", "SCANNED")
    )
    heads, chunks, runs = batch * shape.heads, -(-T // chunk), -(-T // TOKENS)
    scratch = (
        out.new_empty((batch, T, len(rule.taps))),
        out.new_empty((heads, chunks * chunk, padded_key + padded_value + chunk)),
        out.new_empty((heads, chunks * chunk), dtype=torch.float32),
    )
    (convolved, terms, exponents), masked = map(address_of, scratch), (T, address_of(states.mask), T)
    convolve.launch(
        (heads + 2 * batch * shape.key_heads) * runs, queries, keys, values, taps, convolved, *masked, *of_states
    )
    solve.launch(heads * chunks, convolved, rates, decays, log_decay, decay_bias, terms, exponents, *masked, table)
    scan.launch(heads * (padded_value // scanned), convolved, terms, exponents, result, T, *of_states)
    norm.launch(heads * runs, result, gates, weight, rule.norm.eps, *masked, table)
    return out, memory
