"""What the delta rule's kernels for a step and for a prompt share."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hf_w8a8_kernels.attention.kv_cache import BUFFER, KEYS, VALUES, buffer_at
from hf_w8a8_kernels.attention.through_table import state_rows
from hf_w8a8_kernels.launch.program import Gpu, multiple_of_16, pointer_to
from hf_w8a8_kernels.operands import DeltaInputs, DeltaRule

_SCANNED = 32  # the columns of a memory that one block carries on
STATE_TYPES = {"table": "i64"} | dict.fromkeys(("conv", "recurrent", "new_recurrent", "null"), BUFFER)


class Shape(NamedTuple):
    """What the kernels are compiled for. `rows` and `groups` are the inputs' steps between tokens and key heads."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    rows: tuple[int, ...]
    groups: tuple[int, ...]
    dtype: torch.dtype
    aligned: bool
    of_vectors: tuple[torch.dtype, ...]

    @classmethod
    def of(cls, inputs: DeltaInputs, rule: DeltaRule) -> "Shape":
        (_, T, key_heads, key_size), vectors = inputs.keys.shape, (rule.log_decay, rule.decay_bias, rule.norm.weight)
        sizes = key_heads, len(rule.log_decay), key_size, len(rule.norm.weight), rule.taps.shape[-1]
        rows = tuple(each.stride(1 if T > 1 else 0) for each in inputs)
        aligned = all(each.data_ptr() % 16 == 0 for each in inputs[:4])
        groups, of_vectors = tuple(each.stride(2) for each in inputs), tuple(each.dtype for each in vectors)
        return cls(*sizes, rows, groups, inputs.keys.dtype, aligned, of_vectors)

    def types(self, *names: str) -> dict[str, str | None]:
        """Of these inputs and weights."""
        known = dict.fromkeys(DeltaInputs._fields[:4], multiple_of_16(pointer_to(self.dtype), self.aligned))
        known |= dict.fromkeys(DeltaInputs._fields[4:], pointer_to(self.dtype))
        known |= dict(zip(("log_decay", "decay_bias", "weight"), map(pointer_to, self.of_vectors), strict=True))
        return {name: known.get(name, multiple_of_16(pointer_to(self.dtype))) for name in names}

    def constants(self, kernel: Any, gpu: Gpu, **more: int) -> dict[str, Any]:
        """Those that the kernel takes."""
        known = {"KEY_HEADS": self.key_heads, "HEADS": self.heads, "KEY": self.key_size, "VALUE": self.value_size}
        known |= {"TAPS": self.taps, "OVERLAP": gpu.overlaps_launches, "PADDED_TAPS": triton.next_power_of_2(self.taps)}
        known |= {f"PADDED_{name}": max(triton.next_power_of_2(known[name]), 16) for name in ("KEY", "VALUE")}
        known["SCANNED"] = min(known["PADDED_VALUE"], _SCANNED)
        for name, row, group in zip(DeltaInputs._fields, self.rows, self.groups, strict=True):
            known |= {f"{name.upper()}_ROW": row, f"{name.upper()}_GROUP": group}
        return {name: (known | more)[name] for name in kernel.arg_names if name.isupper() and name != "T"}


@triton.jit
def locate_states(state_ref: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """The two states, and where their new values go. Any of them may be null."""
    table, conv, recurrent, new_recurrent, null = state_ref
    old, new = state_rows(table)
    return (
        buffer_at(old, KEYS, conv, DTYPE),
        buffer_at(old, VALUES, recurrent, tl.float32),
        buffer_at(new, KEYS, null, DTYPE),
        buffer_at(new, VALUES, new_recurrent, tl.float32),
    )


@triton.jit
def exists(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def activated(convolved: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    x = convolved.to(DTYPE).to(tl.float32)
    return (x * tl.sigmoid(x)).to(DTYPE).to(tl.float32)


@triton.jit
def decay_exponent(decays: tl.tensor, log_decay: tl.tensor, decay_bias: tl.tensor) -> tl.tensor:
    x = decays.to(tl.float32) + decay_bias.to(tl.float32)
    tail = tl.exp(-tl.abs(x))
    # Slow heads live on the small values, which 1 + tail would round away.
    softplus = tl.maximum(x, 0.0) + tl.where(tail < 0.01, tail * (1 - tail * (0.5 - tail / 3)), tl.log(1 + tail))
    return -tl.exp(log_decay.to(tl.float32)) * softplus
