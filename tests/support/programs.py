"""Every Triton kernel at a size that real models give it."""

import torch

from hf_w8a8_kernels import sampling, tiles
from hf_w8a8_kernels.architectures import Kind, Tile
from hf_w8a8_kernels.attention import decode, encoder_qk, join, kv_cache, latent, reorder, rope, through_table
from hf_w8a8_kernels.attention.flash import Layout, Variant, flash_program
from hf_w8a8_kernels.attention.int8 import int8_attention_program
from hf_w8a8_kernels.attention.int8_operands import transpose_program
from hf_w8a8_kernels.attention.masks import pack_program
from hf_w8a8_kernels.attention.paged import paged_attention_program
from hf_w8a8_kernels.attention.rope import RopeForm
from hf_w8a8_kernels.delta.chunks import chunk_programs
from hf_w8a8_kernels.delta.common import Shape
from hf_w8a8_kernels.delta.step import step_program
from hf_w8a8_kernels.gemm import low_rank
from hf_w8a8_kernels.gemm.portable import Operands, portable_program
from hf_w8a8_kernels.moe import router, routing
from hf_w8a8_kernels.moe.grouped_gemm import grouped_program
from hf_w8a8_kernels.operands import ClampedGate, Column, HeadLayout, Routing
from hf_w8a8_kernels.quantize import activation, norm
from hf_w8a8_kernels.quantize.inverse import dequantize_program
from hf_w8a8_kernels.quantize.rows import quantize_program

BF16 = torch.bfloat16
FLOAT_CACHE, INT8_CACHE = kv_cache.Heads(8, 128, BF16, False), kv_cache.Heads(8, 128, BF16, True)
WIDE_CACHE, GQA = kv_cache.Heads(4, 512, BF16, False), HeadLayout(32, 8)
DELTA = Shape(16, 32, 128, 128, 4, (12320,) * 5 + (32,), (128, 128, 256, 256, 2, 2), BF16, True, (BF16,) * 3)


def gemm(gpu, M, widths, has_addend=False):
    operands = Operands(4096, BF16, None, len(widths), has_addend, True, True)
    return portable_program(gpu, Tile(Kind.PORTABLE, M, 64, 128, 4), operands)


def flash(gpu, tile, kv_heads, group, size, dtype=BF16, **variant):
    steps = ((group + 2) * kv_heads * size,) * 3
    return flash_program(gpu, tile, Layout(kv_heads, group, size, dtype, steps), Variant(**variant))


def rope_form(channels, norm=None, pairs="halves"):
    return RopeForm(channels, BF16, pairs, norm)


def grouped(gpu, height):
    tile = tiles.choose_grouped_tile(gpu, height, 2048, True)
    return grouped_program(gpu, tile, 1536, 2048, 8, BF16, None, height > 1, True)


def on_codes(gpu, queries):
    tile, is_step = tiles.choose_int8_attention_tile(gpu, queries, 40), queries == 1
    return int8_attention_program(gpu, tile, 40, 128, torch.int8, torch.bool if is_step else None, is_step, is_step)


def low_rank_half(gpu, half):
    return low_rank.plan_low_rank(
        gpu, 1225, 1225, low_rank.Branches(4096, 256, 8192, ((0, 4096), (4096, 4096)), "silu", BF16, BF16)
    )[2 * half]


def lora_half(gpu, half):
    form = low_rank.Branches(4096, 16, 6144, ((0, 4096), (4096, 1024), (5120, 1024)), None, BF16, torch.float32)
    return low_rank.plan_low_rank(gpu, 1, 1, form)[2 * half]


def batching_tile(gpu, is_decoding):
    return tiles.choose_packed_attention_tile(gpu, is_decoding, 128, 2)


PROGRAMS = {
    "quantize": lambda gpu: quantize_program(gpu, 4096, BF16, True, True),
    "dequantize": lambda gpu: dequantize_program(gpu, 4096, BF16, True, True, True),
    "norm and quantize": lambda gpu: norm.norm_quantize_program(gpu, 4096, BF16, "rms", False, True, False),
    "norm and add": lambda gpu: norm.norm_add_program(gpu, 4096, BF16, "rms", False),
    "activation": lambda gpu: activation.activation_program(gpu, 14336, BF16, "silu", True, True, False),
    "GEMM": lambda gpu: gemm(gpu, 16, (4096,), has_addend=True),
    "GEMM of two weights": lambda gpu: gemm(gpu, 16, (14336, 14336)),
    "GEMM of three weights": lambda gpu: gemm(gpu, 64, (4096, 1024, 1024)),
    "experts of a step": lambda gpu: grouped(gpu, 1),
    "experts of a prompt": lambda gpu: grouped(gpu, 128),
    "choice of experts": lambda gpu: router.choose_program(gpu, 128, Routing(8), BF16),
    "choice of experts in groups": lambda gpu: router.choose_program(
        gpu, 256, Routing(8, "sigmoid", True, 2.5, 8, 4), torch.float32, torch.float32
    ),
    "logits of a router": lambda gpu: router.logits_program(gpu, 256, 2048, BF16, BF16, BF16, False, True),
    "clamped gate": lambda gpu: activation.activation_program(
        gpu, 2880, BF16, ClampedGate(1.702, 7.0), True, True, False
    ),
    "gate of attention": lambda gpu: activation.gate_program(
        gpu, 4096, BF16, "sigmoid", (4096, 10240, 512, 256), True, True, False
    ),
    "RoPE of wide heads": lambda gpu: rope.rope_program(
        gpu, WIDE_CACHE, HeadLayout(8, 4, kv_parts=1, value_eps=1e-6), rope_form(512, "rms")
    ),
    "RoPE by compact halves": lambda gpu: rope.rope_program(
        gpu, kv_cache.Heads(8, 64, BF16, False), HeadLayout(64, 8), rope_form(64, None, "halves_compact")
    ),
    "step on wide heads": lambda gpu: decode.attention_program(gpu, WIDE_CACHE, 2, True, False, torch.bool),
    "step with sinks": lambda gpu: decode.attention_program(gpu, INT8_CACHE, 8, True, False, torch.bool, 0, BF16),
    "step on latents": lambda gpu: decode.attention_program(
        gpu, WIDE_CACHE._replace(kv_heads=2), 10, True, False, torch.bool, 0, None, 64
    ),
    "packed attention of wide heads": lambda gpu: flash(
        gpu, tiles.choose_packed_attention_tile(gpu, False, 512, 2), 4, 2, 512, is_causal=True, sinks=BF16
    ),
    "RoPE of latents": lambda gpu: latent.latent_rope_program(
        gpu, 20, 192, 512, 64, (5120, 1344), BF16, BF16, "neighbours_compact", True
    ),
    "absorbed queries": lambda gpu: latent.expansion_program(gpu, 20, (8960, 512), 192, 512, True, True, BF16, 64),
    "expanded means": lambda gpu: latent.expansion_program(gpu, 20, (8960, 512), 192, 512, True, True, BF16, 0),
    "copy of a state": lambda gpu: through_table.copy_program(gpu, int(Column.VALUES), "new state", 2**21),
    "padded keys": lambda gpu: through_table.append_program(gpu, int(Column.KEYS), 128, BF16),
    "step of the delta rule": lambda gpu: step_program(gpu, DELTA),
    "convolution of a prompt": lambda gpu: chunk_programs(gpu, DELTA)[0],
    "terms of the delta rule": lambda gpu: chunk_programs(gpu, DELTA)[1],
    "scan of the delta rule": lambda gpu: chunk_programs(gpu, DELTA)[2],
    "norm of the delta rule": lambda gpu: chunk_programs(gpu, DELTA)[3],
    "groups of experts": lambda gpu: routing.group_program(gpu, 128, 128),
    "sum of experts": lambda gpu: routing.weighted_sum_program(gpu, 2048, 8, BF16, torch.float32, True),
    "low rank, in": lambda gpu: low_rank_half(gpu, 0),
    "low rank, out": lambda gpu: low_rank_half(gpu, 1),
    "RoPE into a float cache": lambda gpu: rope.rope_program(gpu, FLOAT_CACHE, GQA, rope_form(128)),
    "RoPE into an INT8 cache": lambda gpu: rope.rope_program(gpu, INT8_CACHE, GQA, rope_form(128, "rms")),
    "RoPE by neighbours": lambda gpu: rope.rope_program(
        gpu, FLOAT_CACHE, GQA, rope_form(64, None, "neighbours_compact")
    ),
    "no RoPE": lambda gpu: rope.rope_program(gpu, FLOAT_CACHE, GQA, RopeForm()),
    "cache write": lambda gpu: kv_cache.write_program(gpu, INT8_CACHE),
    "cache read": lambda gpu: kv_cache.read_program(gpu, INT8_CACHE),
    "cache center": lambda gpu: kv_cache.key_affine_program(gpu, 8, 128, BF16),
    "step on a float cache": lambda gpu: decode.attention_program(gpu, FLOAT_CACHE, 4, True, False, torch.bool),
    "step of a fresh token": lambda gpu: decode.attention_program(
        gpu, FLOAT_CACHE, 4, True, False, torch.bool, layout=GQA, rope=rope_form(128, "rms")
    ),
    "step of a fresh token on codes": lambda gpu: decode.attention_program(
        gpu, INT8_CACHE, 4, False, False, torch.bool, layout=GQA, rope=rope_form(128)
    ),
    "step on an INT8 cache": lambda gpu: decode.attention_program(gpu, INT8_CACHE, 4, True, False, torch.bool),
    "guesses on an INT8 cache": lambda gpu: decode.attention_program(gpu, INT8_CACHE, 4, True, False, torch.bool, 32),
    "turn on a float cache": lambda gpu: decode.attention_program(gpu, FLOAT_CACHE, 4, False, False, torch.bool, 64),
    "order of beams": lambda gpu: reorder.reorder_program(gpu, INT8_CACHE, 8),
    "most likely token of a span": lambda gpu: sampling.most_likely_programs(gpu, True)[0],
    "most likely token": lambda gpu: sampling.most_likely_programs(gpu, True)[1],
    "sampling, in": lambda gpu: sampling.sampling_programs(gpu, 8192)[0],
    "sampling, out": lambda gpu: sampling.sampling_programs(gpu, 8192)[1],
    "LoRA of a step, in": lambda gpu: lora_half(gpu, 0),
    "LoRA of a step, out": lambda gpu: lora_half(gpu, 1),
    "join of a step": lambda gpu: join.join_program(gpu, 128, BF16, 16),
    "prompt on codes": lambda gpu: on_codes(gpu, 512),
    "step on codes": lambda gpu: on_codes(gpu, 1),
    "transposed codes": lambda gpu: transpose_program(gpu, 40, 128, 64),
    "packed mask": pack_program,
    "packed attention": lambda gpu: flash(gpu, batching_tile(gpu, False), 8, 4, 128, is_causal=True, has_bounds=True),
    "paged attention": lambda gpu: paged_attention_program(
        gpu, batching_tile(gpu, True), torch.Size((256, 8, 128)), 4, BF16, True, False
    ),
    "encoder attention": lambda gpu: flash(
        gpu, tiles.choose_encoder_tile(gpu, 1024, 80, 2), 16, 1, 80, has_bounds=True
    ),
    "masked attention": lambda gpu: flash(
        gpu, tiles.choose_encoder_tile(gpu, 512, 128, 2, True), 8, 2, 128, has_mask=True
    ),
    "encoder q/k norms": lambda gpu: encoder_qk.norm_program(gpu, 4096, 1024, BF16),
    "encoder RoPE": lambda gpu: encoder_qk.rope_program(gpu, 16, 80, BF16, BF16),
}
