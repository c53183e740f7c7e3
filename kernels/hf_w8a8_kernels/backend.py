"""The kernels that every supported GPU has, under the names of their torch definitions."""

from hf_w8a8_kernels.attention.decode import attend
from hf_w8a8_kernels.attention.encoder_qk import apply_rope_, norm_in_place
from hf_w8a8_kernels.attention.int8 import attend_codes
from hf_w8a8_kernels.attention.kv_cache import read, write, write_key_affine
from hf_w8a8_kernels.attention.latent import absorb, expand, latent_heads
from hf_w8a8_kernels.attention.paged import attend_paged
from hf_w8a8_kernels.attention.prompts import attend_densely, attend_in_segments, attend_packed
from hf_w8a8_kernels.attention.reorder import reorder
from hf_w8a8_kernels.attention.rope import queries_and_keys
from hf_w8a8_kernels.attention.step import short_cache
from hf_w8a8_kernels.attention.through_table import append, copy
from hf_w8a8_kernels.delta.rule import delta_rule
from hf_w8a8_kernels.gemm.linear import linear
from hf_w8a8_kernels.gemm.low_rank import add_low_rank
from hf_w8a8_kernels.gemm.plan import project, project_row, project_to_codes
from hf_w8a8_kernels.launch.program import steady_weights
from hf_w8a8_kernels.moe.grouped_gemm import project_pairs
from hf_w8a8_kernels.moe.router import choose_experts, router_logits
from hf_w8a8_kernels.moe.routing import group_pairs, weighted_sum
from hf_w8a8_kernels.moe.streaming import through_experts
from hf_w8a8_kernels.quantize.activation import activate_quantize, gate_quantize
from hf_w8a8_kernels.quantize.inverse import dequantize_weight
from hf_w8a8_kernels.quantize.norm import norm_add, norm_quantize, normalize
from hf_w8a8_kernels.quantize.rows import quantize_rows
from hf_w8a8_kernels.sampling import most_likely, sample

__all__ = [
    "absorb",
    "activate_quantize",
    "add_low_rank",
    "append",
    "apply_rope_",
    "attend",
    "attend_codes",
    "attend_densely",
    "attend_in_segments",
    "attend_packed",
    "attend_paged",
    "choose_experts",
    "copy",
    "delta_rule",
    "dequantize_weight",
    "expand",
    "gate_quantize",
    "group_pairs",
    "latent_heads",
    "linear",
    "most_likely",
    "norm_add",
    "norm_in_place",
    "norm_quantize",
    "normalize",
    "project",
    "project_pairs",
    "project_row",
    "project_to_codes",
    "quantize_rows",
    "queries_and_keys",
    "read",
    "reorder",
    "router_logits",
    "sample",
    "short_cache",
    "steady_weights",
    "through_experts",
    "weighted_sum",
    "write",
    "write_key_affine",
]
