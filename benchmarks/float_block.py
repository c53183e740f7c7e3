"""Qwen2.5-VL's tower with all of our speed-ups except INT8: cuBLAS in bf16, and no rotation or rounding."""

import copy

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

from hf_w8a8.ops.dispatch import backend_for, kernels_for


@triton.jit
def _swiglu(x, out, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    gate = tl.load(x + row * 2 * WIDTH + columns, columns < WIDTH).to(tl.float32)
    up = tl.load(x + row * 2 * WIDTH + WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


class FloatBlock(nn.Module):
    """The gate and the up projection are merged, and padded as ours are, so that cuBLAS gets aligned operands."""

    def __init__(self, block):
        super().__init__()
        self.block, mlp = block, block.mlp
        padding, halves = -mlp.intermediate_size % 64, (mlp.gate_proj, mlp.up_proj)
        self.up = nn.Buffer(torch.cat([F.pad(half.weight, (0, 0, 0, padding)) for half in halves]))
        self.up_bias = nn.Buffer(torch.cat([F.pad(half.bias, (0, padding)) for half in halves]))
        self.down = nn.Buffer(F.pad(mlp.down_proj.weight, (0, padding)))

    def forward(self, x, cu_seqlens, position_embeddings, **unused):
        ops, kernels = backend_for(x.device).blocks, kernels_for(x.device)
        block, attention = self.block, self.block.attn
        qkv = attention.qkv(F.rms_norm(x, x.shape[1:], block.norm1.weight, 1e-6))
        ops.apply_rope_(qkv, *position_embeddings)
        x = x + attention.proj(kernels.attend_in_segments(qkv, attention.num_heads, attention.scaling, cu_seqlens))
        halves = F.linear(F.rms_norm(x, x.shape[1:], block.norm2.weight, 1e-6), self.up, self.up_bias)
        gated = halves.new_empty(len(x), width := self.down.shape[1])
        _swiglu[(len(x),)](halves, gated, width, triton.next_power_of_2(width), num_warps=8)
        return x + F.linear(gated, self.down, block.mlp.down_proj.bias)


def with_float_gemms(quantized):
    """A copy that keeps the tower's graphs and its patch product."""
    tower, plain = copy.deepcopy(quantized), copy.deepcopy(quantized).dequantize()
    tower.blocks, tower.merger = nn.ModuleList(map(FloatBlock, plain.blocks)), plain.merger
    return tower.eval()
