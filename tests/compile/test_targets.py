"""Compiles the kernels for each supported GPU, exactly as a launch would. No GPU is needed."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.compile

import hf_w8a8_kernels
from hf_w8a8_kernels import tiles
from hf_w8a8_kernels.architectures import ARCHITECTURES
from hf_w8a8_kernels.attention import decode, encoder_qk, kv_cache, rope
from hf_w8a8_kernels.attention.int8 import int8_attention_program
from hf_w8a8_kernels.attention.int8_operands import transpose_program
from hf_w8a8_kernels.attention.masks import pack_program
from hf_w8a8_kernels.attention.paged import paged_attention_program
from hf_w8a8_kernels.delta.chunks import chunk_programs
from hf_w8a8_kernels.gemm import low_rank
from hf_w8a8_kernels.gemm.plan import plan_gemm, plan_with_tile
from hf_w8a8_kernels.gemm.portable import Operands
from hf_w8a8_kernels.launch.program import Gpu, Program
from hf_w8a8_kernels.moe import router, routing
from hf_w8a8_kernels.moe.grouped_gemm import grouped_program
from hf_w8a8_kernels.operands import HeadLayout, Routing
from hf_w8a8_kernels.quantize import activation, norm
from hf_w8a8_kernels.quantize.in_cuda import RowForm, rows_program
from hf_w8a8_kernels.quantize.rows import Calibrated, quantize_program
from hf_w8a8_kernels.tiles import (
    choose_encoder_tile,
    choose_grouped_tile,
    choose_int8_attention_tile,
    choose_packed_attention_tile,
    choose_query_rows,
    has_nvrtc,
)
from tests.support.programs import DELTA, PROGRAMS, flash, rope_form

SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}
each_target = pytest.mark.parametrize("sm", SHARED_MEMORY)


@pytest.fixture(autouse=True)
def without_tritons_driver(monkeypatch):
    """It would need a C compiler."""
    monkeypatch.setattr(type(triton.runtime.driver), "active", property(lambda self: pytest.fail("driver was used")))


def programs_for(sm, N, K, lengths):
    gpu = Gpu(0, sm, 132)
    return {plan_gemm(gpu, M, (N,), K, torch.bfloat16, torch.bfloat16, True).program for M in lengths}


@pytest.fixture(autouse=True)
def nvrtc_if_needed(request):
    """CI puts other releases of it ahead of torch's, and names them."""
    if request.node.get_closest_marker("nvrtc"):
        if expected := os.environ.get("EXPECTED_NVRTC"):
            from cuda.bindings import nvrtc

            assert "{}.{}".format(*nvrtc.nvrtcVersion()[1:]) == expected
        if not has_nvrtc(90):
            pytest.skip("needs NVRTC and cuda-bindings")


@pytest.fixture
def without_nvrtc(monkeypatch):
    monkeypatch.setattr(tiles, "has_nvrtc", lambda capability: False)
    plan_gemm.cache_clear()
    yield
    plan_gemm.cache_clear()


def is_cuda(program):
    return not isinstance(program, Program)


def assert_compiles_well(program):
    """The assembler only remarks on it when it makes asynchronous products wait for each other."""
    _, log = program.compile("--ptxas-options=-v")
    assert "Performance Loss" not in log and "serialized" not in log, log
    # NVRTC 12.6 spills a little more in the largest tile of `mma.sync`, all of it outside the loop over K.
    allowed = 96 if os.environ.get("EXPECTED_NVRTC") == "12.6" and program.name == "mma_gemm" else 64
    assert int(re.search(r"(\d+) bytes spill stores", log)[1]) <= allowed


def assembly(program):
    binary = program.compile()
    assert binary.metadata.shared <= SHARED_MEMORY[program.gpu.capability]
    return binary.asm["ptx"]


def multiplies_int8(ptx):
    return "s32.s8.s8" in ptx or "kind::i8" in ptx


def accesses(program):
    """How many instructions move each number of bytes to or from global memory."""
    ptx, counts = assembly(program), Counter()
    for form in re.findall(r"\b(?:ld|st)\.global(\S*)", ptx):
        lanes = re.search(r"\.v(\d)", form)
        counts[int(re.search(r"(\d+)$", form)[1]) // 8 * (int(lanes[1]) if lanes else 1)] += 1
    return counts + Counter(int(size, 0) for size in re.findall(r"cp\.async\.c[ag][^;]*\],\s*(\w+)", ptx))


@pytest.mark.smoke
@pytest.mark.nvrtc
@pytest.mark.parametrize("sm", [80, 90])
def test_the_gemm_of_a_long_prompt(sm):
    assert_compiles_well(plan_gemm(Gpu(0, sm, 132), 4096, (4096, 1024, 1024), 4096, torch.bfloat16, None, True).program)


# Masks, the weights of a few heads and single keys are narrow by nature.
NARROW_ACCESSES = {
    "choice of experts": 4,
    "low rank, in": 4,
    "RoPE into an INT8 cache": 3,
    "cache center": 68,
    "step on a float cache": 8,
    "step of a fresh token": 40,
    "step of a fresh token on codes": 40,
    "step on an INT8 cache": 2,
    "join of a step": 1,
    "step on codes": 16,
    "paged attention": 4,
    "guesses on an INT8 cache": 32,
    "turn on a float cache": 64,
    "LoRA of a step, in": 2,
    "logits of a router": 2,
    "step on wide heads": 4,
    "step with sinks": 3,
    "step on latents": 4,
    "packed attention of wide heads": 2,
    "RoPE of latents": 14,
    "step of the delta rule": 19,
    "convolution of a prompt": 308,  # each token's mask for each tap
    "terms of the delta rule": 40,
    "norm of the delta rule": 33,
}
# These gather single words, such as each token's scales or each row's bits of a mask.
WORD_ACCESSES = {
    "cache read": 24,
    "dequantize": 32,
    "groups of experts": 64,
    "guesses on an INT8 cache": 52,
    "order of beams": 160,
    "sampling, out": 128,
    "masked attention": 36,
}


@pytest.mark.parametrize("sm", [80, 90])
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_kernel_loses_its_wide_loads_and_stores(name, sm):
    """Where the compiler loses sight of an alignment, dozens of narrow accesses replace each wide one."""
    counts = accesses(PROGRAMS[name](Gpu(0, sm, 132)))
    assert counts and counts[1] + counts[2] <= NARROW_ACCESSES.get(name, 0)
    assert counts[4] <= WORD_ACCESSES.get(name, 20)


def test_that_covers_every_kernel():
    sources = (file.read_text("utf-8") for file in Path(hf_w8a8_kernels.__file__).parent.rglob("*.py"))
    defined = {name for source in sources for name in re.findall(r"^def (_\w+_kernel)\(", source, re.MULTILINE)}
    assert {make(Gpu(0, 80, 132)).kernel.__name__ for make in PROGRAMS.values()} == defined - {"_self_test_kernel"}


def every_tile(sm):
    lengths = [1, 16, 64, *range(128, 4096, 128)]
    return programs_for(sm, 4096, 4096, lengths) | programs_for(sm, 14336, 4096, lengths)


@pytest.mark.nvrtc
@pytest.mark.parametrize("sm", ARCHITECTURES)
def test_every_tile_of_an_architecture_fits_it_and_compiles_well(sm):
    if not has_nvrtc(sm):
        pytest.skip("this NVRTC is older than that GPU")
    gpu, operands = Gpu(0, sm, 132), Operands(4096, torch.bfloat16, None, 1, True, True, True)
    assert gpu.shared_bytes == SHARED_MEMORY.get(sm, 99 * 1024)
    for tile in ARCHITECTURES[sm].tiles:
        assert tile.shared_bytes <= gpu.shared_bytes
        if sm in (80, 86, 90):  # the others have no tile of their own
            assert_compiles_well(plan_with_tile(gpu, tile, 4096, (4096,), operands).program)
    for M in (1, 8, 300):
        assert (
            M > 8
            or tiles.streaming_bytes(tiles.choose_tile(gpu, M, 4096, 2048, True).stages, M, 2048) <= gpu.shared_bytes
        )
        if is_cuda(program := plan_gemm(gpu, M, (4096,), 2048, torch.bfloat16, None, True).program):
            assert_compiles_well(program)


@each_target
def test_without_nvrtc_every_tile_uses_int8_tensor_cores_and_asynchronous_loads(sm, without_nvrtc):
    for program in every_tile(sm):
        ptx = assembly(program)
        assert multiplies_int8(ptx)
        assert "cp.async" in ptx
        assert ("griddepcontrol.wait" in ptx) == (sm >= 90)


@pytest.mark.nvrtc
@pytest.mark.parametrize(
    ("sm", "M", "name"), [(90, 1, "streaming_gemm"), (90, 4096, "hopper_gemm"), (86, 4096, "mma_gemm")]
)
@pytest.mark.parametrize(
    ("N", "dtype", "epilogue"),
    [
        (4096, torch.bfloat16, {"has_addend": True, "factor_dtype": torch.bfloat16}),
        (4096, torch.bfloat16, {"has_addend": True, "factor_dtype": torch.float32}),
        (6840, torch.bfloat16, {"gate": "relu2"}),
        (6840, torch.float16, {"gate": "gelu", "divides": True}),
        (4100, torch.float16, {"has_addend": True}),
        (4096, torch.float32, {"has_addend": True}),
        (4096, torch.int8, {"relu": True}),
    ],
    ids=str,
)
def test_the_gemms_in_cuda_take_every_epilogue(sm, M, name, N, dtype, epilogue):
    plan = plan_gemm(Gpu(0, sm, 132), M, (N,), 3456, dtype, torch.float16, True, **epilogue)
    assert plan.program.name == name and plan.width == (3456 if "gate" in epilogue else N)
    assert_compiles_well(plan.program)


@pytest.mark.nvrtc
@pytest.mark.parametrize("sm", [86, 90])
@pytest.mark.parametrize(
    "row",
    [
        RowForm(8, torch.bfloat16),
        RowForm(4, torch.float16, "layer", True, True),
        RowForm(2, torch.bfloat16, "rms", False, True),
    ],
)
def test_a_block_holds_a_float_row_in_registers(sm, row):
    form = row._replace(runs=min(row.runs, 4))
    assert_compiles_well(
        rows_program(Gpu(0, sm, 132), 8 if row.norm else 16, form, None if row.norm else "gelu", True, True)
    )
    assert_compiles_well(
        plan_gemm(Gpu(0, sm, 132), 1, (4096,), 2048 * row.runs, row.dtype, None, True, row=row).program
    )


@pytest.mark.nvrtc
@pytest.mark.parametrize(("size", "dtype"), [(64, torch.float16), (128, torch.bfloat16)], ids=str)
def test_hoppers_causal_attention_compiles(size, dtype):
    from hf_w8a8_kernels.attention.causal import causal_program

    assert_compiles_well(causal_program(Gpu(0, 90, 132), size, dtype))


@pytest.mark.nvrtc
@pytest.mark.parametrize(("kv_heads", "size", "dtype"), [(4, 128, torch.bfloat16), (8, 64, torch.float16)], ids=str)
def test_hoppers_attention_of_a_step_compiles(kv_heads, size, dtype):
    from hf_w8a8_kernels.attention.rope import RopeForm
    from hf_w8a8_kernels.attention.step import step_program
    from hf_w8a8_kernels.operands import HeadLayout
    from hf_w8a8_kernels.tiles import choose_cluster

    gpu, heads = Gpu(0, 90, 132), kv_cache.Heads(kv_heads, size, dtype, False)
    forms = HeadLayout(32, kv_heads), RopeForm(size, dtype, "halves", "rms"), True, torch.float32
    assert_compiles_well(step_program(gpu, choose_cluster(gpu, kv_heads, size, 2), heads, *forms))


@each_target
@pytest.mark.parametrize("K", [3420, 33])
def test_unaligned_gemms_use_int8_tensor_cores_and_load_no_wider_than_their_rows_allow(sm, K):
    for program in programs_for(sm, 100, K, [1, 500]):
        assert multiplies_int8(assembly(program))
        assert max(accesses(program), key=accesses(program).get) == (4 if K % 4 == 0 else 1)


@each_target
@pytest.mark.parametrize(("K", "dtype"), [(14336, torch.bfloat16), (28672, torch.float16), (3420, torch.float32)])
def test_quantize_rotates_on_tensor_cores(sm, K, dtype):
    assert "mma" in assembly(quantize_program(Gpu(0, sm, 132), K, dtype, True, True))


@each_target
def test_all_sequence_lengths_share_a_few_programs(sm):
    assert len(programs_for(sm, 4096, 4096, range(1, 20000))) <= (17 if sm == 90 else 10)


@pytest.mark.parametrize(("sm", "M"), [(80, 1), (80, 4096), (90, 16)])
def test_merged_gemms_keep_wide_loads(sm, M, without_nvrtc):
    gpu, dtype = Gpu(0, sm, 132), torch.bfloat16
    qkv = plan_gemm(gpu, M, (4096, 1024, 1024), 4096, dtype, dtype, True, True)
    gated = plan_gemm(gpu, M, (14336, 14336), 4096, dtype, None, True, False, "silu")
    assert gated.width == 2 * 14336
    for plan in (qkv, gated):
        assert not re.search(r"ld\.global\S*\.[bus]8\b", assembly(plan.program))


@each_target
def test_the_fused_quantizing_kernels_compile(sm):
    gpu, dtype = Gpu(0, sm, 132), torch.bfloat16
    programs = [
        norm.norm_quantize_program(gpu, 8192, dtype, "layer", True, True, False),
        activation.activation_program(gpu, 28672, dtype, "gelu_tanh", True, True, False),
        rope.rope_program(gpu, kv_cache.Heads(8, 256, dtype, True), HeadLayout(16, 8), rope_form(256, "rms")),
        rope.rope_program(gpu, kv_cache.Heads(8, 128, dtype, True), HeadLayout(32, 8, True), rope_form(128)),
    ]
    assert all("mma" in assembly(program) for program in programs)


@each_target
@pytest.mark.parametrize(
    ("size", "group", "dtype", "int8"),
    [(128, 4, torch.bfloat16, True), (256, 16, torch.float16, True), (256, 16, torch.float32, False)],
)
def test_attention_fits_and_multiplies_keys_as_int8(sm, size, group, dtype, int8):
    gpu, heads = Gpu(0, sm, 132), kv_cache.Heads(2, size, dtype, int8)
    ptx = assembly(decode.attention_program(gpu, heads, group, True, True, torch.bool))
    assert multiplies_int8(ptx) == int8


@each_target
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_low_rank_branches_fit_and_load_asynchronously(sm, dtype):
    for rows, gate in ((1225, None), (1225, "silu"), (8000, None)):
        columns = ((0, 4096), (4096, 4096))[: 2 if gate else 1]
        form = low_rank.Branches(4096, 256, 4096 * len(columns), columns, gate, dtype, dtype)
        narrow, _, widen, _ = low_rank.plan_low_rank(Gpu(0, sm, 132), rows, rows, form)
        assert "cp.async" in assembly(narrow) and "cp.async" in assembly(widen)


@each_target
@pytest.mark.parametrize(("size", "dtype"), [(80, torch.bfloat16), (128, torch.float16), (128, torch.float32)], ids=str)
def test_the_encoders_kernels_compile(sm, size, dtype):
    gpu = Gpu(0, sm, 132)
    for tile in {choose_encoder_tile(gpu, length, size, dtype.itemsize) for length in (64, 1024, 6400)}:
        assert "mma" in assembly(flash(gpu, tile, 16, 1, size, dtype, has_bounds=True))
    for program in (
        encoder_qk.norm_program(gpu, 3200, 3200, dtype),
        encoder_qk.rope_program(gpu, 16, size, dtype, dtype),
    ):
        assert "ld.global.v4" in assembly(program)


@each_target
@pytest.mark.parametrize(
    ("queries", "sequences", "mask"),
    [(512, 160, None), (512, 160, torch.int32), (512, 160, torch.float32), (1, 40, torch.bool), (1, 640, torch.bool)],
    ids=str,
)
def test_int8_attention_fits_and_multiplies_only_integers(sm, queries, sequences, mask):
    gpu = Gpu(0, sm, 132)
    tile = choose_int8_attention_tile(gpu, queries, sequences)
    ptx = assembly(int8_attention_program(gpu, tile, 40, 128, torch.int8, mask, queries == 1, queries == 1))
    products = re.findall(r"^\s*(?:@\S+ )?\S*mma\S*(?:\.m\d+n\d+k\d+|kind::)\S*", ptx, re.MULTILINE)
    assert products and all("s32.s8.s8" in product or "kind::i8" in product for product in products)


@each_target
def test_the_other_kernels_of_a_calibrated_model_compile(sm):
    gpu, dtype, both = Gpu(0, sm, 132), torch.float16, Calibrated(divisor=True, static_scale=True)
    packer, transposer = pack_program(gpu), transpose_program(gpu, 40, 80, 64)
    divides = [
        quantize_program(gpu, 20480, dtype, True, True, Calibrated(divisor=True)),
        norm.norm_quantize_program(gpu, 5120, dtype, "layer", True, False, False, both, in_pieces=True),
        activation.activation_program(gpu, 14336, dtype, "silu", True, True, False, both),
    ]
    assert "st.global.b32" in assembly(packer) and set(accesses(transposer)) == {16}
    assert all("div." in assembly(program) and not accesses(program)[2] for program in divides)
    for M in (16, 2048):
        program = plan_gemm(gpu, M, (5120,) * 3, 5120, torch.int8, dtype, True, relu=True).program
        if is_cuda(program):
            assert_compiles_well(program)
        else:
            assert multiplies_int8(assembly(program)) and not accesses(program)[1]


@each_target
def test_the_kernels_of_a_mixture_fit_and_multiply_as_int8(sm):
    gpu, dtype = Gpu(0, sm, 132), torch.bfloat16
    for height in (1, 16, 64, 128):
        tile = choose_grouped_tile(gpu, height, 2048, True)
        ptx = assembly(grouped_program(gpu, tile, 1536, 2048, 8, dtype, dtype, height > 1, True))
        assert multiplies_int8(ptx)
    assert "ex2." in assembly(router.choose_program(gpu, 128, Routing(8), dtype))
    assert "atom." not in assembly(routing.group_program(gpu, 128, 128))  # so the order of pairs is fixed
    assert accesses(routing.weighted_sum_program(gpu, 2048, 8, dtype, torch.float32, True))[16] >= 8


@pytest.mark.parametrize("sm", [89, 90])
@pytest.mark.parametrize(
    ("size", "dtype"), [(128, torch.bfloat16), (256, torch.float16), (256, torch.float32)], ids=str
)
def test_the_attention_of_continuous_batching_fits(sm, size, dtype):
    gpu = Gpu(0, sm, 132)
    prompts, steps = (choose_packed_attention_tile(gpu, decodes, size, dtype.itemsize) for decodes in (False, True))
    programs = [
        flash(gpu, prompts, 8, 4, size, dtype, is_causal=True),
        flash(gpu, steps, 8, 4, size, dtype, is_causal=True, has_bounds=True, is_capped=True, has_window=True),
        paged_attention_program(gpu, steps, torch.Size((256, 8, size)), 4, dtype, True, False),
    ]
    assert all("mma" in assembly(program) for program in programs)


@pytest.mark.parametrize("sm", [89, 90])
def test_wide_heads_and_the_delta_rule_fit(sm):
    gpu, wide = Gpu(0, sm, 132), kv_cache.Heads(1, 512, torch.bfloat16, True)
    programs = [
        PROGRAMS[name](gpu)
        for name in ("step on latents", "masked attention", "packed attention of wide heads", "scan of the delta rule")
    ]
    programs += chunk_programs(gpu, DELTA._replace(dtype=torch.float32))[1:3]
    programs.append(
        decode.attention_program(gpu, wide, 8, False, False, torch.bool, choose_query_rows(64, 512, 2, True))
    )
    assert all("mma" in assembly(program) for program in programs)
